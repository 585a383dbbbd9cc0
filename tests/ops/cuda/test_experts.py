"""The kernels of experts and of latent attention, against their reference twins."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs

from manylora.checkpoint.files import RandomTensors
from manylora.layers.builder import LayerBuilder
from manylora.layers.experts import GroupedLinear
from manylora.ops.reference.backend import ReferenceBackend
from manylora.ops.reference.experts import choose_experts
from manylora.ops.types import Activation, Pending, Routes
from manylora.spec.model import ClampedSwiGLU, ExpertsSpec
from manylora.spec.model.shards import Shard
from tests.ops.cuda.test_kernels import DEVICE, DTYPE, GPU, CudaBackend, compare, project
from tests.ops.cuda.test_quantized import HALF, MATRICES, OUTPUTS, mxfp4, nearest_fp8  # noqa: F401
from tests.support.rig import LIMITS, Rig

MOE = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2}
LATENT = {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 2,
    "moe_intermediate_size": 16,
    "num_attention_heads": 18 if GPU else 2,
    "num_key_value_heads": 18 if GPU else 2,
    "q_lora_rank": 48,
    "kv_lora_rank": 512 if GPU else 40,
    "qk_nope_head_dim": 128 if GPU else 24,
    "qk_rope_head_dim": 64 if GPU else 8,
    "v_head_dim": 128 if GPU else 20,
}
batches = pytest.mark.parametrize("kind", ["base", "one token", "mixed", "mix"])


def batch_of(kind, rig, fill=False):
    long = 300 if GPU else 6
    if kind == "base":
        return rig.batch([(300, 1, None), (20, min(3 * long, 500), None)], fill)
    first = rig.adapter(lambda path: 5)
    if kind == "one token":
        return rig.batch([(9, 1, first)], fill)
    second = rig.adapter(lambda path: 11 * ("up" in path or "kv_b" in path or "o_proj" in path))
    runs = [(5, 1, first), (3, 1, second), (0, 1, None), (17, long, first)]
    if kind == "mix":
        runs += [(2, 3, (structs.replace(*first, weight=0.7), structs.replace(*second, weight=-2)))]
    return rig.batch(runs, fill)


@pytest.mark.parametrize(
    "how",
    [
        {"count": 128, "per_token": 8},
        {"count": 5, "per_token": 3, "normalized": False, "scale": 2.5},
        {"count": 160, "per_token": 6, "groups": 8, "kept_groups": 3},
        {
            "count": 24,
            "per_token": 4,
            "groups": 3,
            "kept_groups": 2,
            "group_best": 2,
            "sigmoid": True,
            "biased": True,
        },
    ],
)
def test_route(how):
    how = ExpertsSpec(intermediate=1, **how)
    rig = Rig(CudaBackend, DEVICE, DTYPE)
    batch, rows = rig.batch([(0, 13, None)])
    torch.manual_seed(0)
    logits = torch.randn(batch.key.rows, how.count, device=DEVICE)
    logits[rows - 1] = torch.nan
    bias = torch.randn(how.count, device=DEVICE) / 4 if how.biased else None
    routes, (experts, weights) = (
        rig.ops.experts.route(logits, bias, how, batch),
        choose_experts(logits, bias, how),
    )
    assert torch.equal(routes.experts[: rows - 1], experts[: rows - 1])
    torch.testing.assert_close(routes.weights[:rows], weights[:rows], equal_nan=True)
    assert len({*routes.experts[rows - 1].tolist()} & {*range(how.count)}) == how.per_token
    assert (routes.experts[rows:] == -1).all()


def routes_for(rig, batch, site):
    """The same in every dtype, which a router's would not be."""
    generator = torch.Generator().manual_seed(0)
    weights, experts = torch.rand(batch.key.rows, 6, generator=generator).topk(2)
    experts = experts.int().to(rig.device).where(batch.slot_mappings[0][:, None] >= 0, -1)
    return rig.ops.experts.sort(Routes(experts, weights.to(rig.device), 6), site)


@batches
@pytest.mark.parametrize("shard", [Shard(), Shard(1, 2), Shard(2, 4, whole_experts=True)])
def test_a_layer_of_experts(kind, shard):
    def run(rig):
        (batch, rows), ops, sites = batch_of(kind, rig), rig.ops, rig.sites.layers[1]
        first, second = (
            GroupedLinear(
                ops,
                site,
                *ops.experts.pack(
                    [
                        rig.randn(site.bounds[-1], len(site.inputs), scale=0.1)
                        for _ in range(len(site.experts))
                    ]
                ),
            )
            for site in (sites["experts_gate_up"], sites["experts_down"])
        )
        routes, x = (
            routes_for(rig, batch, first.site),
            rig.randn(batch.key.rows, rig.model.hidden),
        )
        gate_up = Pending(first(Activation(x), routes, batch), first.site, batch)
        hidden = ops.activations.gate_mul(gate_up)
        return [ops.experts.combine(second(hidden, routes, batch), routes, second.site)[:rows]]

    sizes = (
        {"hidden_size": 2304, "head_dim": 64, "moe_intermediate_size": 768}
        if GPU
        else {"moe_intermediate_size": 40}
    )
    compare(run, shard=shard, least=2e-2 * GPU, pages=2048, **MOE, **sizes)


