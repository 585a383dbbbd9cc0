"""How layers fall into cache groups, and what a sequence then holds."""

import math

import pytest

from manylora.models.registry import parse_config
from manylora.spec.cache import CacheGroup, longest_sequence, pages_held
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout

GEMMA_3 = {  # layers, hidden, MLP, heads, KV heads, head size and window of the published sizes
    "1B": (26, 1152, 6912, 4, 1, 256, 512),
    "4B": (34, 2560, 10240, 8, 4, 256, 1024),
    "12B": (48, 3840, 15360, 16, 8, 256, 1024),
    "27B": (62, 5376, 21504, 32, 16, 128, 1024),
}
KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "sliding_window"),
)


@pytest.mark.parametrize("size", GEMMA_3)
def test_gemma_3_at_32k_tokens_holds_under_a_third_of_all_layers_kv(size):
    model = parse_config(
        {"model_type": "gemma3_text", **dict(zip(KEYS, GEMMA_3[size], strict=True))}
    )
    layout = page_layout(model, model_sites(model), 2)
    layers, _, _, _, kv_heads, head_dim, _ = GEMMA_3[size]
    everything = 32768 * layers * kv_heads * 2 * head_dim * 2
    two_steps_in_flight = 2 * 2048
    held = pages_held(layout.groups, 32768, two_steps_in_flight) * layout.page_bytes
    assert held < everything / 3

    places = {(layer.table, layer.offset) for layer in layout.layers.values()}
    assert len(places) == layers
    assert all(x.offset + math.prod(x.shape) <= layout.page_items for x in layout.layers.values())


@pytest.mark.parametrize("window", [1, 2, 16, 17, 18, 33])
@pytest.mark.parametrize("step", [1, 2, 16, 40])
def test_blocks_held_is_the_most_that_a_step_reads(window, step):
    group = CacheGroup(window=window)
    read = [(start + step - 1) // 16 - group.first_block(start) + 1 for start in range(200)]
    assert group.blocks_held(1000, step) == max(read)


def test_the_longest_sequence_follows_from_the_groups():
    full, window = CacheGroup(), CacheGroup(window=32, pages_per_block=2)
    assert longest_sequence([full], 10) == 160
    assert longest_sequence([full, window], 10) == 64
    assert longest_sequence([window], 5) == 32
    assert longest_sequence([window], 6) > 2**30
