"""The ranks' shares of each matrix add up to it."""

import numpy as np
import pytest

from manylora.models.registry import parse_config
from manylora.spec.errors import ModelError
from manylora.spec.model.shards import Shard
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout

DIM = 4
LAYOUTS = [(8, 1), (8, 2), (8, 8), (9, 3), (10, 5), (14, 2)]  # heads, and KV heads


def model(family="llama", heads=8, kv_heads=2, **changes):
    sizes = {"vocab_size": 20, "hidden_size": 32, "intermediate_size": 12, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": DIM}
    return parse_config({"model_type": family, **sizes, **changes})


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
@pytest.mark.parametrize(("heads", "kv_heads"), LAYOUTS)
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_each_weight_is_held_once_but_for_repeated_kv_heads(family, heads, kv_heads, ranks):
    spec, sizes = model(family, heads, kv_heads), set()
    held = {module: np.zeros(shape, int) for module, shape in model_sites(spec).modules.items()}
    for rank in range(ranks):
        sites = model_sites(spec, Shard(rank, ranks))
        assert [site.index for site in sites] == list(range(2 + 4 * len(spec.layers)))
        sizes.add(tuple((site.bounds, len(site.inputs)) for site in sites))
        for site in sites:
            for part in site.slices:
                rows, columns = part.outputs, site.inputs  # the vocabulary's go past its end
                held[part.module][rows.start : rows.stop, columns.start : columns.stop] += 1
    assert len(sizes) == 1
    repeats = max(ranks // kv_heads, 1)
    for module, counts in held.items():
        expected = np.ones_like(counts)
        if module.endswith(".qkv_proj"):
            expected[heads * DIM :] = repeats
        elif module.endswith((".k_proj", ".v_proj")):
            expected[:] = repeats
        np.testing.assert_array_equal(counts, expected, module)
    assert len(held) == 2 + len(spec.layers) * (4 if family == "phi3" else 7)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
@pytest.mark.parametrize(("heads", "kv_heads"), LAYOUTS)
def test_a_rank_holds_the_parts_that_belong_together(heads, kv_heads, ranks):
    for rank in range(ranks):
        spec = model("llama", heads, kv_heads)
        sites = model_sites(spec, Shard(rank, ranks))
        cache = page_layout(spec, sites, 2).layers[1]
        layer = sites.layers[1]
        q, k, v = (part.outputs for part in layer["qkv"].slices)
        assert (len(q), len(k)) == (cache.heads * DIM, cache.written_kv_heads * DIM)
        for place, head in enumerate(range(q.start // DIM, q.stop // DIM)):
            used = k.start // DIM + place // (cache.heads // cache.written_kv_heads)
            assert used == head // (heads // kv_heads) and used < k.stop // DIM
        gate, up = (part.outputs for part in layer["gate_up"].slices)
        assert (layer["o"].inputs, layer["down"].inputs, up, v) == (q, gate, gate, k)
        assert sites.embedding.inputs == sites.head.slices[0].outputs


def test_a_bias_before_a_sum_over_ranks_is_added_once():
    spec = model(attention_bias=True, mlp_bias=True)
    layers = [model_sites(spec, Shard(rank, 4)).layers[0] for rank in range(4)]
    assert all(layer["qkv"].shifts and layer["gate_up"].shifts for layer in layers)
    assert (
        sum(layer["o"].shifts for layer in layers)
        == sum(layer["down"].shifts for layer in layers)
        == 1
    )


def test_more_ranks_than_heads_are_refused():
    with pytest.raises(ModelError, match=r"2 heads .*over 4 ranks"):
        model_sites(model(heads=2), Shard(0, 4))


@pytest.mark.parametrize(
    ("quantization", "width"),
    [
        (None, 192),
        ({"quant_method": "fp8"}, 192),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 256),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 256),
    ],
)
def test_experts_are_padded_only_to_keep_groups_of_scales_whole(quantization, width):
    """Qwen3-235B's experts are 1,536 wide, and it is served on 8 ranks."""
    spec = model("qwen3_moe", moe_intermediate_size=1536, quantization_config=quantization)
    parts = [
        model_sites(spec, Shard(rank, 8)).layers[0]["experts_down"].inputs for rank in range(8)
    ]
    assert {len(part) for part in parts} == {width}
    assert [i for part in parts for i in range(part.start, part.stop)] == list(range(1536))
