"""Sampling as a request sees it, with the state that it keeps between steps."""

from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.checks import TOLERANCE, error, expected, prompt
from tests.support.local import Local

BIAS = {7: 3.0, 8: 2.5, 9: -1.0}
EDITS = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"presence_penalty": 1.0},
    {"frequency_penalty": 0.3},
    {"presence_penalty": -1.0, "frequency_penalty": 0.25},
    {"logit_bias": BIAS},
    {"logit_bias": BIAS, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
]


@pytest.fixture(scope="module")
def local(tiny):
    return Local(tiny.base)


@torch.inference_mode()
def greedy_choices(answer, oracle):
    """What the rules pick at each position, after the answer's own earlier tokens."""
    sampling, given = answer.request.sampling, answer.request.prompt
    ids = torch.tensor([given + answer.tokens])
    repetition = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    choices = []
    for made, logits in enumerate(oracle.model(ids).logits[0, len(given) - 1 : -1]):
        for token, bias in sampling.logit_bias.items():
            logits[token] += bias
        logits = repetition(ids[:, : len(given) + made], logits[None])[0]
        for token, count in Counter(answer.tokens[:made]).items():
            logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        choices.append(logits.argmax().item())
    return choices


@pytest.mark.parametrize("pages", [256, 14], ids=["roomy", "preempted"])
def test_penalties_and_bias_in_one_batch(tiny, pages):
    local, oracle = Local(tiny.base, pages=pages, max_num_seqs=4), tiny.oracles[None]
    plain, *answers = [local.submit(prompt(12), max_tokens=130, **edit) for edit in [{}, *EDITS]]
    local.run()
    assert bool(local.engine.stats().preemptions) == (pages == 14)
    for answer in (plain, *answers):
        assert answer.tokens == greedy_choices(answer, oracle)
        assert error(answer, oracle) < TOLERANCE  # logprobs are from before the edits
    assert all(answer.tokens != plain.tokens for answer in answers)


@pytest.mark.parametrize("least", [0, 1, 5])
def test_min_tokens_holds_back_every_end_token(local, least):
    bias = {7: 100, 8: 90}
    answer = local.generate(prompt(9), end_tokens=(7, 8), logit_bias=bias, min_tokens=least)
    assert answer.tokens[least:] == [7] and 8 not in answer.tokens
    assert answer.outputs[-1].finish == "stop"


def test_nothing_follows_an_end_token_though_the_next_step_is_launched(local):
    tokens = local.generate(prompt(9)).tokens
    for end in set(tokens):
        answer = local.generate(prompt(9), end_tokens=(0, end))
        assert answer.tokens == tokens[: tokens.index(end) + 1]
        assert [output.finish for output in answer.outputs if output.finish] == ["stop"]


def test_an_end_token_in_the_prompt_ends_nothing(local):
    answer = local.generate([*prompt(9), 2], end_tokens=(2,), logit_bias={2: -100})
    assert (len(answer.tokens), answer.outputs[-1].finish) == (8, "length")


def test_without_max_tokens_the_context_is_the_limit(local):
    answer = local.generate(prompt(505), max_tokens=None)
    assert (len(answer.tokens), answer.outputs[-1].finish) == (7, "length")


