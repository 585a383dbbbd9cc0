"""KV and recurrent states are the same after their way to the host and back."""

import pytest

from tests.support.checks import assert_matches, prompt
from tests.support.local import Local
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import save_family


@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("llama", "cpu"),
        pytest.param("qwen3_5_text", "cpu", marks=pytest.mark.slow),
        pytest.param("gemma3_text", "cpu", marks=pytest.mark.slow),
        pytest.param("llama", "cuda", marks=pytest.mark.gpu),
        pytest.param("qwen3_5_text", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_second_turn_comes_back_from_the_host(tmp_path, family, device):
    base = save_family(tmp_path / "base", family)
    path = save_adapter(tmp_path / "a", base, r=2, target_modules=["o_proj"])
    sizes = {"pool_tokens": 400, "max_num_batched_tokens": 64, "max_num_seqs": 2}
    local = Local(base, pages=None, host_pages=4096, device=device, host_prefixes=True, **sizes)
    adapter = local.load(path)
    for chat in range(10):
        local.generate(prompt(70, chat), adapter, max_tokens=2)
    turns = [local.submit(prompt(70, chat) + prompt(9), adapter) for chat in range(3)]
    local.run()
    assert local.engine.stats().restored_tokens == 3 * 64
    oracle = Oracle(base, path)
    for turn in turns:
        assert turn.outputs[0].cached_tokens == 64
        assert_matches(turn, oracle, unlike=Oracle(base))
