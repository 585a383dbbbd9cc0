"""Products with quantized weights, and the FP8 cache, against their reference twins."""

from dataclasses import replace

import pytest
import torch

from manylora.layers.matrices import QuantizedMatrix
from manylora.layers.rotary import rotary_table
from manylora.ops.quantized import FP8_MAX, ActivationQuant, Quantized, to_fp8
from manylora.ops.types import Rotation
from manylora.spec.errors import ModelError
from tests.ops.cuda.test_kernels import DEVICE, GPU, WIDE, CudaBackend, batch_of, compare, project
from tests.support.rig import Rig

HALF = torch.bfloat16 if GPU else torch.float16
OUTPUTS, MANY_OUTPUTS = (4208, 17008) if GPU else (40, 520)


@pytest.fixture(autouse=True)
def nearest_fp8(monkeypatch):
    """The interpreter's own casts lose the carry when they round, and FP8's smallest values."""
    if not GPU:
        from tests.support.interpreter import cast_fp8_as_a_gpu_does

        cast_fp8_as_a_gpu_does(monkeypatch)


def codes(
    inputs,
    bits=4,
    group=128,
    start=0,
    shuffled=False,
    symmetric=False,
    table=False,
    outputs=OUTPUTS,
):
    """`start`: it is a rank's part, from there on, of a wider matrix."""
    torch.manual_seed(0)
    groups = torch.arange(start + inputs) // group
    groups = (groups[torch.randperm(len(groups))] if shuffled else groups)[start:]
    shape = outputs, -(-(start + inputs) // group)
    zeros = torch.randint(2**bits + 1, shape).float()
    return Quantized(
        torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8),
        bits,
        ((torch.rand(shape) + 0.5) / 2**bits).bfloat16().float(),
        groups,
        None if table else zeros * 0 + 8 if symmetric else zeros,
        torch.randn(2**bits) if table else None,
    )


def floats(inputs, group=None, start=0, input_quant=None):
    like = codes(inputs, 8, group or start + inputs, start)
    values = to_fp8(torch.randn(like.codes.shape) * 100)
    return replace(like, codes=values, zeros=None, input_quant=input_quant)


def mxfp4(inputs, start=0):
    like = codes(inputs, group=32, start=start)
    return Quantized.of_mxfp4(
        like.codes, 2.0 ** torch.randint(-9, -2, like.scales.shape), like.groups
    )


MATRICES = {
    "4 bits": lambda: codes(2048),
    "4 bits, symmetric, in groups of 32": lambda: codes(256, group=32, symmetric=True),
    "4 bits, with a partial step": lambda: codes(576, group=64),
    "4 bits, in one group": lambda: codes(112, group=112),
    "4 bits, in groups of 16": lambda: codes(112, group=16),
    "4 bits, shuffled": lambda: codes(512, shuffled=True),
    "4 bits, a rank's part of shuffled groups": lambda: codes(256, start=256, shuffled=True),
    "4 bits, cut inside a group": lambda: codes(320, start=64).padded(OUTPUTS + 8, 384),
    "4 bits, with many outputs": lambda: codes(256, outputs=MANY_OUTPUTS),
    "8 bits, with many outputs": lambda: codes(128, 8, outputs=MANY_OUTPUTS),
    "8 bits": lambda: codes(200, 8, 96),
    "NF4": lambda: codes(320, group=64, table=True),
    "MXFP4": lambda: mxfp4(2880 if GPU else 320),
    "MXFP4 in one group": lambda: mxfp4(32),
    "MXFP4, padded": lambda: mxfp4(64, start=96).padded(OUTPUTS + 8, 160),
    "FP8 alone": lambda: floats(200, 128),
    "FP8 by token": lambda: floats(2048, input_quant=ActivationQuant()),
    "FP8 with a static scale": lambda: floats(208, input_quant=ActivationQuant(scale=0.005)),
    "FP8 in blocks": lambda: floats(1100, 128, input_quant=ActivationQuant(128)),
    "FP8 cut inside a block": lambda: floats(256, 128, 64, ActivationQuant(128)).padded(
        OUTPUTS, 512
    ),
}


