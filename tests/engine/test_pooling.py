"""Requests for hidden states give transformers' and PEFT's, however their prompts are computed."""

import pytest
import torch

from manylora.spec.pooling import Pooling
from tests.support.checks import assert_matches, prompt
from tests.support.heads import HeadOracle, assert_close, pooled
from tests.support.local import Local

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
HIDDEN = 64


def reduce(states, pooling):
    rows = states[pooling.start : pooling.end]
    weights = torch.arange(pooling.start + 1, pooling.end + 1)[:, None]
    return {
        "none": rows,
        "mean": rows.mean(0, keepdim=True),
        "max": rows.amax(0, keepdim=True),
        "mean_sqrt_len_tokens": rows.sum(0, keepdim=True) / len(rows) ** 0.5,
        "weightedmean": (rows * weights).sum(0, keepdim=True) / weights.sum(),
    }[pooling.reduction]


def every_pooling(length):
    reductions = ("mean", "weightedmean", "mean_sqrt_len_tokens", "max", "none")
    poolings = [Pooling(start, length, each) for each in reductions for start in (0, 37)]
    return [*poolings, Pooling(length - 1, length), Pooling(0, 1), Pooling(50, 51)]


def submit(engine, tokens, adapter, pooling, **more):
    return engine.submit(tokens, adapter, pooling=pooling, max_tokens=0, logprobs=None, **more)


@pytest.fixture(scope="module")
def local(tiny):
    return Local(tiny.base, pages=96, max_num_batched_tokens=23)


def test_every_reduction_in_chunks_beside_chat_and_then_from_the_cache(tiny, local):
    tokens = prompt(70)
    states = HeadOracle(tiny.base)(tokens)
    poolings = every_pooling(len(tokens))
    chat = local.submit(prompt(9), local.load(tiny.adapters["a"]), max_tokens=40)
    cold = [submit(local, tokens, None, each, salt=str(i)) for i, each in enumerate(poolings)]
    local.run()
    warm = [submit(local, tokens, None, each, salt="0") for each in poolings]
    local.run()
    assert_matches(chat, tiny.oracles["a"])
    for pooling, first, second in zip(poolings, cold, warm, strict=True):
        assert_close(pooled(first, HIDDEN), reduce(states, pooling))
        assert_close(pooled(second, HIDDEN), reduce(states, pooling))
        assert first.outputs[0].cached_tokens == 0
        assert second.outputs[0].cached_tokens == pooling.start // 16 * 16


@pytest.mark.parametrize("reduction", ["mean", "max", "none"])
def test_a_preempted_request_counts_no_token_twice(tiny, local, reduction):
    tokens = prompt(70, seed=1)
    pooling = Pooling(3, 70, reduction)
    answer = submit(local, tokens, None, pooling)
    scheduler = local.engine.scheduler
    sequence = scheduler.open[answer.request.id]
    local.run(until=lambda: sequence.num_committed > 20)
    scheduler._preempt(sequence)
    local.run()
    assert_close(pooled(answer, HIDDEN), reduce(HeadOracle(tiny.base)(tokens), pooling))
