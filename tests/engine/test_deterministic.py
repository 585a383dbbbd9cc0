"""With `--deterministic`, a request has the same bits alone and in any company."""

import pytest

from manylora.models.registry import read_model
from manylora.spec.errors import ModelError
from tests.support.checks import prompt
from tests.support.gpu import GPU, save_real
from tests.support.local import Local
from tests.support.mxfp4 import save_mxfp4
from tests.support.quantized import quantize_model
from tests.support.tiny import save_model
from tests.support.zoo import (
    SHORT_CONTEXT,
    rope,
    save_expert_forms,
    save_family,
    save_forms,
    save_special_forms,
)

SEEDED = {"temperature": 1, "top_p": 0.9, "seed": 5, "max_tokens": 24, "logprobs": 3}
QUICK = [("qwen3-yarn", "bfloat16"), ("qwen3_moe", "float32")]
OTHERS = ["llama", "mistral", "gemma2", "gemma3_text", "olmo3", "mixtral", "gpt_oss", "granitemoe"]


def bits(answer):
    return answer.tokens, [output.logprob for output in answer.outputs]


def some_adapters(folder, base):
    if read_model(base).experts:
        return list(save_expert_forms(folder, base, ["stacked", "everything"]).values())
    paths = save_forms(folder, base, ["all-linear", "patterns"])
    paths |= save_special_forms(folder, base, ["dora", "norms", "new tokens"])
    return list(paths.values())


def few_pages(local, tokens):
    """Just enough for the two largest of an engine's adapters, and for so many tokens."""
    scheduler = local.engine.scheduler
    sizes = sorted(each.pages for each in scheduler.adapters.footprints.values())
    return sum(sizes[-2:]) + scheduler.kv_cache.kv_pages(tokens)


def assert_scoring_repeats_the_logprobs(local, questions, answers):
    scores = [
        local.submit(tokens + answer.tokens, adapter, max_tokens=0, prompt_logprobs=3)
        for (tokens, adapter), answer in zip(questions, answers, strict=True)
    ]
    local.run()
    for score, answer in zip(scores, answers, strict=True):
        assert score.outputs[0].prompt_logprobs[-24:] == bits(answer)[1]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*QUICK, *(pytest.param(family, "float32", marks=pytest.mark.slow) for family in OTHERS)],
)
def test_the_batch_the_chunks_the_cache_preemption_and_drafts_change_no_bit(
    tmp_path, family, dtype
):
    base = save_family(tmp_path / "base", family)
    paths = some_adapters(tmp_path, base)
    options = {"dtype": dtype, "deterministic": True, "max_model_len": 128}
    alone = Local(base, prefix_caching=False, **options)
    digests = [alone.load(path) for path in paths]
    choices = [None, *digests, {digests[0]: 0.5, digests[1]: 0.25}]
    questions = [(prompt(30 + 7 * i), adapter) for i, adapter in enumerate(choices)]
    expected = [alone.generate(*question, **SEEDED) for question in questions]

    pages = few_pages(alone, 150)
    crowded = Local(base, pages=pages, max_num_batched_tokens=19, speculation="auto", **options)
    for path in reversed(paths):
        crowded.load(path)
    answers = [crowded.submit(*question, **SEEDED) for question in questions * 3]
    answers += [crowded.submit(*questions[0], salt=str(i), **SEEDED) for i in range(6)]
    crowded.run()
    assert list(map(bits, answers)) == list(map(bits, expected * 3 + expected[:1] * 6))
    roomy = Local(base, pages=1024, speculation="auto", **options)
    for path in paths:
        roomy.load(path)
    for _ in range(2):  # the second time with cache hits and drafts
        together = [roomy.submit(*question, **SEEDED) for question in questions]
        roomy.run()
        assert list(map(bits, together)) == list(map(bits, expected))
    assert together[0].outputs[0].cached_tokens and sum(roomy.engine.stats().accepted_drafts)
    assert crowded.engine.stats().preemptions
    assert_scoring_repeats_the_logprobs(roomy, questions, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("llama", None),
        ("qwen3_moe", None),
        ("gemma3_text", None),
        ("gpt_oss", "mxfp4"),
        ("qwen3-yarn", "awq"),
        ("llama", "fp8-block"),
    ],
)
def test_on_a_gpu_in_bfloat16(tmp_path, family, form):
    """Steps have from one row to 2,048, and the samples of a prompt read its KV together."""
    served = base = save_real(tmp_path, family)
    if form:
        served, base = (
            save_mxfp4(base, tmp_path) if form == "mxfp4" else quantize_model(base, tmp_path, form)
        )
    paths = some_adapters(tmp_path, base)
    options = GPU | {"dtype": "bfloat16", "deterministic": True, "host_pages": 8192}
    options |= {"max_num_batched_tokens": 2048, "max_num_seqs": 256, "pages": 16384}
    local = Local(served, speculation="auto", **options)
    digests = [local.load(path) for path in paths]
    choices = [None, *digests, {digests[0]: 0.5, digests[1]: 0.25}]
    questions = [(prompt(150 + 37 * i, vocab=8900), each) for i, each in enumerate(choices)]
    expected = [local.generate(*question, salt="alone", **SEEDED) for question in questions]

    for copies in (3, 10, 200 // len(questions)):
        answers = []
        for question in questions:  # each cuts the prompts that follow it elsewhere
            local.submit(prompt(7 * copies + 1), choices[1], max_tokens=copies, logprobs=20)
            answers += [local.submit(*question, salt=str(copies), **SEEDED) for _ in range(copies)]
        local.run()
        assert list(map(bits, answers)) == [bits(each) for each in expected for _ in range(copies)]
    for question, answer in zip(questions, expected, strict=True):  # with cache hits and drafts
        assert bits(local.generate(*question, salt="alone", **SEEDED)) == bits(answer)
    assert sum(local.engine.stats().accepted_drafts)
    assert_scoring_repeats_the_logprobs(local, questions, expected)
    assert local.engine.stats().late_compiles == 0

    options |= {"max_num_batched_tokens": 43, "max_num_seqs": 32}
    crowded = Local(served, **options | {"pages": few_pages(local, 700)})
    for path in paths:
        crowded.load(path)
    answers = [crowded.submit(*question, **SEEDED) for question in questions]
    longer = SEEDED | {"max_tokens": 300}
    again = [crowded.submit(*questions[0], salt=str(i), **longer) for i in range(32)]
    crowded.run()
    assert list(map(bits, answers)) == list(map(bits, expected))
    assert list(map(bits, again)) == [bits(local.generate(*questions[0], **longer))] * 32
    assert crowded.engine.stats().preemptions


@pytest.mark.parametrize(
    ("family", "reason"),
    [("qwen3_5_text", "recurrent"), ("deepseek_v3", "latent")],
)
def test_a_family_for_which_it_cannot_hold_refuses_it(tmp_path, family, reason):
    with pytest.raises(ModelError, match=reason):
        Local(save_family(tmp_path / "base", family), deterministic=True)


def test_longrope_is_refused_only_beyond_its_short_context(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    config = {"head_dim": 16, **SHORT_CONTEXT, **rope("longrope", **factors, **SHORT_CONTEXT)}
    base = save_model(tmp_path / "base", "phi3", **config)
    with pytest.raises(ModelError, match="at most 32"):
        Local(base, deterministic=True)
    assert Local(base, deterministic=True, max_model_len=32).generate(prompt(9)).tokens
