"""Each Triton kernel against its reference twin in float32: on a GPU, or in the interpreter."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from manylora.layers.rotary import rotary_table
from manylora.ops.reference.backend import ReferenceBackend
from manylora.ops.types import Rotation
from manylora.spec.model.rope import Rope
from tests.support.rig import Rig

CudaBackend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
# The interpreter's products in bfloat16 are wrong.
DTYPE = torch.bfloat16 if GPU else torch.float32
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
WIDE = {
    "hidden_size": 288,
    "intermediate_size": 600,
    "head_dim": 32,
    "vocab_size": 2500,
    "pages": 1024,
}


def compare(run, dtype=DTYPE, least=0, **config):
    """`run(rig)` returns tensors; each row must be close to the twin's, or within `least`."""
    config = {"num_hidden_layers": 2} | config
    got = run(Rig(CudaBackend, DEVICE, dtype, **config))
    config.pop("first_page", None)
    for mine, theirs in zip(
        got, run(Rig(ReferenceBackend, "cpu", torch.float32, **config)), strict=True
    ):
        error = (mine.float().cpu() - theirs).flatten(1).norm(dim=1)
        assert (error <= max(TOLERANCES[dtype], least) * theirs.flatten(1).norm(dim=1)).all(), (
            error.max()
        )


def batch_of(kind, rig, fill=False):
    if kind == "base":
        return rig.batch([(3, 1, None), (20, 19, None)])
    even = rig.adapter(lambda path: 5)
    if kind == "one token":
        return rig.batch([(9, 1, even)])
    uneven = rig.adapter(
        lambda path: {"q": 90, "v": 3, "u": 17, "d": 72, "l": 9}.get(path.split(".")[-1][0])
    )
    runs = [(5, 1, even)] * 18 + [(33, 1, uneven), (0, 1, None)]
    if "extras" in kind:
        full, bare = (
            rig.adapter(lambda path: 8, extras=True),
            rig.adapter(lambda path: 0, extras=True),
        )
        mix = (replace(*even, weight=0.7), replace(*uneven, weight=-1.5))
        runs += [(2, 1, full)] * 3 + [(7, 1, bare)] + [(4, 1, mix)] * 17
        runs += [(0, 30, full), (0, 70, mix)] * ("mixed" in kind)
    if "mixed" in kind:
        runs += [(0, 70, uneven), (17, 2, even), (0, 5, even), (30, 40, None)]
    return rig.batch(runs, fill)


def project(rig, site, batch, bias=True):
    inputs, outputs = len(site.inputs), site.bounds[-1]
    base = partial(F.linear, weight=rig.randn(outputs, inputs, scale=inputs**-0.5))
    x = rig.randn(batch.key.rows, inputs)
    return rig.ops.lora.project(x, base, site, rig.randn(outputs) if bias else None, batch)


batches = pytest.mark.parametrize(
    "kind", ["base", "one token", "decode", "mixed", "extras", "extras mixed"]
)


@pytest.mark.parametrize("rows", [1, 13, 40, 64])
@pytest.mark.parametrize(("outputs", "inputs"), [(40, 4500), (300, 72), (9000, 200)])
def test_matmul(rows, outputs, inputs):
    outputs = outputs if GPU else min(outputs, 600)

    def run(rig):
        x, weight = (
            rig.randn(rows, inputs),
            rig.ops.linear.pack(rig.randn(outputs, inputs, scale=0.1)),
        )
        return [rig.ops.linear.matmul(x, weight) for _ in range(2)]

    compare(run, torch.bfloat16 if GPU else torch.float16, pages=1)


@batches
def test_shrink_and_expand(kind):
    def run(rig):
        batch, rows = batch_of(kind, rig)
        table = rig.randn(rig.model.vocab, rig.model.hidden, scale=0.02)
        embedded = rig.ops.lora.project(
            batch.tokens, table.__getitem__, rig.sites.embedding, None, batch
        )
        sites = [rig.sites.layers[1]["qkv"]] + [rig.sites.head] * ("mixed" not in kind)
        pending = [embedded] + [project(rig, site, batch) for site in sites]
        return [rig.ops.lora.resolve(each)[:rows] for each in pending]

    compare(run, **WIDE)


