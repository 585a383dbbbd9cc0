"""How each family departs from Llama, as transformers computes it."""

from collections.abc import Callable
from typing import Any

import msgspec

from manylora.spec.model.fields import Fields
from manylora.spec.model.structure import Latent
from manylora.spec.rope import rope_fields, with_axes, yarn_gain

Own = dict[str, Any]  # fields of a `ModelSpec`


class Family(msgspec.Struct, frozen=True):
    """Biases are fixed, or named by a key of the config."""

    architecture: str
    defaults: dict[str, Any]  # what transformers assumes where the file is silent
    own: Callable[[Fields], Own] = lambda config: {}
    qkv_bias: bool | str = False
    o_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    fused: tuple[str, ...] = ()
    partial_rotary: bool = False
    sees: bool = False  # it has a vision tower that is served


def _qwen3_moe(config: Fields) -> Own:
    dense, step = config.get("mlp_only_layers") or (), config.size("decoder_sparse_step", 1)
    layers = (i for i in config.layers if i not in dense and (i + 1) % step == 0)
    count = "num_local_experts" if "num_local_experts" in config else "num_experts"
    normalized = bool(config.get("norm_topk_prob"))
    return {
        "experts": config.experts(count, "moe_intermediate_size", layers, normalized=normalized)
    }


def _mixtral(config: Fields) -> Own:
    return {"experts": config.experts("num_local_experts", "intermediate_size", config.layers)}


def _granite_moe(config: Fields) -> Own:
    return _mixtral(config) | {
        "attention_scale": config.number("attention_multiplier"),
        "embedding_scale": config.number("embedding_multiplier"),
        "residual_scale": config.number("residual_multiplier"),
        "logit_scale": 1 / config.number("logits_scaling"),
    }


def _deepseek(config: Fields, interleaved: bool, grouped: bool, **routing: Any) -> Own:
    config.one_of("moe_layer_freq", 1)
    config.one_of("mlp_bias", False)
    config.one_of("num_key_value_heads", config.size("num_attention_heads"))
    latent = Latent(
        query_rank=None if config["q_lora_rank"] is None else config.size("q_lora_rank"),
        rank=config.size("kv_lora_rank", 512),
        nope=config.size("qk_nope_head_dim", 128),
        rope=config.size("qk_rope_head_dim", 64),
        value=config.size("v_head_dim", 128),
    )
    scale, yarn = (latent.nope + latent.rope) ** -0.5, rope_fields(config)
    if yarn.get("mscale_all_dim") and yarn.get("rope_type", yarn.get("type")) == "yarn":
        scale *= yarn_gain(yarn["factor"], yarn["mscale_all_dim"]) ** 2
    if grouped:
        routing |= {"groups": config.size("n_group"), "kept_groups": config.size("topk_group")}
    width = "moe_intermediate_size"
    experts = config.experts(
        "n_routed_experts",
        width,
        config.layers[config["first_k_dense_replace"] :],
        shared=config.size(width) * config.size("n_shared_experts"),
        scale=config.number("routed_scaling_factor"),
        **routing,
    )
    return config.rotary(latent.rope, interleaved=interleaved) | {
        "kv_heads": 1,
        "head_dim": latent.rank + latent.rope,
        "attention_scale": scale,
        "latent": latent,
        "experts": experts,
    }


def _deepseek_v2(config: Fields) -> Own:
    config.one_of("scoring_func", "softmax")
    config.one_of("norm_topk_prob", False)  # DeepSeek's code follows it, and transformers does not
    grouped = config.one_of("topk_method", "greedy", "group_limited_greedy") != "greedy"
    return _deepseek(config, True, grouped, normalized=False)


def _deepseek_v3(config: Fields) -> Own:
    config.one_of("scoring_func", "sigmoid")
    config.one_of("topk_method", "noaux_tc")
    interleaved, normalized = bool(config["rope_interleave"]), bool(config["norm_topk_prob"])
    return _deepseek(
        config, interleaved, True, sigmoid=True, biased=True, group_best=2, normalized=normalized
    )


def _gemma3(config: Fields) -> Own:
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    config.one_of("use_bidirectional_attention", False)
    config.one_of("attn_logit_softcapping", None)
    config.one_of("final_logit_softcapping", None)

    def rotary(kind: str, theta: str, scaling: dict[str, Any] | None = None) -> Own:
        given = ((config.get("rope_parameters") or {}).get(kind) or {}) | (scaling or {})
        flat = {"rope_parameters": given, "rope_scaling": None, "rope_theta": config[theta]}
        return Fields(config | flat).rotary(config.head_dim)

    return rotary("full_attention", "rope_theta", config.get("rope_scaling")) | {
        "local_rope": rotary("sliding_attention", "rope_local_base_freq")["rope"],
        "layer_norms": _norms("input", "post_attention", "pre_feedforward", "post_feedforward"),
        "norm_offset": 1.0,
        "gelu": True,
        "attention_scale": config.number("query_pre_attn_scalar") ** -0.5,
        "embedding_scale": config.size("hidden_size") ** 0.5,
    }


