"""Constrained sequences, beside free ones, with masks that are early, late or impossible."""

import re
import threading

import pytest
import torch
from llguidance import LLMatcher

from manylora.engine import grammar_manager
from manylora.spec.messages import Grammar
from tests.support.checks import assert_matches, error, expected, prompt
from tests.support.local import Local
from tests.support.text import ID, byte_ids, make_backend

END = ID["</s>"]
DIGITS = byte_ids(b"0123456789")


@pytest.fixture
def local(tiny):
    return Local(tiny.base)


@pytest.fixture
def following(tmp_path):
    make_backend().save(path := str(tmp_path / "tokenizer.json"))
    return lambda regex: {
        "guide": Grammar(LLMatcher.grammar_from_regex(regex), path, 300),
        "end_tokens": (END,),
        "max_tokens": 40,
    }


@pytest.mark.parametrize("patience", [0, 10])
def test_each_token_is_the_likeliest_that_is_allowed(local, tiny, following, monkeypatch, patience):
    monkeypatch.setattr(grammar_manager, "_PATIENCE", patience)
    a = local.load(tiny.adapters["a"])
    bound = local.submit(prompt(32), a, prompt_logprobs=0, **following("[0-9]{20}"))
    free = local.submit(prompt(32), max_tokens=30)
    local.run()
    assert_matches(free, tiny.oracles[None])
    best = expected(bound, tiny.oracles["a"])[:20, DIGITS].argmax(1)
    assert bound.tokens == [*torch.tensor(DIGITS)[best].tolist(), END]
    assert error(bound, tiny.oracles["a"]) < 1e-3  # logprobs are the raw distribution's
    assert len(bound.outputs[0].prompt_logprobs) == 31


def test_a_late_mask_holds_up_nobody_and_changes_nothing(local, tiny, following, monkeypatch):
    options = following("[0-9]{20}") | {"temperature": 1, "seed": 3, "frequency_penalty": 1}
    on_time = local.generate(prompt(16), **options)
    go, mask = threading.Event(), grammar_manager._mask
    monkeypatch.setattr(grammar_manager, "_mask", lambda *given: go.wait() and mask(*given))
    late, free = local.submit(prompt(16), **options), local.submit(prompt(9), max_tokens=30)
    try:
        local.run(until=lambda: free.ended)
        assert not late.outputs
    finally:
        go.set()
    local.run()
    assert late.tokens == on_time.tokens


def test_preemption_keeps_the_place_in_the_grammar(tiny, following):
    local = Local(tiny.base, pages=12, max_model_len=160)
    options = following("([0-9]{3}-){25}") | {"max_tokens": 120}
    answers = [local.submit(prompt(10, seed), **options) for seed in range(2)]
    local.run()
    assert local.engine.stats().preemptions
    for answer in answers:
        assert re.fullmatch(r"(\d{3}-){25}", make_backend().decode(answer.tokens))


def test_the_grammar_ends_an_answer_whatever_min_tokens_says(local, following):
    answer = local.generate(prompt(5), min_tokens=30, **following("[0-9]{2,4}"))
    assert (len(answer.tokens), answer.outputs[-1].finish) == (5, "stop")


def test_a_grammar_that_breaks_fails_its_request_alone(local, tiny, following):
    broken, free = local.submit(prompt(5), **following("(")), local.submit(prompt(7))
    local.run()
    assert "cannot follow its constraint" in broken.outputs[-1].failure.message
    assert_matches(free, tiny.oracles[None])
    assert local.engine.scheduler.pools[0].available == local.info.pool_pages