def test_a_slice_that_only_some_rows_adapters_change():
    """Of the blocks of 64 rows, one has such a decode row, one such a second prompt, one none."""

    def run(rig):
        first, second = rig.adapter(lambda path: 4), rig.adapter(lambda path: 5)
        without_k = rig.adapter(lambda path: 0 if "k_proj" in path else 4)
        runs = [(3, 1, first), (0, 70, without_k), (0, 9, second), (0, 60, None)]
        batch, rows = rig.batch(runs)
        pending = project(rig, rig.sites.layers[1]["qkv"], batch, bias=False)
        return [rig.ops.lora.resolve(pending)[:rows]]

    compare(run)


@batches
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.slow
def test_add_norm(kind, first):
    def run(rig):
        batch, rows = batch_of(kind, rig)
        pending = project(rig, rig.sites.layers[0]["down"], batch, bias=not first)
        entry = rig.sites.norms["model.norm"].index
        residual = None if first else rig.randn(*pending.base.shape)
        normed, total = rig.ops.norms.add_norm(pending, residual, rig.randn(288), 0.1, entry)
        return normed.value[:rows], total[:rows]

    compare(run, **WIDE)


@batches
def test_gate_mul(kind):
    def run(rig):
        batch, rows = batch_of(kind, rig)
        return [
            rig.ops.activations.gate_mul(project(rig, rig.sites.layers[1]["gate_up"], batch)).value[
                :rows
            ]
        ]

    compare(run, **WIDE)


def test_gate_mul_on_long_prompts():
    """Blocks of 64 rows with one adapter of a low, middle or high rank, with two, and with none."""

    def run(rig):
        ranks = [{"gate": 5, "up_p": 16}, {"gate": 40}, {"up_p": 64, "gate": 8}, {"gate": 72}]
        adapters = [rig.adapter(lambda path, r=r: r.get(path.split(".")[-1][:4])) for r in ranks]
        runs = [(0, n, adapter) for n, adapter in zip((125, 70, 122, 70), adapters, strict=True)]
        batch, rows = rig.batch([(4, 1, adapters[0])] * 3 + runs + [(0, 100, None)])
        assert batch.key.rows == 512
        pending = project(rig, rig.sites.layers[1]["gate_up"], batch, bias=False)
        return [rig.ops.activations.gate_mul(pending).value[:rows]]

    compare(run, torch.bfloat16 if GPU else torch.float16, intermediate_size=600, pages=1024)