@pytest.mark.parametrize("rows", [1, 16, 64, 200, 300] if GPU else [3, 260])
@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize("dtype", [HALF, torch.float16, torch.float32] if GPU else [HALF])
@pytest.mark.slow
def test_products(name, rows, dtype):
    matrix = MATRICES[name]()

    def run(rig):
        weight, x = QuantizedMatrix(rig.ops.linear, matrix), rig.randn(rows, len(matrix.groups))
        return [weight(x) for _ in range(2)]  # the first must leave its counters as they were

    # Beside ties, a few inputs round the other way; and FP8's sums are coarser.
    compare(run, dtype, pages=1, least=4e-3 if matrix.input_quant else 0)


@pytest.mark.parametrize("name", ["4 bits", "NF4", "FP8 by token"])
def test_weights_stay_small(name):
    matrix = MATRICES[name]()
    packed = QuantizedMatrix(Rig(CudaBackend, DEVICE, HALF, pages=1).ops.linear, matrix).packed
    held = sum(each.nbytes for each in packed.tensors if isinstance(each, torch.Tensor))
    assert (
        held
        <= (1.37 if matrix.table is not None else 1.07) * matrix.codes.numel() * matrix.bits / 8
    )


def test_fp8_blocks_that_a_rank_cuts_badly_are_refused():
    with pytest.raises(ModelError, match="another --tp"):
        QuantizedMatrix(
            Rig(CudaBackend, DEVICE, HALF, pages=1).ops.linear,
            floats(256, 128, 24, ActivationQuant(128)),
        )


@pytest.mark.parametrize(
    "how", [ActivationQuant(), ActivationQuant(128), ActivationQuant(scale=0.002)]
)
@pytest.mark.parametrize("count", [1, 5])
def test_norm_and_activation_quantize_what_they_make(count, how):
    rig = Rig(CudaBackend, DEVICE, HALF, **WIDE)
    batch, rows = rig.batch([(3, 1, None), (0, count, rig.adapter(lambda path: 4))])
    sites, ops = rig.sites.layers[0], rig.ops
    down, both = (project(rig, site, batch) for site in (sites["down"], sites["gate_up"]))
    normed, _ = ops.norms.add_norm(down, None, rig.randn(288), 0.1, quant=how)
    gated = ops.activations.gate_mul(both, quant=how)
    for value, (found, scales, _) in (normed, gated):
        value, width = value[:rows].float(), value.shape[1]
        scales = scales[:rows].repeat_interleave(how.group_size or width, 1)[:, :width]
        wanted = (value / scales).clamp(-FP8_MAX, FP8_MAX)
        torch.testing.assert_close(found[:rows].float(), wanted, rtol=0.07, atol=2**-9)
        assert (found[:rows].float().abs().amax(1) == FP8_MAX).all()


@pytest.mark.parametrize("kind", ["decode", "mixed"])
def test_the_cache_in_fp8(kind):
    def run(rig):
        batch, rows = batch_of(kind, rig, fill=True)
        table = rotary_table(rig.model.rope, 128).to(rig.device)
        pending = project(rig, rig.sites.layers[1]["qkv"], batch)
        pending.base[:, -1] = 1000  # which saturates
        q = rig.ops.attention.rotate_store(pending, Rotation(table, False), 1)
        assert rig.ops.pool.kv[1].itemsize == 1
        return q[:rows], rig.ops.attention.attend(q / 8, 1, None, batch)[:rows]

    compare(run, torch.float32, head_dim=64, fp8=True, pages=2048, least=1e-3)


@pytest.mark.parametrize("kind", ["decode", "mixed"])
def test_bfloat16_queries_on_the_cache_in_fp8(kind):
    def run(rig):
        batch, rows = batch_of(kind, rig, fill=True)
        q = rig.randn(batch.key.rows, rig.layout.layers[1].heads, 64)
        return [rig.ops.attention.attend(q, 1, None, batch)[:rows]]

    compare(run, torch.bfloat16, head_dim=64, fp8=True, pages=2048)


@pytest.mark.gpu
def test_many_queries_on_the_cache_in_fp8():
    """They get a program of one warp each, and the long one is split."""

    def run(rig):
        batch, rows = rig.batch([(start, 1, None) for start in (3000, *range(0, 120, 3))], True)
        q = rig.randn(batch.key.rows, rig.layout.layers[1].heads, 64)
        return [rig.ops.attention.attend(q, 1, None, batch)[:rows]]

    heads = {"num_attention_heads": 64, "num_key_value_heads": 32, "head_dim": 64}
    compare(run, torch.bfloat16, fp8=True, **heads)
