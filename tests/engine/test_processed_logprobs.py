"""Log-probabilities under the distribution that was sampled, and the sampling mask."""

from array import array
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from manylora.runner.distribution import PendingMasks, processed_logits
from manylora.spec.errors import RequestError
from manylora.spec.sampling import Sampling
from tests.support.checks import TOLERANCE, error, prompt
from tests.support.local import Local

PROCESSED = {"logprobs_mode": "processed_logprobs", "max_tokens": 12, "seed": 1}
FILTERS = [
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.3, "top_p": 0.6},
    {"temperature": 0.5, "min_p": 0.2},
    {"temperature": 2.0, "top_k": 40, "top_p": 0.5, "min_p": 0.3, "frequency_penalty": 1.5},
    {"temperature": 0.9, "top_k": 10**6, "top_p": 0.0, "logit_bias": {7: 2.0}},
]


@pytest.fixture(scope="module")
def local(tiny):
    return Local(tiny.base)


@torch.inference_mode()
def distributions(answer, oracle):
    """By transformers' own processors: [answer's tokens, vocabulary]."""
    sampling, given = answer.request.sampling, answer.request.prompt
    logits = oracle.model(torch.tensor([given + answer.tokens])).logits[0, len(given) - 1 : -1]
    for made, row in enumerate(logits):
        for token, bias in sampling.logit_bias.items():
            row[token] += bias
        for token, count in Counter(answer.tokens[:made]).items():
            row[token] -= count * sampling.frequency_penalty
    if sampling.temperature:
        logits = logits / sampling.temperature
        logits = TopKLogitsWarper(sampling.top_k or 10**6)(None, logits)
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
        logits = MinPLogitsWarper(sampling.min_p)(None, logits)
    return logits.log_softmax(1)


def test_each_request_of_a_batch_gets_its_own_kind(tiny, local):
    oracle = tiny.oracles[None]
    masked = [
        local.submit(prompt(9), **PROCESSED, **each, return_sampling_mask=True) for each in FILTERS
    ]
    unfiltered = local.submit(prompt(9), **PROCESSED, temperature=0.3)
    greedy = local.submit(prompt(9), **PROCESSED, top_k=2, logit_bias={7: 5.0})
    raw = local.submit(prompt(9), max_tokens=12, seed=1, **FILTERS[0], return_sampling_mask=True)
    local.run()
    for answer in (*masked, unfiltered, greedy):
        wanted = distributions(answer, oracle)[range(12), answer.tokens]
        assert (answer.logprobs - wanted).abs().max() < TOLERANCE
        assert error(answer, oracle) > 100 * TOLERANCE  # far from the raw ones
    assert raw.tokens == masked[0].tokens and error(raw, oracle) < TOLERANCE
    for answer in (*masked, raw):
        kept = [row.isfinite().nonzero()[:, 0].tolist() for row in distributions(answer, oracle)]
        assert [array("i", output.sampling_mask).tolist() for output in answer.outputs] == kept
    assert all(output.sampling_mask is None for output in unfiltered.outputs)


def test_ties_and_the_drawn_token_are_kept():
    logits = torch.tensor([[0.0, 3, 2, 2, 2, 1, -torch.inf, 0, 0]]).repeat(40, 1)
    tokens = torch.tensor([1] * 39 + [5])
    masks = PendingMasks(processed_logits(logits, tokens, [Sampling(top_k=2)] * 40)).read()
    assert [array("i", mask).tolist() for mask in masks] == [[1, 2, 3, 4]] * 39 + [[1, 2, 3, 4, 5]]


def test_masks_have_a_limit(local, monkeypatch):
    monkeypatch.setattr("manylora.scheduler.sequence.MAX_MASK_IDS", 45)
    answer = local.generate(prompt(9), temperature=1, top_k=5, n=2, return_sampling_mask=True)
    assert len(answer.tokens) == 4 and "Lower top_k" in answer.outputs[-1].failure.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"logprobs_mode": "raw_logits"}, "raw_logprobs or processed_logprobs"),
        ({"return_sampling_mask": True}, "top_k, top_p or min_p"),
        ({"return_sampling_mask": True, "top_k": 3, "temperature": 0}, "temperature above 0"),
    ],
)
def test_refusals(fields, words):
    with pytest.raises(RequestError, match=words):
        Sampling(**fields)