@pytest.mark.parametrize(
    ("kind", "dim", "pairs", "interleaved", "normed"),
    [
        ("base", 128, 64, False, True),
        ("decode", 96, 48, False, False),
        ("mixed", 128, 48, False, True),
        ("mixed", 64, 16, True, False),
        ("extras mixed", 64, 24, False, True),
    ],
)
@pytest.mark.slow
def test_rotate_store(kind, dim, pairs, interleaved, normed):
    def run(rig):
        batch, rows = batch_of(kind, rig)
        table = rotary_table(Rope(frequencies=tuple(0.9**i for i in range(pairs))), 128)
        entry = rig.sites.norms["model.layers.1.self_attn.q_norm"].index
        norms = rig.randn(2, dim) if normed else None
        rotation = Rotation(table.to(rig.device), interleaved, norms, 0.1, entry)
        before = rig.ops.pool.pages.clone()
        q = rig.ops.attention.rotate_store(
            project(rig, rig.sites.layers[1]["qkv"], batch), rotation, 1
        )
        slots = batch.slot_mappings[0][:rows]
        stored = rig.ops.pool.kv[1][slots // 16, :, :, slots % 16]
        rig.ops.pool.kv[1].view(torch.uint8)[slots // 16, :, :, slots % 16] = 255
        assert torch.equal(rig.ops.pool.pages, before), "padding rows, or others, wrote elsewhere"
        return q[:rows], stored

    compare(run, head_dim=dim, model_type="qwen3", pages=1024)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "dtype"),
    [
        (8, 2, 128, None, DTYPE),
        (7, 1, 64, None, torch.float16),
        (2, 2, 96, 200, DTYPE),
        (3, 1, 32, 5, torch.float32),
    ],
)
@pytest.mark.parametrize(
    "runs", [[(1500, 1)], [(0, 1), (15, 1), (16, 1), (700, 1), (0, 150), (500, 45), (127, 2)]]
)
def test_attention(heads, kv_heads, dim, window, dtype, runs):
    def run(rig):
        batch, rows = rig.batch([(*each, None) for each in runs], fill=True)
        q = rig.randn(batch.key.rows, heads, dim, scale=2)
        # Twice, since the first launch must leave its counters as it found them.
        return [rig.ops.attention.attend(q, layer, window, batch)[:rows] for layer in (1, 0)]

    compare(run, dtype, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=dim)


@pytest.mark.parametrize(
    ("soft_cap", "has_sinks", "window"), [(3.0, False, None), (None, True, 300)]
)
def test_attention_with_a_soft_cap_or_sinks(soft_cap, has_sinks, window):
    """The long context is split, and its sink must count once."""

    def run(rig):
        batch, rows = rig.batch([(0, 1, None), (700, 1, None), (40, 30, None)], fill=True)
        q = rig.randn(batch.key.rows, 6, 32, scale=2)
        sinks = 4 + rig.randn(6, scale=3).float() if has_sinks else None
        return [rig.ops.attention.attend(q, 1, window, batch, 0.2, soft_cap, sinks)[:rows]]

    compare(run, num_attention_heads=6, num_key_value_heads=2, head_dim=32)


@pytest.mark.parametrize(("heads", "kv_heads", "has_sinks"), [(64, 16, False), (48, 16, True)])
def test_attention_reads_a_shared_prefix_for_all_its_rows(heads, kv_heads, has_sinks):
    """There are two families, a row that shares nothing, one whose context is split, a prompt."""
    if not GPU:  # The interpreter is slow, and stands for a GPU that few tiles fill.
        heads, kv_heads = heads // 8, kv_heads // 8
    members = 11 if GPU else 3
    lengths = [*range(128, 128 + members), 900, 140, 70, 64, 65]
    shared = [0, *[8] * members, 0, 0, 4, 4]

    def run(rig):
        runs = [(length, 1, None) for length in lengths] + [(0, 20, None)]
        batch, rows = rig.batch(runs, fill=True, shared=shared)
        assert sorted(batch.spans.shared.tolist()) == [0] * 4 + [64] * 2 + [128] * members
        prefix_tiles = [tiles[0] for name, tiles in batch.work_lists.items() if "prefix" in name]
        assert prefix_tiles == [2] or isinstance(rig.ops, ReferenceBackend)
        q = rig.randn(batch.key.rows, heads, 32, scale=2)
        sinks = 4 + rig.randn(heads, scale=3).float() if has_sinks else None
        return [rig.ops.attention.attend(q, 1, None, batch, sinks=sinks)[:rows]]

    compare(
        run, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=32, hidden_size=192
    )


@pytest.mark.parametrize("window", [None, 20])
def test_attention_within_images_in_both_directions(window):
    """The images cross tiles and blocks of keys, outgrow the window, and end a chunk."""

    def run(rig):
        batch, rows = rig.batch([(70, 1, None), (0, 150, None), (250, 45, None)], fill=True)
        lookahead = rig.lookahead(batch, range(3, 141), range(143, 146), range(153, 196))
        q = rig.randn(batch.key.rows, 3, 32, scale=2)
        return [rig.ops.attention.attend(q, 1, window, batch, lookahead=lookahead)[:rows]]

    compare(run, num_attention_heads=3, num_key_value_heads=1, head_dim=32)


