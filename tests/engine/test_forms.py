"""The forms that hold more than low-rank terms give PEFT's answer, beside each other too."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.checks import TOLERANCE, assert_matches, error, prompt
from tests.support.local import Local
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import ACTIVATED, INVOCATION, save_family, save_forms, save_special_forms

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

VOCAB, SMALLEST = 300, 280
PLAIN = ["all-linear", "patterns", "both ends"]
# What each family adds: biases; tied ends; norms of q and k; fused modules.
FAMILIES = {
    "llama": {},
    "llama-tied-linear": {},
    "qwen3-yarn": {"names": ["norms", "dora", "lora_bias", "new tokens"]},
    "phi3-partial": {"names": ["dora", "lora_bias", "pissa", "new tokens"]},
}


@pytest.fixture(scope="module", params=FAMILIES)
def zoo(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    base = save_family(folder, request.param)
    paths = save_special_forms(folder, base, **FAMILIES[request.param])
    paths |= save_forms(folder, base, PLAIN)
    read = Local(base).read
    adapters = {name: read(path) for name, path in paths.items()}
    oracles = {name: Oracle(base, path) for name, path in paths.items()} | {None: Oracle(base)}
    return SimpleNamespace(base=base, paths=paths, adapters=adapters, oracles=oracles)


def start(zoo, **settings):
    local = Local(zoo.base, pages=2048, **settings)
    return local, {name: local.load(each) for name, each in zoo.adapters.items()} | {None: None}


def check(zoo, answers):
    for name, answer in answers:
        comparable = name and max(answer.request.prompt + answer.tokens) < VOCAB
        try:
            assert_matches(answer, zoo.oracles[name], unlike=comparable and zoo.oracles[None])
        except AssertionError as error:
            error.add_note(f"with the form {name!r}")
            raise


def test_alone(zoo):
    local, digests = start(zoo)
    tokens = prompt(37, vocab=SMALLEST)
    check(zoo, [(name, local.generate(tokens, digest)) for name, digest in digests.items()])


@pytest.mark.parametrize("budget", [1024, 23])
def test_together_and_then_from_the_cache(zoo, budget):
    local, digests = start(zoo, max_num_batched_tokens=budget)
    for cached in (False, True):
        answers = [
            (name, local.submit(prompt(length, vocab=SMALLEST), digest, max_tokens=5))
            for length in (1, 40)
            for name, digest in digests.items()
        ]
        local.run()
        check(zoo, answers)
        hits = {answer.outputs[0].cached_tokens for _, answer in answers}
        assert hits == ({0, 32} if cached else {0})


def test_new_tokens_are_read_and_scored(zoo):
    local, digests = start(zoo, max_num_batched_tokens=19)
    sizes = {name: each.vocab for name, each in zoo.adapters.items() if (each.vocab or 0) > VOCAB}
    prompts = {name: [*prompt(20), size - 1, 5, VOCAB, 6] for name, size in sizes.items()}
    scored = {
        name: local.submit(tokens, digests[name], max_tokens=0, prompt_logprobs=0)
        for name, tokens in prompts.items()
    }
    continued = [(name, local.submit(tokens, digests[name])) for name, tokens in prompts.items()]
    local.run()
    assert "new tokens" in scored
    check(zoo, continued)
    for name, answer in scored.items():
        values = torch.tensor([entry.value for entry in answer.outputs[0].prompt_logprobs])
        expected = zoo.oracles[name].score(prompts[name])
        torch.testing.assert_close(values, expected, atol=TOLERANCE, rtol=0)


def test_each_emits_its_own_vocabulary_and_no_other(zoo):
    local, digests = start(zoo)
    sizes = {name: each.vocab or VOCAB for name, each in zoo.adapters.items()} | {None: VOCAB}
    # The last token of each is urged. A second request draws almost evenly from all that it may.
    last = {
        name: local.submit([3, 4], digest, max_tokens=2, logit_bias={sizes[name] - 1: 100.0})
        for name, digest in digests.items()
    }
    hot = {
        name: local.submit([3, 4], digest, max_tokens=16, temperature=50.0, seed=seed)
        for seed, (name, digest) in enumerate(digests.items())
    }
    local.run()
    for name, size in sizes.items():
        assert last[name].tokens == [size - 1] * 2 and max(hot[name].tokens) < size, name
        for answer in (last[name], hot[name]):
            expected = zoo.oracles[name].score([3, 4, *answer.tokens])[1:]
            torch.testing.assert_close(answer.logprobs, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("budget", [512, 13])
def test_activated_lora_reuses_the_bases_prefix(zoo, tmp_path, budget):
    path = save_adapter(tmp_path, zoo.base, **ACTIVATED)
    local, oracle = Local(zoo.base, max_num_batched_tokens=budget), Oracle(zoo.base, path)
    adapter = local.read(path)
    assert adapter.invocation == tuple(INVOCATION)
    context = prompt(10) + INVOCATION + prompt(24)  # only the last invocation counts
    tokens = context + INVOCATION + prompt(20)
    local.generate(context)
    for cached in (32, 48):
        answer = local.generate(tokens, local.load(adapter), adapters_from=len(context))
        assert answer.outputs[0].cached_tokens == cached
        assert_matches(answer, oracle, unlike=zoo.oracles[None])
    plain = local.generate(tokens)
    assert plain.outputs[0].cached_tokens == 32
    assert_matches(plain, zoo.oracles[None])


def test_mixes_equal_pefts_concatenation(zoo):
    local, digests = start(zoo, max_num_batched_tokens=50)
    oracle, names = Oracle(zoo.base, zoo.paths[PLAIN[0]]), ["default", "1", "2"]
    for name, form in zip(names[1:], PLAIN[1:], strict=True):
        oracle.model.load_adapter(zoo.paths[form], name)
    mixes = [(0.7, 0.3), (0.3, 0.7), (1.5, -0.5, 0.8)]
    answers = [
        local.submit(prompt(40), {digests[f]: w for f, w in zip(PLAIN, weights, strict=False)})
        for weights in mixes
    ]
    others = [(name, local.submit(prompt(40), digests[name])) for name in ("dora", PLAIN[0], None)]
    local.run()
    check(zoo, others)
    for index, (weights, answer) in enumerate(zip(mixes, answers, strict=True)):
        oracle.model.add_weighted_adapter(names[: len(weights)], weights, f"mix{index}", "cat")
        oracle.model.set_adapter(f"mix{index}")
        assert_matches(answer, oracle, unlike=zoo.oracles[PLAIN[0]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_on_a_cpu(dtype, tmp_path):
    base = save_family(tmp_path, "qwen3-yarn")
    paths = save_special_forms(tmp_path, base, ["dora", "norms", "larger vocabulary"])
    local, plain = Local(base, dtype=dtype), Oracle(base)
    answers = [local.submit(prompt(40), local.load(path), max_tokens=1) for path in paths.values()]
    local.run()
    for answer, path in zip(answers, paths.values(), strict=True):
        without = plain.distributions(prompt(40))[-1].max() - answer.logprobs[0]
        assert error(answer, Oracle(base, path)) < 0.05 < without.abs()
