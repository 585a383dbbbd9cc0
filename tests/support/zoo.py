"""The families and adapter forms that the engine claims to serve."""

from copy import deepcopy

from manylora.models.registry import read_model
from manylora.spec.model import LatentAttentionSpec
from tests.support.experts import add_experts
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

_LATENT = {
    "num_key_value_heads": 4,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "moe_intermediate_size": 48,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_YARN = rope("yarn", factor=16.0, mscale=0.9, mscale_all_dim=0.7, **SHORT_CONTEXT)
_GEMMA_4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 19,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": 300,
}
# These are wired as a family in MORE_FAMILIES is, and so are tried with only a few adapter forms.
VARIANTS = {
    "gemma2": {
        "head_dim": 32,
        "query_pre_attn_scalar": 12,
        "sliding_window": 19,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
    },
    "ministral3": {
        "head_dim": 32,
        **rope("yarn", factor=16.0, llama_4_scaling_beta=0.4, **SHORT_CONTEXT),
    },
}
HYBRID = {  # three key heads do not divide over two ranks, and no size is a power of two
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
GATED_SHARED = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
}
MORE_FAMILIES = {
    "qwen3_moe": {  # the hidden size is twice an expert's width, so gate_up_proj is square
        "moe_intermediate_size": 32,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "head_dim": 32,
    },
    "qwen3_moe-128": {
        "moe_intermediate_size": 16,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "mlp_only_layers": [0],
    },
    "mixtral": {"num_local_experts": 4, "intermediate_size": 80, "sliding_window": 23},
    "granitemoe": {
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "intermediate_size": 48,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "attention_multiplier": 0.15,
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "deepseek_v2": _LATENT | _YARN | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT | _YARN | {"q_lora_rank": 48, "attention_bias": True},
    "deepseek_v3-halves": _LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    "gpt_oss": {  # down_proj is square, as in the real models
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "head_dim": 32,
        "sliding_window": 19,
        **rope("yarn", factor=16.0, truncate=False, **SHORT_CONTEXT),
    },
    "granite": {
        "mlp_bias": True,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 5.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
    },
    "qwen3_5_text": HYBRID | {"attention_bias": True, "tie_word_embeddings": True},
    "smollm3": {
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 19,
        **rope("yarn", factor=16.0, **SHORT_CONTEXT),
    },
    "olmo3": {
        "num_key_value_heads": 1,  # so that two ranks hold the same one
        "attention_bias": True,
        "sliding_window": 19,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": rope("yarn", factor=16.0, **SHORT_CONTEXT)["rope_parameters"],
        },
    },
    "gemma4_text": _GEMMA_4  # as the E-series
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
    },
    "gemma4_text-experts": _GEMMA_4
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 19,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
        },
    },
}
_GRANITE_4 = {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 96,
    "mamba_n_heads": 4,
    "mamba_d_state": 24,
    "mamba_chunk_size": 32,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 5.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
_NEMOTRON = {  # three groups do not divide over two ranks
    "head_dim": 32,
    "n_groups": 3,
    "mamba_num_heads": 6,
    "mamba_head_dim": 20,
    "ssm_state_size": 24,
    "chunk_size": 32,
    "time_step_min": 1e-12,  # transformers 5.17 mistakes it for a limit on each time step
}
# Families with recurrent layers. Their modules have names of their own: see test_hybrids.py.
HYBRIDS = {
    "granitemoehybrid": _GRANITE_4
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
    "granitemoehybrid-experts": _GRANITE_4 | {"num_local_experts": 5, "intermediate_size": 48},
    "lfm2": {  # two ranks get 128 channels and 64
        "hidden_size": 192,
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "block_multiple_of": 32,
        "conv_bias": True,
    },
    "qwen3_next": HYBRID | GATED_SHARED | {"mlp_only_layers": [2], "norm_topk_prob": False},
    "nemotron_h": _NEMOTRON
    | {"hybrid_override_pattern": "M*-M", "use_bias": True, "mlp_bias": True},
    "nemotron_h-experts": _NEMOTRON
    | {
        "hybrid_override_pattern": "M*E-M",
        "n_routed_experts": 6,
        "moe_intermediate_size": 48,
        "moe_shared_expert_intermediate_size": 80,
        "routed_scaling_factor": 2.5,
    },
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

INVOCATION = [7, 8, 9]
_ENDS = ["embed_tokens", "lm_head"]
_FEW = {"target_modules": ["v_proj", "qkv_proj", "down_proj"]}
_NORMS = ["input_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "norm"]
_NORMS += ["per_layer_projection_norm", "post_per_layer_input_norm", "pre_feedforward_layernorm_2"]
_EVERY_THIRD = range(298, 3, -3)  # not in order, and so many that every prompt has some
# Each is a function of the base's `ModelSpec`, and gives None where that base cannot have it.
# None is activated LoRA, which needs a prompt with its invocation: see ACTIVATED.
SPECIAL_FORMS = {
    "dora": lambda model: {"use_dora": True, "lora_alpha": 12},
    "dora on both ends": lambda model: {
        "use_dora": True,
        "target_modules": [*_ENDS, "k_proj", "o_proj"],
        "added": 0 if model.per_layer_embeddings else 2,
    },
    "lora_bias": lambda model: {"lora_bias": True, "lora_alpha": 12},
    "lora_bias on the head": lambda model: {"lora_bias": True, "target_modules": ["lm_head"]},
    "biases of the targets": lambda model: (
        _FEW | {"bias": "lora_only"} if _has_qkv_bias(model) else None
    ),
    "all biases and dora": lambda model: (
        _FEW | {"bias": "all", "use_dora": True} if _has_qkv_bias(model) else None
    ),
    "norms": lambda model: _FEW | {"modules_to_save": _NORMS},
    "own head": lambda model: _FEW | {"modules_to_save": ["lm_head"]},
    "own embedding": lambda model: (
        _FEW | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": model.tied}
    ),
    "saved base layers": lambda model: {"target_modules": _ENDS, "retrained": _EVERY_THIRD},
    "retrained tokens": lambda model: _FEW | {"trainable_token_indices": list(_EVERY_THIRD)},
    "new tokens": lambda model: _if_resizable(model, _FEW | _new_tokens(model)),
    "larger vocabulary": lambda model: _if_resizable(
        model, _FEW | {"added": 70, "modules_to_save": _ENDS}
    ),
    "smaller vocabulary": lambda model: {"added": -20, "target_modules": [*_ENDS, "o_proj"]},
    "new_embeddings": lambda model: _if_resizable(
        model, {"added": 4, "embeddings": "apart", "target_modules": [*_ENDS, "o_proj"]}
    ),
    "pissa": lambda model: _FEW | {"init_lora_weights": "pissa", "lora_alpha": 16, "strength": 1},
    "olora": lambda model: _FEW | {"init_lora_weights": "olora", "lora_alpha": 4, "strength": 1},
}
ACTIVATED = {"alora_invocation_tokens": INVOCATION, "lora_alpha": 16}


_ATTENTION = [
    "q_proj",
    "q_a_proj",
    "q_b_proj",
    "kv_a_proj_with_mqa",
    "kv_b_proj",
    "v_proj",
    "o_proj",
]
_SHARED = [f"shared_experts.{x}_proj" for x in ("gate", "up", "down")]
# As SPECIAL_FORMS, for a base with experts. "apart" holds arguments for `add_experts`.
EXPERT_FORMS = {
    "stacked": lambda model: _parameters(*_stacks(model), lora_alpha=16),
    "stacked gate_up, rslora": lambda model: _parameters(_stacks(model)[0], r=5, use_rslora=True),
    "stacked down": lambda model: _parameters(_stacks(model)[1], r=17),
    "stacked patterns": lambda model: _parameters(
        *_stacks(model),
        rank_pattern={r"layers\.[12]\..*up_proj": 3},
        alpha_pattern={"experts.down_proj": 20},
    ),
    "per expert": lambda model: {"r": 4, "apart": {"experts": range(model.experts.count)}},
    "per expert, uneven": lambda model: {
        "use_rslora": True,
        "rank_pattern": {r"experts\.1\..*": 2, "down_proj|w2": 19},
        "alpha_pattern": {r"experts\.3\..*": 3},
        "apart": {
            "experts": [i for i in range(model.experts.count) if i % 3 != 2],
            "modules": ["up_proj", "down_proj"],
            "strength": 0.5,
        },
    },
    "one expert": lambda model: {"lora_alpha": 16, "apart": {"experts": [1]}},
    "expert 100": lambda model: (
        {"lora_alpha": 64, "apart": {"experts": [100]}} if model.experts.count > 100 else None
    ),
    "router": lambda model: _parameters(_router(model), r=3, alpha_pattern={"weight": 6}),
    "shared": lambda model: {"target_modules": _shared(model)} if model.experts.shared else None,
    "kv_b_proj": lambda model: {"target_modules": ["kv_b_proj"]} if is_latent(model) else None,
    "everything": lambda model: {
        "target_modules": [*_ATTENTION, *_shared(model) * bool(model.experts.shared), *_ENDS],
        "target_parameters": [*_stacks(model), _router(model)],
    },
    "attention and per expert": lambda model: {
        "target_modules": _ATTENTION,
        "apart": {"experts": range(0, model.experts.count, 2)},
    },
}


def _parameters(*names, **config):
    return {"target_modules": [], "target_parameters": list(names), "strength": 2, **config}


def has_experts(family):
    return any("experts" in key for key in MORE_FAMILIES[family])


def is_latent(model):
    return isinstance(model.first_attention, LatentAttentionSpec)


def _has_qkv_bias(model):
    attention = model.first_attention
    return attention.bias if is_latent(model) else attention.qkv_bias


def _if_resizable(model, config):
    return None if model.per_layer_embeddings else config


def _stacks(model):
    return [f"experts.{stack}" for stack in model.names.stacks]


def _shared(model):
    if model.family == "granitemoehybrid":
        return ["shared_mlp.input_linear", "shared_mlp.output_linear"]
    if model.family == "qwen3_next":
        return [name.replace("experts", "expert") for name in _SHARED] + ["shared_expert_gate"]
    if model.family == "gemma4_text":
        return [name.replace("shared_experts", "mlp") for name in _SHARED]
    return _SHARED


def _router(model):
    if model.family == "gemma4_text":
        return "router.proj.weight"
    if model.family == "nemotron_h":
        return "mixer.gate.weight"
    is_named_router = model.family in ("granitemoe", "granitemoehybrid", "gpt_oss")
    return "router.weight" if is_named_router else "mlp.gate.weight"


def _new_tokens(model):
    ids = [model.vocab + 2, 5, model.vocab, model.vocab + 1]
    indices = ids if model.tied else {"embed_tokens": ids, "lm_head": sorted(ids)}
    return {"added": 3, "embeddings": False, "trainable_token_indices": indices}


def save_family(folder, name, **sizes):
    config = deepcopy((FAMILIES | MORE_FAMILIES | VARIANTS | HYBRIDS)[name]) | sizes
    return save_model(folder / "base", name.partition("-")[0], **config)


def save_forms(folder, base, names=FORMS):
    return {
        name: save_adapter(folder / f"adapter-{seed}", base, seed, **FORMS[name])
        for seed, name in enumerate(names)
    }


def save_special_forms(folder, base, names=SPECIAL_FORMS):
    """Keep prompts 20 tokens short of the base's vocabulary: "smaller vocabulary" lacks those."""
    model = read_model(base)
    return {
        name: save_adapter(folder / f"special-{seed}", base, 100 + seed, **config)
        for seed, name in enumerate(names)
        if (config := SPECIAL_FORMS[name](model))
    }


def save_expert_forms(folder, base, names=EXPERT_FORMS):
    model, paths = read_model(base), {}
    for seed, name in enumerate(names if model.experts else (), 200):
        if config := EXPERT_FORMS[name](model):
            path, apart = folder / f"experts-{seed}", config.pop("apart", None)
            if "target_modules" in config:
                save_adapter(path, base, seed, **config)
            if apart:
                add_experts(path, base, seed, sorted(model.expert_layers), **apart, **config)
            paths[name] = path
    return paths
