"""The kernels of hybrid models against their reference twins: on a GPU, or in the interpreter."""

import dataclasses

import pytest
import torch
from msgspec.structs import replace

from manylora.layers.rotary import rotary_table
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import GroupNormWeights, LinearAttentionWeights, Pending, Rotation
from manylora.spec.model import Mamba2Spec
from manylora.spec.model.recurrent import LinearAttentionSpec
from manylora.spec.model.shards import Run, Shard
from tests.ops.cuda.test_kernels import DEVICE, DTYPE, GPU, CudaBackend, compare, project
from tests.support.interpreter import cast_fp8_as_a_gpu_does
from tests.support.rig import Rig

slow = pytest.mark.slow
SMALL = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "pages": 2048,
}
GROUPED = SMALL | {"model_type": "qwen3_next", "num_experts": 4, "num_experts_per_tok": 2}
GROUPED |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 32}
ONE_KEY_HEAD = SMALL | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
NARROW_HEADS = SMALL | {"linear_value_head_dim": 20}
REAL_HEADS = SMALL | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MAMBA = SMALL | {"model_type": "granitemoehybrid", "num_local_experts": 0, "mamba_expand": 1}
MAMBA |= {"mamba_n_heads": 2, "mamba_d_state": 24, "shared_intermediate_size": 32}
REAL_MAMBA = MAMBA | {"mamba_expand": 2, "mamba_d_state": 128}
GROUPS = {"model_type": "nemotron_h", "hybrid_override_pattern": "-*M", "head_dim": 16}
GROUPS |= {"n_groups": 2, "mamba_num_heads": 6, "mamba_head_dim": 20, "ssm_state_size": 24}
GROUPS |= {"pages": 2048}
REAL_GROUPS = GROUPS | {"mamba_head_dim": 80, "ssm_state_size": 128}
SHORT_CONV = SMALL | {"model_type": "lfm2", "layer_types": ["conv", "full_attention", "conv"]}
LAYER = 2
# Prompts' rows pass several products of 16-bit operands, each of which adds its rounding.
LEAST = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 2.5e-2}


def spec_of(rig):
    return rig.model.layers[LAYER].recurrent.on_rank(rig.sites.shard)


def share_keys(by_head, spec):
    """Copy the channels of q and k from a key head's first value head to its others."""
    for head, channels in enumerate(by_head):
        first = by_head[head - head % spec.values_per_key]
        channels[:, : 2 * spec.key_dim] = first[:, : 2 * spec.key_dim]


def random_state(rig):
    state = rig.state(fill=True)
    if isinstance(rig.model.layers[LAYER].recurrent, LinearAttentionSpec):
        spec = spec_of(rig)
        _, tails = rig.layout.states[LAYER]
        share_keys([tail.view(-1, spec.conv_channels) for tail in rig.pieces(state, tails)], spec)
    return state


def random_weights(rig):
    spec = spec_of(rig)
    heads = spec.value_heads
    conv = rig.randn(heads, spec.conv_taps + 1, spec.conv_channels, scale=0.5).float()
    share_keys(conv, spec)
    weights = LinearAttentionWeights(
        spec=spec,
        conv=conv,
        decay_rates=torch.logspace(-2, 1, heads, device=rig.device),
        dt_bias=torch.linspace(-5, 1, heads, device=rig.device),
    )
    if isinstance(spec, Mamba2Spec):
        return dataclasses.replace(weights, skip=rig.randn(heads).float())
    return dataclasses.replace(
        weights,
        norm=1 + rig.randn(spec.value_dim, scale=0.2),
        eps=1e-3,  # so large that it shows
        norm_entry=rig.sites.norms[f"model.layers.{LAYER}.linear_attn.norm"].index,
    )


def pieces_of(rig, states):
    """The matrices and the tails that these states have in LAYER, each as [states, values]."""
    return [
        torch.stack([torch.cat(rig.pieces(pages, pieces)) for pages in states])
        for pieces in rig.layout.states[LAYER]
    ]


