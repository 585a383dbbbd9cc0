"""`allowed_token_ids` and `bad_words` against a plain greedy loop over the oracle's logits."""

import pytest
import torch

from tests.support.checks import prompt
from tests.support.local import Local
from tests.support.tiny import Oracle, save_model

TOKENS = 80  # more than the sampler's ring of latest tokens holds


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("banned") / "base")


def greedy(oracle, tokens, allowed, banned):
    output = []
    for _ in range(TOKENS):
        with torch.no_grad():
            logits = oracle.model(torch.tensor([tokens + output])).logits[0, -1]
        for *start, last in banned:
            if output[len(output) - len(start) :] == start:
                logits[last] = -1e30
        output.append(max(allowed, key=lambda token: logits[token]))
    return output


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_they_hold_with_drafts_and_preemption(base, device):
    oracle, tokens, allowed = Oracle(base), prompt(20), [3, 9, 17, 40, 41]
    free = greedy(oracle, tokens, allowed, [])
    # The first of these starts in the prompt, and so bans nothing there.
    banned = ((tokens[-1], free[0]), tuple(free[3:6]), tuple(free[70:72]))
    expected = greedy(oracle, tokens, allowed, banned)
    assert expected != free and expected[0] == free[0]

    local = Local(base, pages=14, device=device, speculation="auto", max_model_len=128)
    options = {"max_tokens": TOKENS, "temperature": 0, "allowed_token_ids": allowed}
    assert local.generate(tokens, **options).tokens == free  # its drafts are now the wrong ones
    answers = [
        local.submit(tokens, banned=banned, salt=salt, **options) for salt in (None, "a", "b")
    ]
    local.run()
    assert [answer.tokens for answer in answers] == [expected] * 3
    stats = local.engine.stats()
    assert stats.preemptions and sum(stats.accepted_drafts)
