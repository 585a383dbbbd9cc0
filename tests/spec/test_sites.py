"""The ranks' shares of each matrix add up to it."""

import numpy as np
import pytest

from manylora.spec.errors import ModelError
from manylora.spec.model import parse_config
from manylora.spec.sites import Shard, model_sites

HEADS, DIM = 8, 4


def model(family="llama", kv_heads=2, **changes):
    sizes = {"vocab_size": 20, "hidden_size": 32, "intermediate_size": 12, "num_hidden_layers": 2}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": kv_heads}
    return parse_config({"model_type": family, **sizes, **heads, **changes})


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("kv_heads", [1, 2, 8])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_each_weight_is_held_once_but_for_repeated_kv_heads(family, kv_heads, ranks):
    spec = model(family, kv_heads)
    held = {module: np.zeros(shape, int) for module, shape in model_sites(spec).modules.items()}
    for rank in range(ranks):
        sites = model_sites(spec, Shard(rank, ranks))
        assert [site.index for site in sites] == list(range(2 + 4 * spec.layers))
        for site in sites:
            for part in site.slices:
                rows, columns = part.outputs, site.inputs  # the vocabulary's go past its end
                held[part.module][rows.start : rows.stop, columns.start : columns.stop] += 1
    repeats = max(ranks // kv_heads, 1)
    for module, counts in held.items():
        expected = np.ones_like(counts)
        if module.endswith(".qkv_proj"):
            expected[HEADS * DIM :] = repeats
        elif module.endswith((".k_proj", ".v_proj")):
            expected[:] = repeats
        np.testing.assert_array_equal(counts, expected, module)
    assert len(held) == 2 + spec.layers * (4 if family == "phi3" else 7)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("kv_heads", [1, 2, 8])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_rank_holds_the_parts_that_belong_together(family, kv_heads, ranks):
    fused = family == "phi3"
    for rank in range(ranks):
        sites = model_sites(model(family, kv_heads), Shard(rank, ranks))
        layer = sites.layers[1]
        q, k, v = (np.array(part.outputs) for part in layer.qkv.slices)
        needed = np.unique(q // DIM // (HEADS // kv_heads)).tolist()
        assert (k[::DIM] // DIM - fused * HEADS).tolist() == needed
        assert (v[::DIM] // DIM - fused * (HEADS + kv_heads)).tolist() == needed
        assert (sites.heads, sites.kv_heads) == (len(q) // DIM, len(needed))
        assert layer.qkv.bounds == (0, len(q), len(q) + len(k), len(q) + 2 * len(k))
        assert list(layer.o.inputs) == q.tolist()
        gate, up = (np.array(part.outputs) for part in layer.gate_up.slices)
        assert list(layer.down.inputs) == gate.tolist() == (up - fused * 12).tolist()
        assert sites.embedding.inputs == sites.head.slices[0].outputs


def test_a_bias_before_a_sum_over_ranks_is_added_once():
    spec = model(attention_bias=True, mlp_bias=True)
    layers = [model_sites(spec, Shard(rank, 4)).layers[0] for rank in range(4)]
    assert all(layer.qkv.bias and layer.gate_up.bias for layer in layers)
    assert sum(layer.o.bias for layer in layers) == sum(layer.down.bias for layer in layers) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_attention_heads": 2}, "2 heads"),
        ({"num_attention_heads": 12, "kv_heads": 3}, "3 rows or heads"),
        ({"intermediate_size": 21}, "21 rows"),
    ],
)
def test_what_cannot_be_divided_is_refused(changes, cause):
    with pytest.raises(ModelError, match=f"{cause} .*over 4 ranks"):
        model_sites(model(**changes), Shard(0, 4))
