"""Comparisons with the oracle."""

import random

import torch

TOLERANCE = 1e-3


def prompt(length, seed=0, vocab=300):
    return random.Random(f"{length} {seed}").choices(range(3, vocab), k=length)


def expected(answer, oracle):
    """The oracle's distribution for each of the answer's tokens."""
    given = answer.request.prompt
    return oracle.distributions(given + answer.tokens[:-1])[len(given) - 1 :]


def error(answer, oracle):
    scores = expected(answer, oracle)[range(len(answer.tokens)), answer.tokens]
    return (scores - answer.logprobs).abs().max().item()


def assert_matches(answer, oracle, unlike=None):
    """The oracle's greedy tokens and logprobs; and `unlike`, the base, is far from passing."""
    assert answer.outputs[-1].failure is None
    distributions = expected(answer, oracle)
    torch.testing.assert_close(answer.logprobs, distributions.amax(1), atol=TOLERANCE, rtol=0)
    assert error(answer, oracle) < TOLERANCE
    if unlike:
        assert error(answer, unlike) > 20 * TOLERANCE
