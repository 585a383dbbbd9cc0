"""Requests for hidden states give transformers' and PEFT's, however their prompts are computed."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from manylora.runner import pooler
from manylora.spec.pooling import Pooling
from tests.support.any_decoder import save_tiny
from tests.support.checks import assert_matches, prompt
from tests.support.heads import HeadOracle, add_head, assert_close, pooled, save_with_head
from tests.support.local import Local
from tests.support.remote import engines
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import FAMILIES, HYBRIDS, MORE_FAMILIES, VARIANTS, save_family

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
slow = pytest.mark.slow
HIDDEN = 64


def reduce(states, pooling):
    rows = states[pooling.start : pooling.end]
    weights = torch.arange(pooling.start + 1, pooling.end + 1)[:, None]
    return {
        "none": rows,
        "mean": rows.mean(0, keepdim=True),
        "max": rows.amax(0, keepdim=True),
        "mean_sqrt_len_tokens": rows.sum(0, keepdim=True) / len(rows) ** 0.5,
        "weightedmean": (rows * weights).sum(0, keepdim=True) / weights.sum(),
    }[pooling.reduction]


def every_pooling(length):
    reductions = ("mean", "weightedmean", "mean_sqrt_len_tokens", "max", "none")
    poolings = [Pooling(start, length, each) for each in reductions for start in (0, 37)]
    return [*poolings, Pooling(length - 1, length), Pooling(0, 1), Pooling(50, 51)]


def submit(engine, tokens, adapter, pooling, **more):
    return engine.submit(tokens, adapter, pooling=pooling, max_tokens=0, logprobs=None, **more)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def local(tiny, request):
    return Local(tiny.base, pages=96, device=request.param, max_num_batched_tokens=23)


def test_every_reduction_in_chunks_beside_chat_and_then_from_the_cache(tiny, local):
    tokens = prompt(70)
    states = HeadOracle(tiny.base)(tokens)
    poolings = every_pooling(len(tokens))
    chat = local.submit(prompt(9), local.load(tiny.adapters["a"]), max_tokens=40)
    cold = [submit(local, tokens, None, each, salt=str(i)) for i, each in enumerate(poolings)]
    local.run()
    warm = [submit(local, tokens, None, each, salt="0") for each in poolings]
    local.run()
    assert_matches(chat, tiny.oracles["a"])
    for pooling, first, second in zip(poolings, cold, warm, strict=True):
        assert_close(pooled(first, HIDDEN), reduce(states, pooling))
        assert_close(pooled(second, HIDDEN), reduce(states, pooling))
        assert first.outputs[0].cached_tokens == 0
        assert second.outputs[0].cached_tokens == pooling.start // 16 * 16


@pytest.mark.parametrize("reduction", ["mean", "max", "none"])
def test_a_preempted_request_counts_no_token_twice(tiny, local, reduction):
    tokens = prompt(70, seed=1)
    pooling = Pooling(3, 70, reduction)
    answer = submit(local, tokens, None, pooling)
    scheduler = local.engine.scheduler
    sequence = scheduler.open[answer.request.id]
    local.run(until=lambda: sequence.num_committed > 20)
    scheduler._preempt(sequence)
    local.run()
    assert_close(pooled(answer, HIDDEN), reduce(HeadOracle(tiny.base)(tokens), pooling))


@pytest.fixture(scope="module")
def classifiers(tiny, local, tmp_path_factory):
    """Each one's adapter, number of labels and oracle. The last's matrix takes several pages."""
    made = []
    for seed, labels in enumerate((1, 3, 70)):
        folder = save_with_head(tmp_path_factory.mktemp("head"), tiny.base, "SEQ_CLS", labels, seed)
        made.append((local.read(folder), labels, HeadOracle(tiny.base, folder, labels)))
    return made


@pytest.mark.parametrize("matrix_rows", [4096, 3], ids=["one product", "several"])
def test_classifiers_of_several_sizes_share_steps_and_are_evicted_with_their_heads(
    local, classifiers, monkeypatch, matrix_rows
):
    monkeypatch.setattr(pooler, "_MAX_MATRIX_ROWS", matrix_rows)
    digests = [local.load(adapter) for adapter, _, _ in classifiers]
    for length in (3, 41):
        tokens = prompt(length, matrix_rows)
        last = Pooling(length - 1, length)
        answers = [submit(local, tokens, digest, last) for digest in digests * 2]
        submit(local, tokens, None, last)
        local.run()
        for answer, (_, labels, oracle) in zip(answers, classifiers * 2, strict=True):
            assert_close(pooled(answer, labels)[0], oracle(tokens))
        evictions = local.engine.stats().adapter_evictions
        for seed in range(4):  # these fill the pool together
            submit(local, prompt(500, seed), None, Pooling(0, 1), salt=f"{length} {matrix_rows}")
        local.run()
        assert local.engine.stats().adapter_evictions > evictions


def test_a_request_that_overflows_fails_alone(tiny, local, classifiers):
    adapter, labels, oracle = classifiers[1]
    modules = {path: replace(lora, scale=1e38) for path, lora in adapter.modules.items()}
    broken = local.load(replace(adapter, digest="broken", modules=modules))
    digest = local.load(adapter)
    local.generate([5], digest, max_tokens=0)
    for tokens in ([5], prompt(6)):
        whole = Pooling(0, len(tokens))
        failed = submit(local, tokens, broken, whole)
        embedded = submit(local, tokens, None, whole)
        classified = submit(local, tokens, digest, Pooling(len(tokens) - 1, len(tokens)))
        local.run()
        assert "not finite" in failed.outputs[-1].failure.message
        assert_close(pooled(embedded, HIDDEN), reduce(HeadOracle(tiny.base)(tokens), whole))
        assert_close(pooled(classified, labels)[0], oracle(tokens))


def test_the_pooler_s_calls_do_not_grow_with_the_batch_and_read_no_value(
    local, classifiers, monkeypatch
):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                steps[-1].append(str(op))
            return op(*args, **kwargs or {})

    def launch(*args, launch=pooler.Pooler.launch):
        steps.append([])
        with Calls():
            return launch(*args)

    digests = [local.load(adapter) for adapter, _, _ in classifiers]
    for digest in digests:
        local.generate([5], digest, max_tokens=0)  # so that all are in the pool
    monkeypatch.setattr(pooler.Pooler, "launch", launch)
    steps = []
    for batch in (digests[:1], digests * 3):
        for digest in batch:
            submit(local, [5, 6], digest, Pooling(1, 2))
        local.run()
    alone, together = filter(None, steps)
    assert alone == together
    assert not [op for op in alone if "_local_scalar_dense" in op or "nonzero" in op]


def check_family(engine, finish, base, folder):
    """A head on the family's chat adapter, and the base's mean: in chunks, and from the cache."""
    tokens = prompt(100)
    adapter = save_adapter(folder / "adapter", base, target_modules=["o_proj", "out_proj"])

    def final_states(oracle):
        states = []
        lm_head = oracle.model.get_output_embeddings()
        lm_head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
        oracle.distributions(tokens)
        return states[0]

    plain, adapted = final_states(Oracle(base)), final_states(Oracle(base, adapter))
    hidden = plain.shape[1]
    matrix = add_head(adapter, hidden)
    assert (adapted - plain).abs().max() > 0.01
    digest = engine.load(adapter)
    cached = []
    for _ in range(2):
        answers = [
            submit(engine, tokens, digest, Pooling(99, 100)),
            submit(engine, tokens, digest, Pooling(0, 100, "none")),
            submit(engine, tokens, None, Pooling(5, 100)),
            submit(engine, tokens, digest, Pooling(99, 100)),
        ]
        finish(*answers)
        last, by_token, mean, again = answers
        assert_close(pooled(by_token, 3), adapted @ matrix.T)
        assert_close(pooled(mean, hidden)[0], plain[5:].mean(0))
        for answer in (last, again):
            assert_close(pooled(answer, 3), adapted[-1:] @ matrix.T)
            cached.append(answer.outputs[0].cached_tokens)
    assert max(cached) > 0


@slow
@pytest.mark.parametrize(
    "family",
    [*FAMILIES, *MORE_FAMILIES, *VARIANTS, *HYBRIDS],
)
def test_every_family(tmp_path, family):
    base = save_family(tmp_path, family)
    local = Local(base, pages=1024, max_num_batched_tokens=23)
    check_family(local, lambda *_: local.run(), base, tmp_path)


@slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_text", {"tp": 2}),
        ("qwen3_moe", {"tp": 2, "enable_dp_attention": True}),
        ("llama", {"dp": 2}),
    ],
    ids=["tp", "dp attention", "dp"],
)
def test_several_ranks(tmp_path, family, settings):
    base = save_family(tmp_path, family)
    with engines(base, max_num_batched_tokens=64, **settings) as remote:
        check_family(remote, remote.finish, base, tmp_path)


@slow
@pytest.mark.parametrize("model_type", ["gpt2", "opt"])
def test_a_model_that_transformers_runs(tmp_path, model_type):
    base = save_tiny(tmp_path / "base", model_type)
    local = Local(base, model_impl="transformers", max_num_batched_tokens=23)
    tokens = prompt(40)
    for task, pooling, width in (
        ("SEQ_CLS", Pooling(39, 40), 2),
        ("FEATURE_EXTRACTION", Pooling(0, 40, "none"), HIDDEN),
    ):
        folder = save_with_head(tmp_path / task, base, task)
        answer = submit(local, tokens, local.load(folder), pooling)
        local.run()
        assert_close(pooled(answer, width), HeadOracle(base, folder)(tokens).view(-1, width))
