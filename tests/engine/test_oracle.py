"""Every family and adapter form gives PEFT's answer, however it is scheduled."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.checks import TOLERANCE, assert_matches, prompt
from tests.support.local import Local
from tests.support.tiny import Oracle, save_adapter, save_model
from tests.support.zoo import FAMILIES, rope, save_family, save_forms


@pytest.fixture(scope="module", params=FAMILIES)
def zoo(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    base = save_family(folder, request.param)
    adapters = save_forms(folder, base)
    oracles = {name: Oracle(base, path) for name, path in adapters.items()} | {None: Oracle(base)}
    return SimpleNamespace(base=base, adapters=adapters, oracles=oracles)


def start(zoo, **settings):
    local = Local(zoo.base, **settings)
    return local, {name: local.load(path) for name, path in zoo.adapters.items()} | {None: None}


def check(zoo, answers):
    for name, answer in answers:
        assert_matches(answer, zoo.oracles[name], unlike=zoo.oracles[None] if name else None)


def test_alone(zoo):
    local, digests = start(zoo)
    check(zoo, [(name, local.generate(prompt(37), digest)) for name, digest in digests.items()])


@pytest.mark.parametrize("budget", [512, 23])
def test_mixed_and_then_from_the_cache(zoo, budget):
    local, digests = start(zoo, pages=1024, max_num_batched_tokens=budget)
    for cached in (False, True):
        answers = [
            (name, local.submit(prompt(length), digest))
            for length in (1, 16, 50)
            for name, digest in digests.items()
        ]
        local.run()
        check(zoo, answers)
        hits = {answer.outputs[0].cached_tokens for _, answer in answers}
        assert hits == ({0, 48} if cached else {0})


def test_a_pool_so_small_that_it_evicts_and_preempts(zoo):
    roomy, _ = start(zoo)
    largest = max(f.pages for f in roomy.engine.scheduler.adapters.footprints.values())
    local, digests = start(zoo, pages=largest + 12, host_pages=largest + 4)
    answers = [
        (name, local.submit(prompt(20, seed), digest, max_tokens=100 if name is None else 12))
        for name, digest in digests.items()
        for seed in range(2 if name else largest // 4 + 3)
    ]
    local.run()
    check(zoo, answers)
    stats = local.engine.stats()
    assert stats.preemptions and stats.adapter_evictions and local.fetches
    assert stats.free_pages + stats.cached_pages + stats.adapter_pages == local.info.pool_pages


def test_scoring_a_prompt_across_chunks_on_a_warm_cache(zoo):
    local, digests = start(zoo, max_num_batched_tokens=19, max_num_seqs=7)
    tokens = prompt(70)
    for digest in digests.values():
        local.submit(tokens, digest)
    local.run()
    answers = {
        n: local.submit(tokens, d, max_tokens=0, prompt_logprobs=2) for n, d in digests.items()
    }
    local.run()
    for name, answer in answers.items():
        (output,) = answer.outputs
        assert (output.token, output.finish) == (None, "length")
        values = torch.tensor([entry.value for entry in output.prompt_logprobs])
        torch.testing.assert_close(values, zoo.oracles[name].score(tokens), atol=TOLERANCE, rtol=0)
        top = zoo.oracles[name].distributions(tokens)[-2].topk(2)
        assert output.prompt_logprobs[-1].top_ids == top.indices.tolist()


def test_rows_longer_than_a_page(tmp_path):
    base = save_model(tmp_path / "base", vocab_size=5003)
    adapter = save_adapter(tmp_path / "a", base, target_modules=["embed_tokens", "lm_head"])
    local = Local(base)
    assert local.info.page_bytes < 5003 * 4
    answer = local.generate(prompt(30, vocab=5003), local.load(adapter), max_tokens=20)
    assert max(answer.tokens) > 4096
    assert_matches(answer, Oracle(base, adapter), unlike=Oracle(base))


def test_ranks_far_apart_in_one_batch_and_over_the_scratch_budget(tmp_path):
    base = save_model(tmp_path / "base")
    adapters = [save_adapter(tmp_path / str(r), base, r, r=r) for r in (1, 5, 17, 48, 256)]
    local = Local(base, pages=1024)
    digests = [local.load(adapter) for adapter in adapters]
    assert local.engine.scheduler.limits.rank_tokens < 300 * 256
    answers = [local.submit(prompt(300 if i == 4 else 9), d) for i, d in enumerate(digests)]
    local.run()
    for answer, adapter in zip(answers, adapters, strict=True):
        assert_matches(answer, Oracle(base, adapter), unlike=Oracle(base))


def test_longrope_changes_its_frequencies_for_the_whole_sequence(tmp_path):
    factors = {
        "short_factor": [1 + i / 8 for i in range(8)],
        "long_factor": [2.0 + i for i in range(8)],
    }
    config = rope("longrope", **factors) | {"original_max_position_embeddings": 40}
    base = save_model(tmp_path / "base", "phi3", **config)
    adapter = save_adapter(tmp_path / "a", base)
    local, oracle = Local(base), Oracle(base, adapter)
    digest = local.load(adapter)
    # They share their first pages, but not their frequencies. The second crosses over as it runs.
    for length in (33, 37, 40, 41, 60, 34):
        answer = local.generate(prompt(60)[:length], digest, max_tokens=7)
        tokens = answer.request.prompt + answer.tokens
        each = [oracle.distributions(tokens[:end])[-1] for end in range(length, len(tokens))]
        torch.testing.assert_close(
            answer.logprobs, torch.stack(each).amax(1), atol=TOLERANCE, rtol=0
        )
