"""Each Numba kernel against its reference twin in float32."""

import dataclasses
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import manylora
from manylora.checkpoint.files import RandomTensors
from manylora.layers.builder import LayerBuilder
from manylora.layers.rotary import rotary_table
from manylora.models.registry import parse_config
from manylora.ops.cpu import linear
from manylora.ops.cpu.backend import CpuBackend
from manylora.ops.reference.backend import ReferenceBackend
from manylora.ops.reference.sampling import ReferenceSampling
from manylora.ops.types import Pending, Rotation
from manylora.runner import sizing
from manylora.spec.model.rope import Rope
from tests.ops.test_sampling import FILTERS, choices
from tests.support.checks import error, prompt
from tests.support.local import Local
from tests.support.rig import Rig
from tests.support.tiny import SIZES, Oracle, save_adapter, save_model

# No width is a multiple of a vector's. The vocabulary takes three pieces, and calls for threads.
ODD = {"hidden_size": 149, "intermediate_size": 603, "head_dim": 32, "vocab_size": 2501}
ROUNDING = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}
dtypes = pytest.mark.parametrize("dtype", ROUNDING, ids=str)


def assert_rows_close(got, wanted, tolerance=1e-5):
    assert got.shape == wanted.shape
    assert torch.equal(got.isnan(), wanted.isnan())
    got, wanted = (x.float().nan_to_num().flatten(1) for x in (got, wanted))
    assert ((got - wanted).norm(dim=1) <= tolerance * wanted.norm(dim=1)).all()


def compare(run, dtype, tolerance=1e-5, **config):
    """The rigs hold equal values, and activations are float32, so the dtype loses nothing."""
    rigs = (
        Rig(CpuBackend, "cpu", dtype, **config),
        Rig(ReferenceBackend, "cpu", torch.float32, **config),
    )
    for got, wanted in zip(*map(run, rigs), strict=True):
        assert_rows_close(got, wanted, tolerance)


def activations(rig, rows, *shape, scale=1.0):
    """The second row holds a NaN, which must show there and nowhere else."""
    x = rig.randn(rows, *shape, scale=scale).float()
    x[1, ..., 3] = torch.nan
    return x


def pending(rig, site, batch, scale=1.0):
    return Pending(activations(rig, batch.key.rows, site.bounds[-1], scale=scale), site, batch)


def plain_batch(rig):
    return rig.batch([(3, 1, None), (16, 1, None), (20, 35, None)])


@pytest.fixture(params=[False, True], ids=["widening", "native"])
def native(request, monkeypatch):
    """torch's bfloat16 products run on any processor, if slowly."""
    monkeypatch.setattr(linear, "has_bfloat16_matmul", lambda: request.param)
    return request.param


@dtypes
@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(128, 64), (7, 5), (203, 2501)])
def test_matmul(dtype, lossless, outputs, inputs, native):
    rig, native = Rig(CpuBackend, "cpu", dtype, **ODD), native and dtype == torch.bfloat16
    matrix = rig.randn(outputs, inputs) / (1 if lossless else 3)
    packed, x = rig.ops.linear.pack(matrix), activations(rig, 131, inputs)
    for rows in (*range(1, 14), 131):
        got, wanted = rig.ops.linear.matmul(x[:rows], packed), F.linear(x[:rows], matrix.float())
        assert_rows_close(got, wanted, ROUNDING[dtype] if native and rows > 8 else 1e-5)


def test_logits_are_not_rounded_to_bfloat16(native):
    rig = Rig(CpuBackend, "cpu", torch.bfloat16, **ODD)
    tensors = RandomTensors(torch.device("cpu"), torch.bfloat16, None)
    model = dataclasses.replace(rig.model, tied=True)
    embedding, head = LayerBuilder(model, tensors, rig.ops).embedding_and_head()
    x = activations(rig, 16, rig.model.hidden)
    assert_rows_close(head.weight(x), F.linear(x, embedding.linear.weight.table.float()), 1e-5)


def test_weights_that_bfloat16_holds_take_half_the_memory():
    rig = Rig(CpuBackend, "cpu", torch.float32)
    matrix = rig.randn(128, 64)
    assert rig.ops.linear.pack(matrix).data.nbytes == matrix.nbytes // 2
    matrix[77, 5] = 1 + 2**-10
    assert rig.ops.linear.pack(matrix).data.nbytes == matrix.nbytes