@pytest.mark.parametrize("kind", ["base", pytest.param("extras", marks=pytest.mark.slow)])
def test_layers_with_other_heads_and_another_layers_cache(kind):
    """Layer 2 reads layer 0's keys, and 3 reads 1's. Values are normed, and queries scaled."""

    def run(rig):
        adapter = rig.adapter(lambda path: 8, extras=True) if kind == "extras" else None
        batch, rows = rig.batch([(300, 1, adapter), (7, 1, None), (30, 21, adapter)], fill=True)
        results = []
        for layer, spec in rig.model.attentions.items():
            rotation = Rotation(
                rotary_table(spec.rope, 512).to(rig.device),
                interleaved=False,
                norms=rig.randn(3 if layer < 2 else 1, spec.head_dim),
                eps=0.1,
                entry=rig.sites.norms[f"model.layers.{layer}.self_attn.q_norm"].index,
                query_scales=1 + rig.randn(512, scale=0.2).float(),
            )
            pending = project(rig, rig.sites.layers[layer]["qkv"], batch)
            q = rig.ops.attention.rotate_store(pending, rotation, layer)
            results.append(rig.ops.attention.attend(q, layer, spec.window, batch, 0.03)[:rows])
        return results

    kinds = ["sliding_attention", "full_attention"] * 2
    layers = {"num_hidden_layers": 4, "layer_types": kinds, "num_kv_shared_layers": 2}
    heads = {"head_dim": 32, "global_head_dim": 512 if GPU else 64, "num_global_key_value_heads": 1}
    others = {"attention_k_eq_v": True, "sliding_window": 40, "hidden_size_per_layer_input": 0}
    compare(run, model_type="gemma4_text", **layers | heads | others)


def test_attention_reads_each_groups_table_and_nothing_before_a_window():
    def run(rig):
        assert [group.pages_per_block for group in rig.layout.groups] == [2, 1]
        runs = [(700, 1), (3, 1), (100, 1), (250, 70)]
        batch, rows = rig.batch([(*each, None) for each in runs], fill=True)
        q = rig.randn(batch.key.rows, 4, 64, scale=2)
        return [
            rig.ops.attention.attend(q, i, window, batch)[:rows]
            for i, window in enumerate((40, 40, None))
        ]

    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    shape = {"num_hidden_layers": 3, "layer_types": kinds, "sliding_window": 40, "head_dim": 64}
    compare(run, model_type="gemma3_text", **shape)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["decode", "mixed"])
def test_pages_past_two_to_the_32_elements(kind):
    def run(rig):
        batch, rows = batch_of(kind, rig, fill=True)
        table = rotary_table(rig.model.rope, 128).to(rig.device)
        pending = project(rig, rig.sites.layers[1]["qkv"], batch)
        q = rig.ops.attention.rotate_store(pending, Rotation(table, False), 1)
        return q[:rows], rig.ops.attention.attend(q / 8, 1, None, batch)[:rows]

    compare(run, first_page=2**32 // (2 * 2 * 2 * 16 * 128), head_dim=128)


def test_a_split_product_repeats_its_bits():
    rig = Rig(CudaBackend, DEVICE, DTYPE, **WIDE | {"intermediate_size": 4096, "pages": 2048})
    batch, rows = batch_of("one token", rig)
    site, x = rig.sites.layers[0]["down"], rig.randn(batch.key.rows, 4096)
    terms = [
        rig.ops.lora.project(x, lambda x: x[:, :288] * 0, site, None, batch).delta[:rows]
        for _ in range(200 if GPU else 2)
    ]
    assert terms[0].abs().max() > 0.1
    assert all(torch.equal(term, terms[0]) for term in terms)
