"""Nemotron-H's configs, as NVIDIA publishes them and as transformers saves them."""

import math

import pytest
from transformers import AutoConfig

from manylora.models.registry import parse_config
from manylora.spec.errors import ModelError
from manylora.spec.model.shards import Shard
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout

_COMMON = {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "vocab_size": 131072,
    "n_groups": 8,
    "ssm_state_size": 128,
    "sliding_window": None,
    "attention_bias": False,
    "tie_word_embeddings": False,
}
NEMOTRON_3_NANO = _COMMON | {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "max_position_embeddings": 262144,
    "hidden_size": 2688,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rope_theta": 10000,  # which nothing uses
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "intermediate_size": 1856,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 2.5,
}
NANO_9B_V2 = _COMMON | {
    "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
    "hidden_size": 4480,
    "num_attention_heads": 40,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 80,
    "intermediate_size": 15680,
    "time_step_limit": [0.0, math.inf],
}
NEMOTRON_H_8B = _COMMON | {
    "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "attention_head_dim": 128,
    "intermediate_size": 21504,
}


@pytest.mark.parametrize(
    ("config", "billions"), [(NEMOTRON_3_NANO, 31.6), (NANO_9B_V2, 8.9), (NEMOTRON_H_8B, 8.1)]
)
def test_a_published_config_has_its_size_and_is_read_as_transformers_reads_it(config, billions):
    model = parse_config(config)
    assert model == parse_config(AutoConfig.for_model(**config).to_dict())
    assert not any(model.rope.frequencies)
    weights = 0
    for path, (outputs, inputs) in model_sites(model).modules.items():
        weights += outputs * inputs * (model.experts.count if ".experts." in path else 1)
    assert weights / 1e9 == pytest.approx(billions, abs=0.05)


def test_older_fields_win_as_in_transformers():
    config = NANO_9B_V2 | {"mamba_n_groups": 4, "mamba_d_conv": 3, "mamba_conv_bias": False}
    assert parse_config(config) == parse_config(AutoConfig.for_model(**config).to_dict())
    assert parse_config(config) != parse_config(NANO_9B_V2)


@pytest.mark.parametrize("ranks", [2, 8, 16])
def test_ranks_divide_a_mamba_layer_and_its_state(ranks):
    model = parse_config(NEMOTRON_3_NANO)
    sites = model_sites(model, Shard(ranks - 1, ranks))
    assert len(sites.layers[0]["o"].inputs) == 4096 // ranks
    groups = max(8 // ranks, 1)
    outputs = (2 * 4096 + 64) // ranks + 2 * groups * 128
    assert sites.layers[0]["in_qkv"].bounds[-1] == outputs + -outputs % 16
    matrices, _ = page_layout(model, sites, item_bytes=2).states[0]
    assert matrices.count == 64 // ranks


@pytest.mark.parametrize(
    "change",
    [
        {"moe_latent_size": 1024},
        {"ssm_state_size": 256},
        {"n_groups": 5},
        {"time_step_limit": [0.1, 1.0]},
        {"mlp_hidden_act": "gelu"},
        {"mamba_hidden_act": "relu"},
        {"mlp_bias": True},
        {"attention_bias": True},
        {"sliding_window": 4096},
        {"tie_word_embeddings": True},
        {"hybrid_override_pattern": "M*G"},
        {"layers_block_type": ["attention", "conv"]},
    ],
)
def test_what_is_not_computed_is_refused_by_name(change):
    with pytest.raises(ModelError, match=next(iter(change))):
        parse_config(NEMOTRON_3_NANO | change)