def runs_of(kind, rig):
    """Sequences that start, that go on in place, and that share a snapshot as their source."""
    adapter = rig.adapter(lambda path: 5) if "base" not in kind else None
    other = adapter
    if "no in_proj" in kind:
        adapter = other = rig.adapter(lambda path: 0 if "in_proj" in path else 5)
    if "extras" in kind:
        other = rig.adapter(lambda path: 8, extras=True)
        adapter = (replace(*adapter, weight=0.7), replace(*rig.adapter(lambda path: 3), weight=-1))
    snapshot = random_state(rig)
    runs = []
    for counts in [(1, 1, 1)] + [(2, 70, 2), (17, 2, 3)] * ("mixed" in kind):
        in_place = random_state(rig)
        runs += [
            (0, counts[0], adapter, None, rig.state()),
            (16, counts[1], other, snapshot, rig.state()),
            (9, counts[2], None, in_place, in_place),
        ]
    return runs, snapshot


def run_delta_net(rig, runs, inputs=project):
    batch, rows = rig.batch(runs)
    sites = rig.sites.layers[LAYER]
    qkv = inputs(rig, sites["in_qkv"], batch, bias=False)
    gates = project(rig, sites["in_gates"], batch, bias=False) if "in_gates" in sites else qkv
    out = rig.ops.recurrent.linear_attention(qkv, gates, random_weights(rig), LAYER)
    return [out[:rows], *pieces_of(rig, [destination for *_, destination in runs])]


@pytest.mark.parametrize(
    ("kind", "config", "dtype"),
    [
        ("decode", ONE_KEY_HEAD, DTYPE),
        ("base mixed", ONE_KEY_HEAD, DTYPE if GPU else torch.float16),
        pytest.param("extras", SMALL, DTYPE, marks=slow),
        pytest.param("extras mixed", GROUPED, DTYPE, marks=slow),
        pytest.param("mixed", ONE_KEY_HEAD | {"linear_conv_kernel_dim": 3}, DTYPE, marks=slow),
        pytest.param("mixed", MAMBA, DTYPE, marks=slow),
        pytest.param("mixed, no in_proj", ONE_KEY_HEAD, DTYPE, marks=slow),
        pytest.param("extras", GROUPS | {"shard": Shard(1, 2)}, DTYPE, marks=slow),
        pytest.param("extras mixed", REAL_GROUPS, DTYPE, marks=pytest.mark.gpu),
        pytest.param("extras mixed", REAL_MAMBA, DTYPE, marks=pytest.mark.gpu),
        pytest.param("mixed", NARROW_HEADS, DTYPE, marks=pytest.mark.gpu),
        pytest.param("decode", REAL_HEADS, DTYPE, marks=pytest.mark.gpu),
        pytest.param("extras mixed", REAL_HEADS, DTYPE, marks=pytest.mark.gpu),
        pytest.param("base mixed", REAL_HEADS, torch.float32, marks=pytest.mark.gpu),
    ],
)
def test_linear_attention(kind, config, dtype):
    def run(rig):
        runs, snapshot = runs_of(kind, rig)
        before = rig.ops.pool.pages[snapshot]
        out, matrices, tails = run_delta_net(rig, runs)
        assert torch.equal(rig.ops.pool.pages[snapshot], before)
        # A first token's output is (q . k) * v, which 16 bits cannot hold row by row near 0.
        return [out if dtype == torch.float32 else out[None], matrices, tails]

    compare(run, dtype, LEAST[dtype], **config)


@pytest.mark.parametrize(
    "columns",
    [Run.whole(120), Run(60, 120, 120), Run(100, 120, 40)],
    ids=["two groups", "a group and padding", "a part of a group and padding"],
)
def test_group_norm(columns):
    def run(rig):
        adapter = rig.adapter(lambda path: 0, extras=True)
        batch, rows = rig.batch([(0, 1, each, None, rig.state()) for each in (adapter, None)])
        entry = rig.sites.norms[f"model.layers.{LAYER}.mixer.norm"].index
        norm = GroupNormWeights(1 + rig.randn(120, scale=0.2), 0.1, entry, 60, columns)
        squares = rig.randn(batch.key.rows).float() + 60 if len(columns) < 60 else None
        x = rig.randn(batch.key.rows, len(columns))
        return [rig.ops.norms.group_norm(x, norm, batch, squares).value[:rows]]

    compare(run, **GROUPS)


