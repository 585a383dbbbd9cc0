"""Configs of the families with experts, latent attention, four norms or a tower."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel

from manylora.models.registry import parse_config, read_model
from manylora.spec.errors import ModelError
from tests.models.test_configs import ORIGINAL, saved, shape, without
from tests.support.zoo import is_latent


def yarn(mscale):
    given = {"type": "yarn", "factor": 40, ORIGINAL: 4096, "beta_fast": 32, "beta_slow": 1}
    return {"rope_scaling": given | {"mscale": mscale, "mscale_all_dim": mscale}}


def sections(*sizes, kind="default"):
    return {"rope_scaling": {"type": kind, "mrope_section": list(sizes)}}


QWEN = shape("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960, head_dim=128, rope_theta=1e6)
QWEN |= {"moe_intermediate_size": 768, "num_experts": 128, "norm_topk_prob": True}
V2 = shape("deepseek_v2", 102400, 2048, 10944, 27, 16, 16, 163840, q_lora_rank=None) | yarn(0.707)
V2 |= {"moe_intermediate_size": 1408, "n_routed_experts": 64, "num_experts_per_tok": 6}
V2 |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "topk_method": "greedy"}
V3 = shape("deepseek_v3", 129280, 7168, 18432, 61, 128, 128, 163840) | yarn(1.0)
V3 |= {"moe_intermediate_size": 2048, "n_routed_experts": 256, "num_nextn_predict_layers": 1}
GEMMA = shape("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 32768, sliding_window=512)
GEMMA |= {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
QWEN_VL = shape("qwen2_5_vl", 151936, 2048, 11008, 36, 16, 2, 128000, tie_word_embeddings=True)
QWEN_VL |= sections(16, 24, 24, kind="mrope") | {"vision_config": {"out_hidden_size": 2048}}
GLM_TEXT = {"partial_rotary_factor": 0.5, "rope_theta": 1e4} | sections(8, 12, 12)
GLM = {"model_type": "glm4v", "text_config": GLM_TEXT, "vision_config": {}}
SMOL = shape("llama", 49280, 576, 1536, 30, 9, 3, 8192, rope_theta=1e5, rms_norm_eps=1e-5)
IDEFICS = {"model_type": "idefics3", "text_config": SMOL, "vision_config": {}}

# As transformers 4 wrote them. Those with a capital have the sizes of the published model.
CONFIGS = {
    "Qwen3-30B-A3B": QWEN,
    "qwen3_moe, some dense": without(QWEN, "norm_topk_prob")
    | {"decoder_sparse_step": 2, "mlp_only_layers": [3], "use_sliding_window": True},
    "Mixtral-8x7B": shape("mixtral", 32000, 4096, 14336, 32, 32, 8, 32768),
    "Granite-3.1-1B": shape("granitemoe", 49155, 1024, 512, 24, 16, 8, 131072, rope_theta=1.5e6)
    | {"num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 0.015625},
    "DeepSeek-V2-Lite": V2,
    "DeepSeek-V3": V3,
    "Gemma-3-1B": GEMMA,
    "Gemma-3-4B": {
        "model_type": "gemma3",
        "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
        | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024},
        "vision_config": {"hidden_size": 1152, "image_size": 896, "patch_size": 14},
    },
    "Qwen2.5-VL-3B": QWEN_VL,
    "GLM-4.1V-9B": GLM,
    "SmolVLM-256M": IDEFICS,
    "idefics3, defaults": IDEFICS | {"text_config": {"tie_word_embeddings": True}},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_it_is_the_model_that_transformers_builds(name, tmp_path):
    spec = read_model(saved(tmp_path, CONFIGS[name]))
    whole = AutoConfig.from_pretrained(tmp_path)
    config = whole.get_text_config()
    with torch.device("meta"):
        model = AutoModel.from_config(whole)
    model = getattr(model, "language_model", getattr(model, "text_model", model))
    assert (spec.vocab, spec.hidden) == model.embed_tokens.weight.shape
    assert (len(spec.layers), spec.tied) == (len(model.layers), whole.tie_word_embeddings)
    first, latent = spec.layers[0].attention, is_latent(spec)
    assert (first.heads, spec.norm_eps) == (config.num_attention_heads, config.rms_norm_eps)
    for index, layer in enumerate(model.layers):
        attention, names = layer.self_attn, dict(layer.named_children())
        ours = spec.layers[index]
        assert set(ours.norms) == {name for name in names if "norm" in name}
        assert ours.attention.cache.window == getattr(attention, "sliding_window", None)
        assert ours.attention.scale == pytest.approx(attention.scaling)
        block = names.get("mlp") or names["block_sparse_moe"]
        assert hasattr(block, "experts") == (index in spec.expert_layers)
    if experts := spec.experts:
        router = block.router if spec.family == "granitemoe" else block.gate
        assert block.experts.down_proj.shape == (experts.count, spec.hidden, experts.intermediate)
        assert (experts.per_token, experts.groups) == (
            router.top_k,
            getattr(router, "num_group", 1),
        )
        assert experts.normalized == getattr(router, "norm_topk_prob", not latent)
        assert experts.scale == getattr(router, "routed_scaling_factor", 1)
    if latent:
        assert experts.shared == block.shared_experts.down_proj.in_features
        assert first.head_dim == attention.kv_a_proj_with_mqa.out_features
    else:
        assert first.kv_heads * first.head_dim == attention.k_proj.out_features

    rotary = type(model.rotary_emb)(config)
    for index, layer in enumerate(spec.layers):
        rope, by_type = layer.attention.rope, not hasattr(rotary, "inv_freq")
        kind = f"{config.layer_types[index]}_" if by_type else ""
        expected = getattr(rotary, f"{kind}inv_freq")
        torch.testing.assert_close(torch.tensor(rope.frequencies), expected, rtol=1e-5, atol=0)
        assert rope.magnitude == pytest.approx(getattr(rotary, f"{kind}attention_scaling"))
    runs = enumerate(getattr(rotary, "mrope_section", ()))
    assert list(spec.rope.axes) == [axis for axis, size in runs for _ in range(size)]

    whole.save_pretrained(tmp_path)
    assert "rope_scaling" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))
    assert read_model(tmp_path) == spec


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GEMMA | {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        (GEMMA | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA | {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
        (GEMMA | {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar is 0"),
        (GEMMA | {"rope_parameters": [1]}, "wrong kind"),
        (QWEN | {"num_experts_per_tok": 129}, "num_experts_per_tok is 129"),
        (V2 | {"norm_topk_prob": True}, "norm_topk_prob"),
        (V2 | {"topk_method": "noaux_tc"}, "topk_method"),
        (V2 | {"moe_layer_freq": 2}, "moe_layer_freq"),
        (V3 | {"scoring_func": "softmax"}, "scoring_func"),
        (V3 | {"n_group": 7}, "n_group 7"),
        (V3 | {"n_group": 256}, "n_group 256"),
        (V3 | {"num_key_value_heads": 8}, "num_key_value_heads 8"),
        (QWEN_VL | sections(16, 24, 23), "mrope_section .* 64 rotary pairs"),
        (GLM | {"text_config": sections(8, 12, 12)}, "mrope_section .* 64 rotary pairs"),
        (IDEFICS | {"text_config": SMOL | {"model_type": "mistral"}}, "'mistral'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(config, cause):
    with pytest.raises(ModelError, match=cause):
        parse_config(config)
