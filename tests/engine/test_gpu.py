"""The whole engine on the Triton kernels: under graphs on a GPU, and once in the interpreter."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer

from manylora.models.registry import read_model
from manylora.runner import startup
from tests.support.checks import assert_matches, expected, prompt
from tests.support.fixed_routes import FixedRoutes
from tests.support.gpu import GPU, REAL_HEADS, save_real
from tests.support.local import Local
from tests.support.mxfp4 import save_mxfp4
from tests.support.remote import engines
from tests.support.tiny import Oracle, save_adapter, save_model
from tests.support.zoo import (
    ACTIVATED,
    INVOCATION,
    MORE_FAMILIES,
    VARIANTS,
    save_expert_forms,
    save_family,
    save_forms,
    save_special_forms,
)


def largest(errors):
    return torch.cat(errors).abs().max().item()


def rms(errors):
    return torch.cat(errors).square().mean().sqrt().item()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "special"),
    [*((family, False) for family in REAL_HEADS), ("qwen2", True), ("qwen3-yarn", True)],
)
def test_bfloat16_is_at_most_twice_as_far_from_float32_as_peft_is(
    family, special, tmp_path, monkeypatch
):
    base = save_real(tmp_path, family)
    served = base
    if family == "gpt_oss":
        served, base = save_mxfp4(base, tmp_path)
    routes = FixedRoutes(read_model(base).experts, monkeypatch)
    if not (adapters := save_expert_forms(tmp_path, base, ["stacked", "everything"])):
        adapters = (save_special_forms if special else save_forms)(tmp_path, base)
        adapters["rank 256"] = save_adapter(tmp_path / "big", base, r=256)
    local = Local(served, dtype="bfloat16", host_pages=8192, **GPU)
    assert local.engine.runner.graphs  # so every adapter is loaded after the capture
    digests = {name: local.load(path) for name, path in adapters.items()} | {None: None}
    answers = {name: [] for name in digests}
    for length in (300, 1, 45, 300):  # the last finds its prompt cached
        for name, digest in digests.items():
            tokens = prompt(length, vocab=8900)
            answers[name].append(local.submit(tokens, digest, max_tokens=24, logprobs=8))
            local.step()
    local.run()
    assert local.engine.stats().late_compiles == 0
    plain = routes.impose(Oracle(base, device="cuda"))
    for name, mine in answers.items():
        exact = routes.impose(Oracle(base, adapters.get(name), device="cuda"))
        peft = routes.impose(Oracle(base, adapters.get(name), torch.bfloat16, "cuda"))
        errors = {"ours": [], "peft": [], "no adapter": []}
        for answer in mine:
            ids = torch.tensor([output.logprob.top_ids for output in answer.outputs])
            wanted = expected(answer, exact).gather(1, ids)
            errors["ours"].append(
                torch.tensor([o.logprob.top_values for o in answer.outputs]) - wanted
            )
            errors["peft"].append(expected(answer, peft).gather(1, ids) - wanted)
            first = F.pad(plain.distributions(answer.request.prompt)[-1:], (0, 100), value=-20)
            errors["no adapter"].append(first.gather(1, ids[:1]) - wanted[:1])
        ours, theirs, without = map(rms, errors.values())
        worst = largest(errors["ours"]) / largest(errors["peft"])
        print(f"{family}, {name}: {ours / theirs:.2f} of PEFT's error, {worst:.2f} of its largest")
        assert ours <= 2 * theirs, name
        assert worst <= 2, name
        assert name is None or without > 3 * theirs, name


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "llama-tied-linear", "qwen3-yarn", "phi3-partial"])
def test_all_forms_in_one_batch_in_float32(family, tmp_path):
    base = save_family(tmp_path, family)
    plain = save_forms(tmp_path, base, ["all-linear", "patterns", "both ends"])
    paths = plain | save_special_forms(tmp_path, base)
    paths["activated"] = save_adapter(tmp_path / "activated", base, **ACTIVATED)
    local = Local(base, host_pages=8192, **GPU | {"max_num_batched_tokens": 100})
    digests = {name: local.load(path) for name, path in paths.items()} | {None: None}
    oracles = {name: Oracle(base, paths.get(name)) for name in digests}
    weights = {"patterns": 0.7, "both ends": -0.4}
    digests["mix"] = {digests[name]: weight for name, weight in weights.items()}
    oracles["mix"] = Oracle(base, paths["patterns"])
    (model := oracles["mix"].model).load_adapter(paths["both ends"], "other")
    model.base_model.set_adapter(["default", "other"])
    for module in model.modules():
        for name, weight in zip(("default", "other"), weights.values(), strict=True):
            if isinstance(module, LoraLayer) and name in module.scaling:
                module.scaling[name] *= weight
    answers = []
    for length in (70, 2, 70):
        tokens = [token + 10 for token in prompt(length, vocab=260)] + INVOCATION + [20, 30]
        for name, digest in digests.items():
            start = length if name == "activated" else 0
            answers.append((name, local.submit(tokens, digest, adapters_from=start, max_tokens=5)))
    local.run()
    assert local.engine.stats().late_compiles == 0
    for name, answer in answers:
        assert_matches(answer, oracles[name])


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*MORE_FAMILIES, *VARIANTS, "nemotron_h", "nemotron_h-experts"])
def test_the_newer_families_in_float32(family, tmp_path):
    base = save_family(tmp_path, family)
    paths = save_expert_forms(tmp_path, base) | save_forms(tmp_path, base, ["both ends"])
    paths |= save_special_forms(tmp_path, base, ["norms"]) | {None: None}
    local = Local(base, host_pages=8192, **GPU | {"max_num_batched_tokens": 100})
    digests = {name: path and local.load(path) for name, path in paths.items()}
    answers = [
        (name, local.submit(prompt(n), d, max_tokens=5))
        for n in (70, 2)
        for name, d in digests.items()
    ]
    local.run()
    assert local.engine.stats().late_compiles == 0
    oracles = {name: Oracle(base, path) for name, path in paths.items()}
    for name, answer in answers:
        assert_matches(answer, oracles[name])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3-yarn", "deepseek_v3"])
def test_released_weights_take_no_memory_and_come_back_the_same(family, tmp_path):
    local = Local(save_real(tmp_path, family), dtype="bfloat16", graphs=False, **GPU)
    weights, first = local.engine.runner.model.weights, local.generate(prompt(12))
    size, before = weights.nbytes, torch.cuda.memory_allocated()
    stored = sum(file.stat().st_size for file in local.folder.glob("*.safetensors"))
    assert size == pytest.approx(stored / 2, rel=0.05)  # the files are in float32
    weights.release()
    assert weights.nbytes == 0 and before - torch.cuda.memory_allocated() >= size
    weights.restore()
    assert torch.equal(local.generate(prompt(12)).logprobs, first.logprobs)


@pytest.mark.gpu
def test_windows_free_their_pages_under_graphs(tmp_path):
    base = save_family(tmp_path, "gemma3_text", max_position_embeddings=2048)
    path = save_adapter(tmp_path / "a", base, r=4)
    local, oracle = Local(base, **GPU | {"pages": 160}), Oracle(base, path)
    digest = local.load(path)
    for _ in range(2):  # the second time, from the cache
        answers = [local.submit(prompt(n), digest, max_tokens=40) for n in (1500, 3, 100)]
        local.run()
        for answer in answers:
            assert_matches(answer, oracle)
    assert local.info.pool_tokens < 1500 and answers[0].outputs[0].cached_tokens


@pytest.mark.gpu
def test_graphs_change_nothing_while_adapters_come_and_go(tmp_path):
    base = save_model(tmp_path / "base", max_position_embeddings=1024)
    adapters = save_forms(tmp_path, base)
    runs = []
    for graphs in (True, False):
        local = Local(base, **GPU | {"pages": 160})  # so few that adapters are evicted
        local.engine.runner.graphs = local.engine.runner.graphs if graphs else None
        digests = [local.load(path) for path in adapters.values()]
        answers = [local.submit(prompt(20), digests[0], max_tokens=500)]
        for i in range(45):
            answers.append(local.submit(prompt(1 + 3 * i), digests[i % 9], max_tokens=5 + i))
            for _ in range(i % 12):
                local.step()
        local.run()
        assert local.engine.stats().adapter_evictions
        runs.append(answers)
    oracles = [Oracle(base, path) for path in adapters.values()]
    for i, (replayed, eager) in enumerate(zip(*runs, strict=True)):
        assert replayed.tokens == eager.tokens
        assert_matches(replayed, oracles[max(i - 1, 0) % 9])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_request_alone_repeats_its_bits(dtype, tmp_path):
    base = save_real(tmp_path, "llama")
    local = Local(base, dtype=dtype, **GPU)
    digest = local.load(save_adapter(tmp_path / "adapter", base, r=16))
    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.2}
    answers = [local.generate(prompt(400), digest, salt=str(i), **sampling) for i in range(20)]
    assert all(torch.equal(answer.logprobs, answers[0].logprobs) for answer in answers)
    assert local.engine.stats().late_compiles == 0


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text", "deepseek_v3"])
def test_drafts_keep_a_lone_requests_bits(family, tmp_path):
    """The answer crosses the length from which a context is split in two."""
    base = save_real(tmp_path, family)
    local = Local(base, dtype="bfloat16", speculation="auto", prefix_caching=False, **GPU)
    adapter = local.load(save_adapter(tmp_path / "a", base, target_modules=["o_proj"]))
    options = {"max_tokens": 70, "temperature": 1, "seed": 1}
    first, second = (local.generate(prompt(160), adapter, **options) for _ in range(2))
    assert first.tokens == second.tokens and torch.equal(first.logprobs, second.logprobs)
    stats = local.engine.stats()
    assert sum(stats.accepted_drafts) > 30 and stats.late_compiles == 0


@pytest.mark.gpu
def test_a_batch_without_adapters_launches_no_adapter_kernel(tmp_path):
    base = save_model(tmp_path / "base")
    local = Local(base, **GPU)
    digest = local.load(save_adapter(tmp_path / "adapter", base))

    def launched(adapter):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            local.generate(prompt(30), adapter)
        return {event.name for event in profile.events()} & {"attend", "shrink", "expand"}

    assert launched(digest) == {"attend", "shrink", "expand"}
    assert launched(None) == {"attend"}


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama-3", "qwen2", "phi3-partial"])
def test_two_ranks_that_share_the_gpu_run_the_sharded_kernels(family, tmp_path):
    base = save_real(tmp_path, family)
    paths = save_forms(tmp_path, base, ["all-linear", "patterns", "both ends"])
    paths |= save_special_forms(tmp_path, base, ["dora", "lora_bias", "norms", "new tokens"])
    sizes = {"max_num_batched_tokens": 64, "max_num_seqs": 16, "pool_size": 2**30}
    with engines(base, device="cuda:0,cuda:0", tp=2, **sizes) as remote:
        digests = {name: remote.load(path) for name, path in paths.items()} | {None: None}
        answers = {n: remote.submit(prompt(70, vocab=8900), d) for n, d in digests.items()}
        remote.finish(*answers.values())
        assert remote.wait(remote.client.stats()).late_compiles == 0
    for name, answer in answers.items():
        assert_matches(answer, Oracle(base, paths.get(name)))


@pytest.fixture
def store():
    """For a group of one rank."""
    yield dist.HashStore()
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.gpu
def test_an_nccl_group_is_captured_in_the_graphs(tmp_path, store, monkeypatch, request):
    base = save_family(tmp_path, "llama")
    paths = save_forms(tmp_path, base, ["both ends"]) | save_special_forms(tmp_path, base, ["dora"])
    captured, all_reduce = [], dist.all_reduce

    def record(*given, **named):
        captured.append(torch.cuda.is_current_stream_capturing())
        all_reduce(*given, **named)

    monkeypatch.setattr(dist, "all_reduce", record)
    local = Local(base, store=store, **GPU)
    # Or NCCL waits for them when the group ends.
    request.addfinalizer(lambda: setattr(local.engine.runner, "graphs", None))
    assert dist.get_backend() == "nccl" and any(captured)
    captured.clear()
    answers = [local.submit(prompt(40), local.load(path)) for path in paths.values()]
    local.run()
    assert not captured  # steps only replay
    for answer, path in zip(answers, paths.values(), strict=True):
        assert_matches(answer, Oracle(base, path), unlike=Oracle(base))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the kernels run on it")
@pytest.mark.parametrize(
    ("family", "grouped"),
    [
        ("qwen2", False),
        *(
            pytest.param(f, True, marks=pytest.mark.slow)
            for f in ("qwen2", "deepseek_v3", "gemma3_text", "granitemoe")
        ),
    ],
)
def test_in_the_interpreter(tmp_path, monkeypatch, store, family, grouped):
    backend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
    monkeypatch.setattr(startup, "make_backend", backend)
    base = save_family(tmp_path, family)
    adapters = save_expert_forms(tmp_path, base, ["everything"])
    adapters = (adapters or save_forms(tmp_path, base, ["patterns", "both ends"])) | {None: None}
    local = Local(base, max_num_batched_tokens=40, store=store if grouped else None)
    answers = [
        local.submit(prompt(30), path and local.load(path), max_tokens=3)
        for path in adapters.values()
    ]
    local.run()
    for answer, path in zip(answers, adapters.values(), strict=True):
        assert_matches(answer, Oracle(base, path), unlike=path and Oracle(base))
