"""Drafts save steps and change no answer."""

import threading

import pytest
import torch
from llguidance import LLMatcher

from manylora.engine.grammar import manager as grammar_manager
from manylora.engine.grammar.progress import GrammarProgress
from manylora.runner import startup
from manylora.scheduler.speculation.history import as_text
from manylora.spec.messages import Flush, Forget, Grammar
from tests.support.checks import assert_matches, prompt
from tests.support.local import Local
from tests.support.text import ID, make_backend
from tests.support.tiny import Oracle, save_adapter, save_model
from tests.support.zoo import save_family

slow = pytest.mark.slow
END = ID["</s>"]
SAMPLINGS = [
    {},
    {"temperature": 0.7, "seed": 5, "top_k": 3, "logprobs_mode": "processed_logprobs"},
    {"frequency_penalty": 0.02, "repetition_penalty": 1.05, "logit_bias": {7: 4.0, 8: 4.0}},
    {"logit_bias": {7: 50.0}, "end_tokens": (7,), "min_tokens": 13},
]


def accepted(local):
    return sum(local.engine.stats().accepted_drafts)


def assert_same(answer, plain, exact=False):
    assert answer.tokens == plain.tokens
    assert answer.outputs[-1].finish == plain.outputs[-1].finish
    torch.testing.assert_close(answer.logprobs, plain.logprobs, rtol=0, atol=0 if exact else 1e-4)


@pytest.fixture(scope="module")
def plain(tiny):
    return Local(tiny.base, speculation="off")


@pytest.fixture
def local(tiny):
    return Local(tiny.base, speculation="auto")


@pytest.mark.parametrize("ahead", [True, False], ids=["as on a GPU", "as on a CPU"])
def test_a_batch_that_has_been_answered_before(tiny, plain, local, ahead):
    local.engine.runs_ahead = ahead

    def run(engine):
        adapters = [engine.load(tiny.adapters["a"]), None] * 2
        steps = engine.engine.stats().steps
        answers = [
            engine.submit(prompt(9, index), adapter, max_tokens=40, **sampling)
            for index, (adapter, sampling) in enumerate(zip(adapters, SAMPLINGS, strict=True))
        ]
        engine.run()
        return answers, engine.engine.stats().steps - steps

    wanted, plain_steps = run(plain)
    for _ in range(2):
        answers, steps = run(local)
        for answer, other in zip(answers, wanted, strict=True):
            assert_same(answer, other)
    assert_matches(answers[0], tiny.oracles["a"], unlike=tiny.oracles[None])
    assert steps < plain_steps / 2 and plain.engine.stats().drafts == 0


def test_an_end_token_among_the_accepted_ends_the_answer(local):
    options = {"max_tokens": 30, "temperature": 1, "seed": 1}
    tokens = local.generate(prompt(9), **options).tokens
    for length in range(10, 20):
        assert (
            local.generate(prompt(9), **options | {"max_tokens": length}).tokens == tokens[:length]
        )
        end = tokens[length]
        answer = local.generate(prompt(9), end_tokens=(end,), **options)
        assert answer.tokens == tokens[: tokens.index(end) + 1]
    assert accepted(local) > 100


def test_answers_are_remembered_by_adapter_and_salt_until_they_are_dropped(tiny, local):
    a = local.load(tiny.adapters["a"])
    # The same seed gives the same answer under any adapter, since the bias drowns the logits.
    options = {"max_tokens": 20, "temperature": 1e6, "seed": 1}

    def draws_on_history(adapter, salt=None):
        before = accepted(local)
        assert local.generate([1], adapter, salt, **options).tokens == tokens
        return accepted(local) > before

    tokens = local.generate([1], a, **options).tokens
    assert draws_on_history(a)
    assert not draws_on_history(None) and not draws_on_history(a, "pepper")
    local.engine.handle(Forget(a))
    local.load(tiny.adapters["a"])
    assert not draws_on_history(a) and draws_on_history(None)
    local.engine.handle(Flush())
    assert not draws_on_history(None)


def test_a_large_batch_has_no_drafts(local):
    for _ in range(2):
        for _ in range(17):
            local.submit(prompt(9), max_tokens=10, logit_bias={7: 50})
        local.run()
    assert local.engine.stats().drafts == 0
    local.generate(prompt(9), max_tokens=10, logit_bias={7: 50})
    assert accepted(local) > 0


@pytest.fixture
def following(tmp_path, monkeypatch):
    monkeypatch.setattr(grammar_manager, "_PATIENCE", 10)
    make_backend().save(path := str(tmp_path / "tokenizer.json"))
    return lambda lark: {
        "guide": Grammar(LLMatcher.grammar_from_lark(lark), path, 300),
        "end_tokens": (END,),
        "max_tokens": 60,
        "temperature": 1,
        "seed": 2,
    }


def test_what_a_grammar_forces_is_drafted(plain, local, following):
    options = following('start: /[0-9]/ "QWZXJKVBNMPLRTYU" /[0-9]/')
    answer = local.generate(prompt(9), **options)
    assert_same(answer, plain.generate(prompt(9), **options))
    assert len(answer.tokens) == 19 and local.engine.stats().steps <= 9