@pytest.mark.parametrize("tokens", [3, 400, 1000] if GPU else [3])
@pytest.mark.parametrize(
    "name",
    ["4 bits, shuffled", "8 bits", "NF4", "MXFP4", "FP8 with a static scale", "FP8 in blocks"],
)
def test_quantized_experts(name, tokens):
    matrix = MATRICES[name]()
    matrices = [replace(matrix, scales=matrix.scales.roll(e, 0)) for e in range(6)]

    def run(rig):
        (batch, rows), site = rig.batch([(0, tokens, None)]), rig.sites.layers[0]["experts_gate_up"]
        x, stack = (
            rig.randn(batch.key.rows, len(matrix.groups)),
            GroupedLinear(rig.ops, site, *rig.ops.experts.pack(matrices)),
        )
        return [stack(Activation(x), routes_for(rig, batch, site), batch)[: 2 * rows]]

    limits = structs.replace(LIMITS, tokens=1024)
    compare(run, HALF, least=4e-3, limits=limits, moe_intermediate_size=OUTPUTS // 2, **MOE)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("tokens", [1, 7])
def test_a_few_rows_split_the_experts_inputs(packed, tokens):
    """The 17 steps of the packed weights do not divide evenly, and the bias must count once."""
    inputs = 17 * 128

    def run(rig):
        batch, rows = rig.batch([(3, 1, None)] * tokens)
        site = rig.sites.layers[0]["experts_gate_up"]
        matrix = mxfp4(inputs) if packed else rig.randn(OUTPUTS, inputs, scale=0.1)
        matrices = [
            replace(matrix, scales=matrix.scales.roll(e, 0)) if packed else matrix.roll(e, 0)
            for e in range(6)
        ]
        bias = rig.randn(6, OUTPUTS, scale=5)
        stack = GroupedLinear(rig.ops, site, *rig.ops.experts.pack(matrices), bias)
        x = Activation(rig.randn(batch.key.rows, inputs))
        # Twice, since the first launch must leave its counters as it found them.
        return [stack(x, routes_for(rig, batch, site), batch)[: 2 * rows] for _ in range(2)]

    compare(run, HALF, least=4e-3, moe_intermediate_size=OUTPUTS // 2, **MOE)


@pytest.mark.parametrize("kind", ["one token", "mixed"])
@pytest.mark.parametrize("shard", [Shard(), Shard(2, 4, whole_experts=True)])
def test_experts_with_biases_and_clamps(kind, shard):
    def grouped_linear(rig, site):
        count, outputs = len(site.experts), site.bounds[-1]
        matrices = [rig.randn(outputs, len(site.inputs), scale=0.1) for _ in range(count)]
        weight, quant = rig.ops.experts.pack(matrices)
        return GroupedLinear(rig.ops, site, weight, quant, rig.randn(count, outputs))

    def run(rig):
        batch, rows = batch_of(kind, rig)
        gate_up = grouped_linear(rig, rig.sites.layers[1]["experts_gate_up"])
        down = grouped_linear(rig, rig.sites.layers[1]["experts_down"])
        routes = routes_for(rig, batch, gate_up.site)
        x = Activation(rig.randn(batch.key.rows, rig.model.hidden))
        pending = Pending(gate_up(x, routes, batch), gate_up.site, batch)
        hidden = rig.ops.activations.gate_mul(pending, ClampedSwiGLU(alpha=1.702, limit=0.8))
        return [rig.ops.experts.combine(down(hidden, routes, batch), routes, down.site)[:rows]]

    compare(run, shard=shard, least=2e-2 * GPU, pages=2048, moe_intermediate_size=40, **MOE)


class Weights(RandomTensors):
    def __init__(self, rig):
        self.rig, self._quantization = rig, None

    def read(self, name, shape, *part):
        return self.rig.randn(*shape, scale=shape[-1] ** -0.5 if shape[1:] else 1)


@batches
def test_latent_attention(kind):
    def run(rig):
        batch, rows = batch_of(kind, rig, fill=True)
        attention = LayerBuilder(rig.model, Weights(rig), rig.ops).attention(1)
        x = Activation(rig.randn(batch.key.rows, rig.model.hidden, scale=0.5))
        return [rig.ops.lora.resolve(attention(x, batch))[:rows]]

    compare(run, torch.float16 if GPU else DTYPE, least=2e-2 if GPU else 1e-4, pages=2048, **LATENT)


def test_gelu():
    def run(rig):
        batch, rows = batch_of("mixed", rig)
        return [
            rig.ops.activations.gate_mul(
                project(rig, rig.sites.layers[1]["gate_up"], batch), "gelu_tanh"
            ).value[:rows]
        ]

    compare(run)


@pytest.mark.parametrize("gelu", [False, True])
def test_routed_experts_take_the_models_gate_function(gelu):
    rig = Rig(ReferenceBackend, "cpu", torch.float32, moe_intermediate_size=40, **MOE)
    experts = replace(rig.model.experts, function="gelu_tanh" if gelu else "silu")
    model = replace(rig.model, layers=[replace(each, mlp=experts) for each in rig.model.layers])
    layer = LayerBuilder(model, Weights(rig), rig.ops).mlp(1)
    batch, _ = rig.batch([(0, 1, None)])
    x = rig.randn(1, rig.model.hidden, scale=2)
    experts, weights = choose_experts(layer.router.weight(x), None, rig.model.experts)

    def by_hand(function):
        total = torch.zeros_like(x)
        for expert, weight in zip(experts[0].tolist(), weights[0], strict=True):
            gate, up = F.linear(x, layer.gate_up.weight[expert][0]).chunk(2, 1)
            total += weight * F.linear(function(gate) * up, layer.down.weight[expert][0])
        return total

    wanted = {False: by_hand(F.silu), True: by_hand(partial(F.gelu, approximate="tanh"))}
    assert (wanted[True] - wanted[False]).abs().max() > 0.01
    torch.testing.assert_close(layer(Activation(x), batch).base, wanted[gelu])
