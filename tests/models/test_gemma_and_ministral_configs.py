"""Configs of the published form are read as transformers reads them, and others are refused."""

import math
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from manylora.bench.shapes import SHAPES
from manylora.models.registry import parse_config
from manylora.spec.errors import ModelError
from manylora.spec.model.shards import Shard
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout

E4B = {key: value for key, value in SHAPES["gemma-4-e4b"].items() if key != "architectures"}
LARGE = E4B | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "sliding_window": 1024}
LARGE |= {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}


def sizes(layers, hidden, intermediate, heads, kv_heads):
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    return dict(zip(keys, (layers, hidden, intermediate, heads), strict=True)) | {
        "num_key_value_heads": kv_heads
    }


EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
EXPERTS |= {"moe_intermediate_size": 704, "num_global_key_value_heads": 2}
EVERY_FIFTH = (["sliding_attention"] * 4 + ["full_attention"]) * 7
E2B = {"layer_types": EVERY_FIFTH, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
GEMMA_4 = {
    "E2B": E4B | sizes(35, 1536, 6144, 8, 1) | E2B,
    "E4B": E4B,
    "26B-A4B": LARGE | sizes(30, 2816, 2112, 16, 8) | EXPERTS,
    "31B": LARGE | sizes(60, 5376, 21504, 32, 16) | {"num_global_key_value_heads": 4},
}


@pytest.mark.parametrize("size", GEMMA_4)
def test_gemma_4_has_the_modules_and_frequencies_of_transformers(size):
    config = AutoConfig.for_model(**deepcopy(GEMMA_4[size]))
    spec = parse_config({"model_type": "gemma4", "text_config": GEMMA_4[size]})
    assert spec.layers == parse_config(config.to_dict()).layers  # which has `per_layer_config`
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    theirs = {
        spec.names.canonical(name): tuple(module.weight.shape)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    modules = model_sites(spec).modules
    others = ("embed_tokens", ".experts.")
    assert {k: v for k, v in modules.items() if not any(x in k for x in others)} == theirs
    rotary = type(model.model.rotary_emb)(config)
    for kind, attention in zip(config.layer_types, spec.attentions.values(), strict=True):
        frequencies = torch.tensor(attention.rope.frequencies)
        torch.testing.assert_close(frequencies, getattr(rotary, f"{kind}_inv_freq"))


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("size", GEMMA_4)
def test_heads_of_two_shapes_share_a_page_size_with_little_padding(size, ranks):
    spec = parse_config(GEMMA_4[size])
    layout = page_layout(spec, model_sites(spec, Shard(0, ranks)), 2)
    stored = [cache for cache in layout.layers.values() if not cache.is_borrowed]
    assert len(stored) == len(spec.layers) - GEMMA_4[size]["num_kv_shared_layers"]
    assert len({(cache.table, cache.offset) for cache in stored}) == len(stored)
    assert all(cache.offset + math.prod(cache.shape) <= layout.page_items for cache in stored)
    used = sum(math.prod(cache.shape) for cache in stored)
    assert layout.tables * layout.page_items <= used * 9 / 8


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (E4B | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (E4B | {"num_kv_shared_layers": 40}, "layer 5 stores no keys"),
        (E4B | {"per_layer_config": {"05": {"sliding_window": 9}}}, "sliding_window in per_layer"),
        (E4B | {"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input"),
        (E4B | {"final_logit_softcapping": 0}, "final_logit_softcapping"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(ModelError, match=message):
        parse_config(config)