@dtypes
def test_adapter_terms(dtype):
    def run(rig):
        even = rig.adapter(lambda path: 5)
        ranks = {"q": 40, "v": 3, "u": 17, "d": 72, "l": 9, "e": 20}
        uneven = rig.adapter(lambda path: ranks.get(path.split(".")[-1][0]))
        runs = [(5, 1, even)] * 3 + [(33, 1, uneven), (0, 1, None)]
        batch, _ = rig.batch([*runs, (0, 71, uneven), (17, 2, even), (0, 26, even), (3, 9, None)])
        table = rig.randn(rig.model.vocab, rig.model.hidden, scale=0.02)
        ops, layer = rig.ops, rig.sites.layers[1]
        yield ops.lora.resolve(
            ops.lora.project(batch.tokens, table.__getitem__, rig.sites.embedding, None, batch)
        )
        for site in (layer["qkv"], layer["o"], layer["gate_up"], layer["down"], rig.sites.head):
            inputs, outputs = len(site.inputs), site.bounds[-1]
            base = partial(F.linear, weight=rig.randn(outputs, inputs, scale=inputs**-0.5).float())
            x = activations(rig, batch.key.rows, inputs)
            yield ops.lora.resolve(ops.lora.project(x, base, site, rig.randn(outputs), batch))

    compare(run, dtype, **ODD)


@dtypes
@pytest.mark.parametrize("first", [False, True])
def test_add_norm(dtype, first):
    def run(rig):
        x = pending(rig, rig.sites.layers[0]["down"], plain_batch(rig)[0])
        residual = None if first else rig.randn(*x.base.shape).float()
        normed, total = rig.ops.norms.add_norm(x, residual, rig.randn(rig.model.hidden), 0.1)
        return normed.value, total

    compare(run, dtype, **ODD)


@pytest.mark.parametrize("scale", [1, 100])
def test_gate_mul(scale):
    def run(rig):
        site = rig.sites.layers[1]["gate_up"]
        return [rig.ops.activations.gate_mul(pending(rig, site, plain_batch(rig)[0], scale)).value]

    compare(run, torch.float32, 1e-6, **ODD)


