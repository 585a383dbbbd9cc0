"""The families and adapter forms that the engine claims to serve."""

from tests.support.tiny import save_adapter, save_model


def rope(kind, **given):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **given}}


SHORT_CONTEXT = {"original_max_position_embeddings": 32}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "shard_size": "100KB"},
    "llama-tied-linear": {"tie_word_embeddings": True, **rope("linear", factor=4.0)},
    "llama-3": {
        "hidden_size": 96,
        "num_attention_heads": 6,
        **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT_CONTEXT),
    },
    "mistral": {"sliding_window": 21, "num_key_value_heads": 1},
    "qwen2": {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1},
    "qwen3-yarn": {"head_dim": 32, **rope("yarn", factor=16.0, **SHORT_CONTEXT)},
    "phi3-partial": {"hidden_size": 96, **rope("default", partial_rotary_factor=0.75)},
}

FORMS = {
    "all-linear": {},
    "rank 1 on q and v": {"r": 1, "target_modules": ["q_proj", "v_proj", "qkv_proj"]},
    "rank 5 on k and up": {"r": 5, "target_modules": ["k_proj", "up_proj", "gate_up_proj"]},
    "rank 17 in layer 1": {
        "r": 17,
        "target_modules": ["o_proj", "gate_proj", "down_proj"],
        "layers_to_transform": [1],
    },
    "rslora": {"r": 48, "lora_alpha": 8, "use_rslora": True},
    "patterns": {
        "rank_pattern": {"layers.0.self_attn.(q|qkv)_proj": 32, "down_proj": 3},
        "alpha_pattern": {"v_proj": 20, "o_proj": 2},
    },
    "embedding": {"target_modules": ["embed_tokens"], "lora_alpha": 32},
    "head": {"target_modules": ["lm_head"], "lora_alpha": 6, "use_rslora": True},
    "both ends": {"r": 20, "target_modules": ["embed_tokens", "lm_head", "o_proj"]},
}


def save_family(folder, name, **sizes):
    return save_model(folder / "base", name.partition("-")[0], **FAMILIES[name] | sizes)


def save_forms(folder, base, names=FORMS):
    return {
        name: save_adapter(folder / f"adapter-{seed}", base, seed, **FORMS[name])
        for seed, name in enumerate(names)
    }