@pytest.mark.parametrize(
    "lark",
    [
        "start: /[ab]{30}/",
        "start: /[ab]{9}c[ab]{9}/",  # the history's drafts run into the c
        'start: text "z" /[ab]{9}/\ntext[max_tokens=20]: /[ab]*/',  # it cannot be rolled back
    ],
)
def test_drafts_follow_the_grammar(plain, local, following, lark):
    local.generate(prompt(9), **following("start: /[ab]{30}/"))
    before = local.engine.stats().drafts
    answer = local.generate(prompt(9), **following(lark))
    assert_same(answer, plain.generate(prompt(9), **following(lark)))
    assert answer.outputs[-1].finish == "stop" and local.engine.stats().drafts > before


def test_drafts_whose_masks_are_late_are_left_out(plain, local, following, monkeypatch):
    options = following("start: /[ab]{30}/")
    wanted = local.generate(prompt(9), **options)
    go, look_ahead = threading.Event(), GrammarProgress.look_ahead
    asked = []

    def late(*given):
        asked.append(given)
        go.wait(60)
        return look_ahead(*given)

    monkeypatch.setattr(GrammarProgress, "look_ahead", late)
    monkeypatch.setattr(grammar_manager, "_PATIENCE", 0.05)
    before = accepted(local)
    answer = local.submit(prompt(9), **options)
    try:
        local.run(until=lambda: asked)
        local.step()
        assert accepted(local) == before
    finally:
        go.set()
    local.run()
    assert_same(answer, wanted)


@pytest.mark.parametrize(
    ("family", "dtype", "exact"),
    [
        ("llama", "float32", True),
        pytest.param("llama", "bfloat16", True, marks=slow),
        pytest.param("gemma3_text", "bfloat16", True, marks=slow),
        pytest.param("qwen3_moe", "bfloat16", True, marks=slow),
        # These run partly in plain torch, whose last bit depends on the number of rows.
        ("qwen3_5_text", "float32", False),
        *(
            pytest.param(family, "float32", False, marks=slow)
            for family in ("granitemoehybrid", "lfm2", "deepseek_v3")
        ),
    ],
)
def test_a_request_that_drafts_from_its_first_run(tmp_path, family, dtype, exact):
    base = save_family(tmp_path / "base", family)
    local = Local(base, dtype=dtype, speculation="auto", prefix_caching=False)
    adapter = local.load(save_adapter(tmp_path / "a", base, target_modules=["o_proj", "out_proj"]))
    options = {"max_tokens": 60, "temperature": 1, "seed": 3}
    first = local.generate(prompt(21), adapter, **options)
    before = accepted(local)
    assert_same(local.generate(prompt(21), adapter, **options), first, exact)
    assert before < 10 and accepted(local) > 35
    # With another seed it parts from the history, so drafts are sent and rejected.
    options |= {"seed": 4, "top_k": 2}
    plain = Local(base, dtype=dtype, speculation="off", prefix_caching=False)
    plain.load(tmp_path / "a")
    for _ in range(2):
        options["seed"] += 1
        wanted = plain.generate(prompt(21), adapter, **options)
        assert_same(local.generate(prompt(21), adapter, **options), wanted, exact)
    assert local.engine.stats().drafts > accepted(local)


@slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_drafts_on_the_triton_kernels(tmp_path, monkeypatch, family):
    """In the interpreter, unless there is a GPU. The second run checks a wrong draft too."""
    backend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
    monkeypatch.setattr(startup, "make_backend", backend)
    base = save_family(tmp_path / "base", family)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"max_num_batched_tokens": 32, "max_num_seqs": 2}
    local = Local(base, device=device, speculation="auto", **sizes)
    local.engine.runs_ahead = False
    oracle = Oracle(base)
    tokens = greedy_tokens(oracle, prompt(3), 9)
    answers = [local.submit(prompt(3), max_tokens=9, salt=salt) for salt in ("right", "wrong")]
    for answer, known in zip(answers, (tokens, [*tokens[:3], 1, *tokens[4:]]), strict=True):
        history = local.engine.scheduler.drafter.histories.of(answer.request)
        for _ in range(2):
            history.add(as_text(prompt(3)), as_text(known))
    local.run()
    for answer in answers:
        assert_matches(answer, oracle)
    assert 4 < accepted(local) < local.engine.stats().drafts


def greedy_tokens(oracle, given, count):
    tokens = []
    for _ in range(count):
        tokens.append(oracle.distributions(given + tokens)[-1].argmax().item())
    return tokens


def test_a_grammar_brings_no_drafts_to_a_request_for_routed_experts(tmp_path, following):
    base = save_model(tmp_path / "base", "qwen3_moe")
    local = Local(base, return_routed_experts=True, speculation="auto")
    options = following('start: /[0-9]/ "QWZXJKVBNMPLRTYU" /[0-9]/')
    answer = local.generate(prompt(9), return_routed_experts=True, **options)
    assert len(answer.tokens) == 19 and local.engine.stats().drafts == 0