@dtypes
@pytest.mark.parametrize(
    ("dim", "pairs", "interleaved", "normed"),
    [(128, 64, False, True), (26, 9, False, False), (64, 16, True, True)],
)
def test_rotate_store(dtype, dim, pairs, interleaved, normed):
    def run(rig):
        batch, rows = plain_batch(rig)
        table = rotary_table(Rope(frequencies=tuple(0.9**i for i in range(pairs))), 128)
        rotation = Rotation(table, interleaved, rig.randn(2, dim) if normed else None, 0.1)
        q = rig.ops.attention.rotate_store(
            pending(rig, rig.sites.layers[1]["qkv"], batch), rotation, 1
        )
        slots = batch.slot_mappings[0][:rows]
        stored = rig.ops.pool.kv[1][slots // 16, :, :, slots % 16]
        rig.ops.pool.kv[1].view(torch.uint8)[slots // 16, :, :, slots % 16] = 255
        assert (rig.ops.pool.pages == 255).all(), "padding rows, or others, wrote elsewhere"
        return q[:rows], stored.to(dtype)

    compare(run, dtype, ROUNDING[dtype] / 4 if dtype != torch.float32 else 1e-5, head_dim=dim)


@dtypes
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"),
    [(8, 2, 128, None), (7, 1, 64, 64), (2, 2, 26, 200), (3, 1, 32, 5), (4, 2, 96, 1)],
)
def test_attention(dtype, heads, kv_heads, dim, window):
    def run(rig):
        runs = [(0, 1), (15, 1), (63, 1), (64, 1), (700, 1), (0, 150), (500, 45), (127, 2)]
        batch, rows = rig.batch([(*each, None) for each in runs], fill=True)
        q = activations(rig, batch.key.rows, heads, dim, scale=2)
        out = rig.ops.attention.attend(q, 1, window, batch)[:rows]
        if isinstance(rig.ops, CpuBackend):  # some of torch's kernels give zeros for a NaN query
            assert out[1].isnan().all()
        return [out[:1], out[2:]]

    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    compare(run, dtype, **ODD | shape)


@pytest.mark.parametrize(("soft_cap", "has_sinks"), [(3.0, False), (None, True)])
def test_attention_with_a_soft_cap_or_sinks(soft_cap, has_sinks):
    def run(rig):
        batch, rows = rig.batch([(0, 1, None), (700, 1, None), (40, 30, None)], fill=True)
        q = activations(rig, batch.key.rows, 6, 32, scale=2).nan_to_num()
        sinks = 4 + rig.randn(6, scale=3) if has_sinks else None
        return [rig.ops.attention.attend(q, 1, 300, batch, 0.2, soft_cap, sinks)[:rows]]

    compare(run, torch.float32, **ODD | {"num_attention_heads": 6, "num_key_value_heads": 2})


@pytest.mark.parametrize("window", [None, 20])
def test_attention_within_images_in_both_directions(window):
    """The images cross tiles and blocks of keys, outgrow the window, and end a chunk."""

    def run(rig):
        batch, rows = rig.batch([(70, 1, None), (0, 150, None), (250, 45, None)], fill=True)
        lookahead = rig.lookahead(batch, range(3, 141), range(143, 146), range(153, 196))
        q = activations(rig, batch.key.rows, 6, 32, scale=2).nan_to_num()
        return [rig.ops.attention.attend(q, 1, window, batch, lookahead=lookahead)[:rows]]

    compare(run, torch.float32, **ODD | {"num_attention_heads": 6, "num_key_value_heads": 2})


@pytest.mark.parametrize("vocab", [13, 320, 20_011])
def test_sample(vocab):
    torch.manual_seed(0)
    kinds = [(0, 0, 1, 0), *FILTERS, (1, vocab - 1, 0.99, 0), (1, 0, 0, 0), (1e-5, 0, 1, 1)]
    records, logits = choices(kinds * 40), torch.randn(40, len(kinds), vocab) * 2
    logits[0, :, 5:] = -torch.inf  # fewer tokens left than top-k asks for
    logits[1:5] = logits[1:5].round()  # ties
    logits[5] -= 1000  # far below what pads the last vector
    broken = logits[-5:]
    broken[0, :, 7], broken[1, :, -1], broken[2, :, 0] = torch.nan, -torch.nan, torch.nan
    broken[3, :, 2], broken[4] = torch.inf, -torch.inf
    wanted = ReferenceSampling().sample(logits.flatten(0, 1), records)
    assert (wanted < 0).sum() == 5 * len(kinds)
    got = Rig(CpuBackend, "cpu", torch.float32).ops.sampling.sample(logits.flatten(0, 1), records)
    assert got.tolist() == wanted.tolist()


def test_a_tensor_of_another_type_or_layout_is_refused():
    rig = Rig(CpuBackend, "cpu", torch.float32)
    x = pending(rig, rig.sites.layers[0]["down"], plain_batch(rig)[0])
    for residual, weight in ((x.base.half(), rig.randn(64)), (None, rig.randn(128)[::2])):
        with pytest.raises(TypeError, match=r"contiguous tensor of torch\.float32"):
            rig.ops.norms.add_norm(x, residual, weight, 0.1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    base = save_model(folder / "base", attention_bias=True, vocab_size=2501)
    ends = ["embed_tokens", "lm_head", "q_proj", "v_proj", "down_proj"]
    return base, save_adapter(folder / "adapter", base, target_modules=ends)


@dtypes
def test_the_engine_in_each_dtype_compiles_nothing_late(saved, dtype, native):
    local = Local(saved[0], dtype=str(dtype).removeprefix("torch."))
    answer = local.generate(prompt(40), local.load(saved[1]))
    assert error(answer, Oracle(*saved)) < 20 * ROUNDING[dtype] < error(answer, Oracle(saved[0]))
    assert local.engine.runner.ops.compiled_kernels() and not local.engine.stats().late_compiles


def test_bits_depend_neither_on_threads_nor_on_the_batch(saved):
    def logprobs(threads, others):
        torch.set_num_threads(threads)
        local = Local(saved[0], max_num_batched_tokens=37 if others else 512)
        digest = local.load(saved[1])
        for seed in range(others):
            local.submit(prompt(9, seed), digest if seed % 2 else None, max_tokens=30)
        return local.generate(prompt(150), digest).logprobs

    before = torch.get_num_threads()
    try:
        assert torch.equal(logprobs(1, 0), logprobs(3, 7))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float32", None])
def test_the_default_dtype(stored, native):
    model = parse_config({"model_type": "llama", "dtype": stored} | SIZES)
    wanted = torch.bfloat16 if native and stored == "bfloat16" else torch.float32
    assert sizing.choose_dtype("auto", model, torch.device("cpu")) == wanted


@pytest.mark.slow
def test_the_cache_works_beside_a_read_only_package_and_follows_its_sources(tmp_path):
    package = tmp_path / "site" / "manylora"
    source = Path(manylora.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "ops/cpu/__pycache__").touch()  # a file in the folder's place stops even root
    script = (
        "import torch; from manylora.ops.cpu import launch;"
        "from manylora.ops.cpu.kernels.activations import gate_mul;"
        "print(launch.CpuKernel(gate_mul, torch.float32)._worker.cache_hits)"
    )

    def start(home):
        env = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
        env |= {"PYTHONPATH": str(package.parent), "HOME": str(home), "XDG_CACHE_HOME": str(home)}
        command = [sys.executable, "-c", script]
        return subprocess.run(
            command, env=env, capture_output=True, text=True, check=True, timeout=500
        )

    assert [int(start(tmp_path).stdout) for _ in range(2)] == [0, 1]
    with (package / "ops/cpu/kernels/vectors.py").open("a") as file:
        file.write("# changed\n")
    assert int(start(tmp_path).stdout) == 0
    assert "set NUMBA_CACHE_DIR" in start(package / "py.typed").stderr


@pytest.mark.slow
def test_with_the_narrowest_vectors():
    """Arm's width, and x86's without AVX."""
    chosen = "float32 and (matmul or terms or norm or rotate or attention) or gate_mul or sample"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True, timeout=500)