def _qwen2_5_vl(config: Fields, **how: bool) -> Own:
    own = config.rotary(config.head_dim, **how)
    sections = rope_fields(config).get("mrope_section", config["mrope_section"])
    tied = config.get("tie_word_embeddings")  # here the text's config can say so too
    return own | {"rope": with_axes(own["rope"], sections), "tied": tied}


def _glm4v(config: Fields) -> Own:
    norms = _norms("input", "post_self_attn", "post_attention", "post_mlp")
    return _qwen2_5_vl(config, partial=True, interleaved=True) | {"layer_norms": norms}


def _idefics3(config: Fields) -> Own:
    config.one_of("model_type", "llama")
    return {}


def _norms(*places: str) -> tuple[str, ...]:
    return tuple(f"{place}_layernorm" for place in places)


def _sizes(*sizes: int | None) -> dict[str, Any]:
    """A nested config may leave out even these."""
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    return dict(zip((*keys, "num_attention_heads", _KV_HEADS, _CONTEXT), sizes, strict=True))


_CONTEXT, _KV_HEADS, _EPS = "max_position_embeddings", "num_key_value_heads", "rms_norm_eps"
_BIASES: Own = {"qkv_bias": "attention_bias", "o_bias": "attention_bias"}
_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN = _WINDOW | {_CONTEXT: 32768, _KV_HEADS: 32, "max_window_layers": 28}
_EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_GEMMA3 = _sizes(262208, 2304, 9216, 26, 8, 4, 131072) | {
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {_CONTEXT: 2048}, mlp_bias="mlp_bias", **_BIASES),
    "mistral": Family(
        "MistralForCausalLM", {_CONTEXT: 131072, _KV_HEADS: 8, "sliding_window": 4096}
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, qk_norm=True, **_BIASES),
    "phi3": Family(
        "Phi3ForCausalLM",
        {_CONTEXT: 4096, f"original_{_CONTEXT}": 4096, _EPS: 1e-5, "sliding_window": None},
        fused=("qkv_proj", "gate_up_proj"),
        partial_rotary=True,
    ),
    "gemma3_text": Family("Gemma3ForCausalLM", _GEMMA3, _gemma3, qk_norm=True, **_BIASES),
    "gemma3": Family("Gemma3ForConditionalGeneration", _GEMMA3, _gemma3, qk_norm=True, **_BIASES),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _WINDOW | {_CONTEXT: 32768, _KV_HEADS: 4, "num_experts": 128, "num_experts_per_tok": 8},
        _qwen3_moe,
        qk_norm=True,
        **_BIASES,
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _EIGHT_EXPERTS
        | {_CONTEXT: 131072, _KV_HEADS: 8, _EPS: 1e-5, "rope_theta": 1e6, "sliding_window": None},
        _mixtral,
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM", _EIGHT_EXPERTS | {_CONTEXT: 2048}, _granite_moe, **_BIASES
    ),
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM",
        {_CONTEXT: 2048, "q_lora_rank": 1536, "first_k_dense_replace": 0, "n_shared_experts": 2},
        _deepseek_v2,
        **_BIASES,
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        {_CONTEXT: 4096, "q_lora_rank": 1536, "first_k_dense_replace": 3, "n_shared_experts": 1}
        | {"n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5}
        | {"norm_topk_prob": True, "rope_interleave": True},
        _deepseek_v3,
        **_BIASES,
    ),
    "qwen2_5_vl": Family(
        "Qwen2_5_VLForConditionalGeneration",
        _sizes(152064, 8192, 29568, 80, 64, 8, 32768)
        | _WINDOW
        | {_EPS: 1e-5, "rope_theta": 1e6, "max_window_layers": 80, "mrope_section": [16, 24, 24]},
        _qwen2_5_vl,
        qkv_bias=True,
        sees=True,
    ),
    "glm4v": Family(
        "Glm4vForConditionalGeneration",
        _sizes(151552, 4096, 13696, 40, 32, 2, 32768) | {_EPS: 1e-5, "mrope_section": [8, 12, 12]},
        _glm4v,
        qkv_bias=True,
        fused=("gate_up_proj",),
        sees=True,
    ),
    "idefics3": Family(
        "Idefics3ForConditionalGeneration",
        _sizes(32000, 4096, 11008, 32, 32, None, 2048),
        _idefics3,
        mlp_bias="mlp_bias",
        sees=True,
        **_BIASES,
    ),
}
