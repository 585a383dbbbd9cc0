"""With `--deterministic`, a request has the same bits alone and in any company."""

import pytest

from manylora.models.registry import read_model
from manylora.spec.errors import ModelError
from tests.support.checks import prompt
from tests.support.local import Local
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


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*QUICK, *(pytest.param(family, "float32", marks=pytest.mark.slow) for family in OTHERS)],
)
def test_the_batch_the_chunks_the_cache_preemption_and_drafts_change_no_bit(
    tmp_path, family, dtype
):
    base = save_family(tmp_path / "base", family)
    if read_model(base).experts:
        paths = save_expert_forms(tmp_path, base, ["stacked", "everything"])
    else:
        paths = save_forms(tmp_path, base, ["all-linear", "patterns"])
        paths |= save_special_forms(tmp_path, base, ["dora", "norms", "new tokens"])
    options = {"dtype": dtype, "deterministic": True, "max_model_len": 128}
    alone = Local(base, prefix_caching=False, **options)
    digests = [alone.load(path) for path in paths.values()]
    choices = [None, *digests, {digests[0]: 0.5, digests[1]: 0.25}]
    questions = [(prompt(30 + 7 * i), adapter) for i, adapter in enumerate(choices)]
    expected = [alone.generate(*question, **SEEDED) for question in questions]

    most = sum(
        sorted(each.pages for each in alone.engine.scheduler.adapters.footprints.values())[-2:]
    )
    pages = most + alone.engine.scheduler.kv_cache.kv_pages(150)
    crowded = Local(base, pages=pages, max_num_batched_tokens=19, speculation="auto", **options)
    for path in reversed(paths.values()):
        crowded.load(path)
    answers = [crowded.submit(*question, **SEEDED) for question in questions * 3]
    answers += [crowded.submit(*questions[0], salt=str(i), **SEEDED) for i in range(6)]
    crowded.run()
    assert list(map(bits, answers)) == list(map(bits, expected * 3 + expected[:1] * 6))
    roomy = Local(base, pages=1024, speculation="auto", **options)
    for path in paths.values():
        roomy.load(path)
    for _ in range(2):  # the second time with cache hits and drafts
        together = [roomy.submit(*question, **SEEDED) for question in questions]
        roomy.run()
        assert list(map(bits, together)) == list(map(bits, expected))
    assert together[0].outputs[0].cached_tokens and sum(roomy.engine.stats().accepted_drafts)
    assert crowded.engine.stats().preemptions

    scoring = {"max_tokens": 0, "prompt_logprobs": 3}
    scores = [
        roomy.submit(tokens + answer.tokens, adapter, **scoring)
        for (tokens, adapter), answer in zip(questions, expected, strict=True)
    ]
    roomy.run()
    for score, answer in zip(scores, expected, strict=True):
        assert score.outputs[0].prompt_logprobs[-24:] == bits(answer)[1]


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