@pytest.mark.parametrize(
    "narrow",
    [{"temperature": 1e-8}, {"temperature": 2e-5}, {"top_k": 1}, {"top_p": 1e-50}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_choice_is_greedy(local, narrow):
    answer = local.generate(prompt(9), **{"temperature": 1, "seed": 0} | narrow)
    assert answer.tokens == local.generate(prompt(9)).tokens


@pytest.mark.parametrize(
    ("option", "value", "warper"),
    [
        ("top_k", 6, TopKLogitsWarper),
        ("top_p", 0.4, TopPLogitsWarper),
        ("min_p", 0.3, MinPLogitsWarper),
    ],
)
def test_draws_follow_the_filtered_distribution(tiny, local, option, value, warper):
    sampling, draws = {"temperature": 0.5, "seed": 1, "max_tokens": 1, option: value}, 500
    answers = [local.submit([5], sample=sample, **sampling) for sample in range(draws)]
    local.run()
    chances = warper(value)(None, tiny.oracles[None].distributions([5]) / 0.5)[0].softmax(0)
    counts = torch.tensor([answer.tokens[0] for answer in answers]).bincount(minlength=300)
    assert (chances > 0).sum() > 2
    assert ((counts - draws * chances).abs() <= 4 * (draws * chances).sqrt()).all()


def test_a_seed_repeats_in_any_batch_and_across_preemption(tiny):
    sampling = {"temperature": 1, "top_p": 0.9, "max_tokens": 130, "frequency_penalty": 0.5}
    alone = Local(tiny.base)
    digest = alone.load(tiny.adapters["q"])
    pairs = [(3, 0), (3, 1), (4, 0)]
    solo = [alone.generate(prompt(9), digest, seed=s, sample=i, **sampling) for s, i in pairs]
    assert len({tuple(answer.tokens) for answer in solo}) == 3

    crowded = Local(tiny.base, pages=20, max_num_batched_tokens=17)
    crowded.load(tiny.adapters["q"])
    crowded.submit(prompt(30), max_tokens=130)
    answers = [crowded.submit(prompt(9), digest, seed=s, sample=i, **sampling) for s, i in pairs]
    crowded.run()
    assert crowded.engine.stats().preemptions
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in solo]


def test_without_a_seed_answers_differ(local):
    first, second = (local.generate(prompt(9), temperature=1) for _ in range(2))
    assert first.tokens != second.tokens


def test_each_position_draws_anew(local):
    bias = {7: 1e4, 8: 1e4}  # beside which the logits are as good as equal
    answer = local.generate([5], temperature=100, logit_bias=bias, seed=0, max_tokens=100)
    assert set(answer.tokens) == {7, 8} and 30 < answer.tokens.count(7) < 70


def test_top_logprobs_are_raw_and_as_many_as_each_request_asks(tiny, local):
    sampling = {"temperature": 0.3, "top_k": 1, "logit_bias": BIAS, "repetition_penalty": 2}
    silent, *answers = [local.submit(prompt(9), logprobs=n, **sampling) for n in (None, 5, 0, 20)]
    local.run()
    assert [output.logprob for output in silent.outputs] == [None] * 8
    for answer in answers:
        top = expected(answer, tiny.oracles[None]).topk(answer.request.sampling.logprobs)
        assert [output.logprob.top_ids for output in answer.outputs] == top.indices.tolist()
        values = torch.tensor([output.logprob.top_values for output in answer.outputs])
        torch.testing.assert_close(values, top.values, atol=TOLERANCE, rtol=0)
        assert error(answer, tiny.oracles[None]) < TOLERANCE


def test_twenty_solo_runs_give_the_same_bits(tiny, local):
    digest = local.load(tiny.adapters["a"])
    sampling = {"temperature": 1, "seed": 0, "logprobs": 3}
    runs = [local.generate(prompt(37), digest, salt=str(run), **sampling) for run in range(20)]
    first, *others = ([(o.token, o.logprob) for o in run.outputs] for run in runs)
    assert len(first) == 8 and others == [first] * 19


def test_ranks_and_listed_tokens(local, tiny):
    options = {"temperature": 1, "seed": 1, "prompt_logprobs": 1, "logprobs": 2}
    other = local.submit(prompt(4), logprobs=5)
    answer = local.generate(prompt(6), logprob_token_ids=[9, 4], **options)
    tokens = answer.request.prompt + answer.tokens
    found = answer.outputs[0].prompt_logprobs + [output.logprob for output in answer.outputs]
    rows = tiny.oracles[None].distributions(tokens[:-1])
    for row, token, logprob in zip(rows, tokens[1:], found, strict=True):
        assert logprob.rank == row.argsort(descending=True).tolist().index(token) + 1
        assert logprob.listed == pytest.approx(row[[9, 4]].tolist(), abs=TOLERANCE)
    assert [len(each.top_values) for each in found] == [1] * 5 + [2] * 8
    assert not other.outputs[0].logprob.listed


def test_the_prompt_can_be_left_out_of_the_repetition_penalty(local):
    given = prompt(40)
    given[0] = 7
    options = {"logit_bias": {7: 50.0}, "repetition_penalty": 1e3, "max_tokens": 2}
    assert 7 not in local.generate(given, **options).tokens
    first, second = local.generate(given, penalize_prompt=False, **options).tokens
    assert first == 7 != second


def test_a_launch_seed_makes_unseeded_requests_repeat(tiny):
    def answers(seed):
        local = Local(tiny.base, seed=seed)
        return [local.generate(prompt(4), temperature=1).tokens for _ in range(2)]

    first, second = answers(1)
    assert [first, second] == answers(1) != answers(2)
    assert first != second
