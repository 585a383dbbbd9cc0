"""Constrained sequences, beside free ones, with masks that are early, late or impossible."""

import re
import threading

import msgspec
import pytest
import torch
from llguidance import LLMatcher

from manylora.engine.grammar import manager as grammar_manager
from manylora.engine.grammar.progress import GrammarProgress
from manylora.spec.messages import Add, Grammar, Request
from manylora.spec.sampling import Sampling
from tests.support.checks import assert_matches, error, expected, prompt
from tests.support.local import Local
from tests.support.text import ID, LONG_CHAIN, byte_ids, make_backend

END = ID["</s>"]
DIGITS = byte_ids(b"0123456789")


@pytest.fixture
def local(tiny):
    return Local(tiny.base, speculation="auto")


@pytest.fixture
def following(tmp_path):
    make_backend().save(path := str(tmp_path / "tokenizer.json"))
    return lambda regex, slow=False: {
        "guide": Grammar(LLMatcher.grammar_from_regex(regex), path, 300, slow),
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
    go, advance = threading.Event(), GrammarProgress.advance
    monkeypatch.setattr(GrammarProgress, "advance", lambda *given: go.wait(60) and advance(*given))
    late, free = local.submit(prompt(16), **options), local.submit(prompt(9), max_tokens=30)
    try:
        local.run(until=lambda: free.ended)
        assert not late.outputs
    finally:
        go.set()
    local.run()
    assert late.tokens == on_time.tokens


def test_a_grammar_compiles_once_and_slow_ones_hold_up_no_quick_one(local, following, monkeypatch):
    go, compiled, make_matcher = threading.Event(), [], grammar_manager.make_matcher

    def held_back(tokenizer, text):
        compiled.append(text)
        assert "[ab]" in text or go.wait(60)
        return make_matcher(tokenizer, text)

    monkeypatch.setattr(grammar_manager, "make_matcher", held_back)
    lengths = [2, 3, 4] * 2
    slow = [local.submit(prompt(5), **following(f"[0-9]{{{n}}}", slow=True)) for n in lengths]
    quick = local.submit(prompt(5), **following("[ab]{4}"))
    try:
        local.run(until=lambda: quick.ended)
        assert quick.outputs[-1].finish == "stop" and not any(each.outputs for each in slow)
    finally:
        go.set()
    local.run()
    assert [len(each.tokens) - 1 for each in slow] == lengths
    assert len(compiled) == len(set(compiled)) == 4


def test_the_samples_of_a_prompt_send_their_grammar_once():
    first, second = Grammar("first text", "path", 300), Grammar("second text", "path", 300)
    requests = [
        Request(id=i, prompt=[1], sampling=Sampling(), grammar=grammar)
        for i, grammar in enumerate([first, first, first, None, None, second, second])
    ]
    data = msgspec.msgpack.encode(Add.pack(requests))
    assert data.count(b"first text") == data.count(b"second text") == 1
    assert msgspec.msgpack.decode(data, type=Add).unpack() == requests


def test_the_engine_has_the_stack_for_a_long_chain_of_rules(local, following):
    options = following("")
    options["guide"] = msgspec.structs.replace(options["guide"], text=LONG_CHAIN)
    assert local.generate(prompt(5), **options).tokens == [DIGITS[7], END]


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