@pytest.mark.parametrize("prompt_tokens", [1, 40])
def test_relu_squared(prompt_tokens):
    def run(rig):
        adapter = rig.adapter(lambda path: 5, extras=prompt_tokens > 1)
        batch, rows = rig.batch([(0, n, adapter, None, rig.state()) for n in (1, prompt_tokens)])
        up = project(rig, rig.sites.layers[0]["gate_up"], batch)
        return [rig.ops.activations.relu_squared(up).value[:rows]]

    compare(run, **GROUPS)


def test_group_norm_and_relu_squared_quantize_what_they_make(monkeypatch):
    if not GPU:
        cast_fp8_as_a_gpu_does(monkeypatch)
    rig = Rig(CudaBackend, DEVICE, torch.float16, **GROUPS)
    batch, rows = rig.batch([(0, 3, None, None, rig.state())])
    norm = GroupNormWeights(rig.randn(120), 0.1, 0, 120, Run.whole(120))
    x = rig.randn(batch.key.rows, 120)
    normed = rig.ops.norms.group_norm(x, norm, batch, quant=ActivationQuant())
    up = project(rig, rig.sites.layers[0]["gate_up"], batch)
    for value, (codes, scales, _) in (
        normed,
        rig.ops.activations.relu_squared(up, ActivationQuant()),
    ):
        wanted = value[:rows].float() / scales[:rows]
        torch.testing.assert_close(codes[:rows].float(), wanted, rtol=0.07, atol=2**-9)


def test_short_conv():
    def run(rig):
        runs, snapshot = runs_of("base mixed", rig)
        before = rig.ops.pool.pages[snapshot]
        batch, rows = rig.batch(runs)
        pending = project(rig, rig.sites.layers[LAYER]["in"], batch, bias=False)
        out = rig.ops.recurrent.short_conv(pending, rig.randn(5, 256).float(), LAYER)
        assert torch.equal(rig.ops.pool.pages[snapshot], before)
        return [out[:rows], *pieces_of(rig, [destination for *_, destination in runs])]

    compare(run, **SHORT_CONV | {"hidden_size": 192, "conv_L_cache": 4})


@slow
def test_more_sequences_than_a_grid_has_programs():
    def run(rig):
        counts = [1] * 35 + [2] * 11
        out, *states = run_delta_net(rig, [(0, n, None, None, rig.state()) for n in counts])
        return [out[None], *states]

    one_head = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    compare(run, DTYPE, LEAST[DTYPE], **SMALL | one_head)


@slow
def test_a_repeated_token_is_stable_in_16_bits():
    """With equal keys, the powers of a tile's triangular matrix grow beyond any float's digits."""

    def equal_rows(rig, site, batch, bias):
        return Pending(rig.randn(1, site.bounds[-1]).repeat(batch.key.rows, 1), site, batch)

    def run(rig):
        out, *states = run_delta_net(rig, [(0, 130, None, None, rig.state())], equal_rows)
        return [out[None], *states]

    dtype = torch.bfloat16 if GPU else torch.float16
    compare(run, dtype, 2 * LEAST[dtype], **ONE_KEY_HEAD)


@pytest.mark.parametrize("prompt_tokens", [1, pytest.param(20, marks=slow)])
def test_gates_of_attention_and_of_the_shared_expert(prompt_tokens):
    def run(rig):
        adapter = rig.adapter(lambda path: 5, extras=prompt_tokens > 1)
        states = (None, rig.state())
        batch, rows = rig.batch([(3, 1, adapter, *states), (0, prompt_tokens, adapter, *states)])
        sites = rig.sites.layers[1]
        table = rotary_table(rig.model.rope, 128).to(rig.device)
        qkv = project(rig, sites["qkv"], batch)
        q = rig.ops.attention.rotate_store(qkv, Rotation(table, False, gated=True), 1)
        slots = batch.slot_mappings[0][:rows]
        stored = rig.ops.pool.kv[1][slots // 16, :, :, slots % 16]
        gated = rig.ops.activations.gate_heads(rig.randn(*q.shape).flatten(1), qkv, 24)

        shared = project(rig, sites["down"], batch)
        gate = project(rig, sites["shared_gate"], batch)
        total = rig.ops.activations.add_gated(rig.randn(*shared.base.shape), shared, gate)
        return [q[:rows], stored, gated[:rows], total[:rows]]

    compare(run, **GROUPED)
