"""The newer families in each parallel mode, with real processes over gloo."""

import pytest
import torch

from manylora.spec.errors import ModelError
from manylora.spec.settings import Settings
from tests.support.checks import TOLERANCE, assert_matches, prompt
from tests.support.quantized import quantize_model
from tests.support.remote import engines
from tests.support.tiny import Oracle
from tests.support.zoo import (
    MORE_FAMILIES,
    has_experts,
    save_expert_forms,
    save_family,
    save_forms,
    save_special_forms,
)

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
slow = pytest.mark.slow
EXPERTS, ATTENTION = {"enable_expert_parallel": True}, {"enable_dp_attention": True}
MODES = {
    "tp": {"tp": 2},
    "experts": {"tp": 4} | EXPERTS,  # which leaves a rank of Granite's without any
    "attention": {"tp": 2} | ATTENTION,
    "two groups of two": {"tp": 4, "dp": 2} | ATTENTION | EXPERTS,
}
QUICK = [("deepseek_v3", "two groups of two")]
MATRIX = [(f, mode) for f in MORE_FAMILIES for mode in MODES if has_experts(f) or mode == "tp"]


@pytest.mark.parametrize(
    ("family", "mode"), [*QUICK, *(pytest.param(*c, marks=slow) for c in MATRIX if c not in QUICK)]
)
def test_all_forms_in_one_batch_match_peft(tmp_path, family, mode):
    base = save_family(tmp_path, family)
    paths = save_expert_forms(tmp_path, base) | save_forms(tmp_path, base, ["both ends"])
    paths |= save_special_forms(tmp_path, base, ["norms", "new tokens"]) | {None: None}
    tokens = prompt(120)  # so many that each expert gets some
    with engines(base, max_num_batched_tokens=100, **MODES[mode]) as remote:
        digests = {name: path and remote.load(path) for name, path in paths.items()}
        first = next(iter(paths))
        alone = remote.finish(remote.submit(prompt(33), digests[first]))  # other groups are idle
        answers = {name: remote.submit(tokens, d, prompt_logprobs=0) for name, d in digests.items()}
        again = remote.submit(prompt(33), digests[first])
        remote.finish(again, *answers.values())
    oracles = {name: Oracle(base, path) for name, path in paths.items()}
    for name, answer in (*answers.items(), (first, alone), (first, again)):
        assert_matches(answer, oracles[name])
    for name, answer in answers.items():
        values = torch.tensor([entry.value for entry in answer.outputs[0].prompt_logprobs])
        assert (values - oracles[name].score(tokens)).abs().max() < TOLERANCE, name
        assert not name or (values - oracles[None].score(tokens)).abs().max() > 20 * TOLERANCE


@pytest.mark.slow
def test_groups_hold_their_own_kv_and_all_hold_the_adapters(tmp_path):
    """Each pool has no room for both adapters and a request."""
    base = save_family(tmp_path, "qwen3_moe")
    paths = save_expert_forms(tmp_path, base, ["stacked", "everything"])
    with engines(base, pool_size=19 * 16384, max_model_len=128, **MODES["attention"]) as remote:
        digests = {name: remote.load(path) for name, path in paths.items()}
        answers = [
            (n, remote.submit(prompt(30, i), d, max_tokens=90))
            for i in range(4)
            for n, d in digests.items()
        ]
        remote.finish(*(answer for _, answer in answers))
        stats = remote.wait(remote.client.stats())
        assert stats.adapter_evictions and stats.pool_pages == 2 * remote.client.info.pool_pages
        assert stats.free_pages + stats.cached_pages + stats.adapter_pages == stats.pool_pages
    for name, answer in answers:
        assert_matches(answer, Oracle(base, paths[name]))


@slow
@pytest.mark.parametrize(("form", "mode"), [("awq", "tp"), ("fp8-small-blocks", "experts")])
def test_quantized_experts(tmp_path, form, mode):
    quantized, plain = quantize_model(save_family(tmp_path, "qwen3_moe"), tmp_path, form)
    [path] = save_expert_forms(tmp_path, plain, ["everything"]).values()
    with engines(quantized, **MODES[mode]) as remote:
        answer = remote.finish(remote.submit(prompt(30), remote.load(path)))
    assert_matches(answer, Oracle(plain, path), Oracle(plain))


def test_sizes_that_cannot_work_are_refused(tiny):
    with pytest.raises(ModelError, match="--dp 3 must divide --tp 4"):
        Settings(model="m", tp=4, dp=3, **ATTENTION)
    with (
        pytest.raises(ModelError, match="need a model with experts"),
        engines(tiny.base, **EXPERTS),
    ):
        pass
