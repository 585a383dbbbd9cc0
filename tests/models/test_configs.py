"""config.json means to us what it means to transformers, whichever version wrote it."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from manylora.models.registry import parse_config, read_model
from manylora.spec.errors import ModelError


def shape(family, vocab, hidden, intermediate, layers, heads, kv_heads, context, **rest):
    return {
        "model_type": family,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
        **rest,
    }


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def longrope(kind, **rest):
    """Made-up factors, as many as the published ones."""
    short, long = [1 + i / 40 for i in range(48)], [1.08**i for i in range(48)]
    return {"rope_scaling": {"type": kind, "short_factor": short, "long_factor": long, **rest}}


def yarn(**rest):
    return {"rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 32768, **rest}}


ORIGINAL = "original_max_position_embeddings"
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
LLAMA = shape("llama", 32000, 4096, 11008, 32, 32, 32, 4096, rms_norm_eps=1e-5, rope_scaling=None)
MISTRAL = shape("mistral", 32000, 4096, 14336, 32, 32, 8, 32768, rms_norm_eps=1e-5)
QWEN = shape("qwen2", 152064, 3584, 18944, 28, 28, 4, 32768, rope_theta=1e6) | {
    "sliding_window": 131072,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
PHI = shape("phi3", 32064, 3072, 8192, 32, 32, 32, 131072, rope_theta=1e4, sliding_window=262144)
PHI |= {ORIGINAL: 4096, "attention_bias": False}
EVERY_OTHER = {"layer_types": ["full_attention", "sliding_attention"] * 16}

# As transformers 4 wrote them. Those with a capital have the sizes of the published model.
CONFIGS = {
    "Llama-2-7B": LLAMA,
    "Llama-3.1-8B": shape("llama", 128256, 4096, 14336, 32, 32, 8, 131072, rope_theta=5e5)
    | {"rope_scaling": LLAMA_3 | {"factor": 8.0}, "architectures": ["LlamaForCausalLM"]},
    "Llama-3.2-1B": shape("llama", 128256, 2048, 8192, 16, 32, 8, 131072, rope_theta=5e5)
    | {"rope_scaling": LLAMA_3 | {"factor": 32.0}, "head_dim": 64, "tie_word_embeddings": True},
    "llama, linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}, "mlp_bias": True},
    "llama, with keys that it ignores": LLAMA | {"sliding_window": 64, "attention_bias": True},
    "Mistral-7B-v0.1": MISTRAL | {"sliding_window": 4096, "rope_theta": 1e4},
    "Mistral-7B-v0.3": MISTRAL | {"sliding_window": None, "rope_theta": 1e6, "head_dim": None},
    "Mistral-Nemo": shape("mistral", 131072, 5120, 14336, 40, 32, 8, 131072, head_dim=128)
    | {"sliding_window": None, "rope_theta": 1e6},
    "mistral, windows by layer": MISTRAL | {"sliding_window": 99, "head_dim": 128} | EVERY_OTHER,
    "Qwen2.5-7B": QWEN,
    "Qwen2.5-7B with YaRN": QWEN | yarn(),
    "qwen2, yarn's options": QWEN | yarn(beta_fast=16, beta_slow=2, truncate=False),
    "qwen2, yarn's scales": QWEN | yarn(mscale=1.0, mscale_all_dim=0.5),
    "qwen2, yarn's gain": QWEN | yarn(attention_factor=1.25),
    "qwen2, late windows": QWEN | {"use_sliding_window": True, "max_window_layers": 21},
    "qwen2, windows by layer": QWEN
    | {"use_sliding_window": True, "num_hidden_layers": 32}
    | EVERY_OTHER,
    "Qwen3-0.6B": shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 40960, head_dim=128)
    | {"rope_theta": 1000000, "sliding_window": None, "tie_word_embeddings": True},
    "Phi-3-mini-4k": PHI | {"max_position_embeddings": 4096, "sliding_window": 2047},
    "Phi-3.5-mini": PHI | longrope("longrope"),
    "Phi-4-mini": PHI
    | longrope("longrope")
    | {"num_attention_heads": 24, "num_key_value_heads": 8, "partial_rotary_factor": 0.75}
    | {"vocab_size": 200064, "tie_word_embeddings": True},
    "phi3, outer length": PHI | longrope("longrope", **{ORIGINAL: 2048}),
    "phi3, default length": without(PHI, ORIGINAL) | longrope("longrope"),
    **{
        f"{family}, defaults": without(
            shape(family, 32064, 4096, 128, 2, 64, None, None),
            "num_key_value_heads",
            "max_position_embeddings",
        )
        for family in ("llama", "mistral", "qwen2", "qwen3", "phi3")
    },
}


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_it_is_the_model_that_transformers_builds(name, tmp_path):
    spec = read_model(saved(tmp_path, CONFIGS[name]))
    config = AutoConfig.from_pretrained(tmp_path)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(spec.layers)
    window = None if spec.family == "llama" else config.sliding_window
    windows = tuple(layer.attention.window for layer in spec.layers)
    assert windows == tuple(window if kind == "sliding_attention" else None for kind in kinds)
    assert (len(spec.layers), spec.dtype) == (config.num_hidden_layers, "bfloat16")
    assert spec.context == (131072 if "yarn" in name.lower() else config.max_position_embeddings)

    small = copy.deepcopy(config)
    small.num_hidden_layers = 1
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(small)
    layer = model.model.layers[0]
    attention, mlp = layer.self_attn, layer.mlp
    ours, our_mlp = spec.layers[0].attention, spec.layers[0].mlp
    qkv = attention.qkv_proj if ours.fused else attention.q_proj
    assert (spec.vocab, spec.hidden) == model.lm_head.weight.shape
    assert spec.tied == (model.lm_head.weight is model.model.embed_tokens.weight)
    assert our_mlp.intermediate == mlp.down_proj.in_features
    assert ours.head_dim == attention.head_dim
    assert ours.heads * ours.head_dim == attention.o_proj.in_features
    assert ours.heads == ours.kv_heads * attention.num_key_value_groups
    biases = [module.bias is not None for module in (qkv, attention.o_proj, mlp.down_proj)]
    assert [ours.qkv_bias, ours.o_bias, our_mlp.bias] == biases
    assert bool(ours.qk_norm) == hasattr(attention, "q_norm")
    assert spec.norm_eps == layer.input_layernorm.variance_epsilon

    rope, rotary = spec.rope, type(model.model.rotary_emb)(config)
    lengths = {rope.long_after or spec.context: rope.frequencies}
    if rope.long_after:
        lengths[rope.long_after + 1] = rope.long_frequencies
    for length, frequencies in lengths.items():
        cos, _ = rotary(torch.zeros(1), torch.tensor([[0, length - 1]]))
        torch.testing.assert_close(torch.tensor(frequencies), rotary.inv_freq, rtol=1e-5, atol=0)
        assert rope.magnitude == pytest.approx(cos[0, 0, 0].item())


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "mistral, windows by layer"])
def test_transformers_5_writes_the_same_model(name, tmp_path):
    AutoConfig.from_pretrained(saved(tmp_path, CONFIGS[name])).save_pretrained(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert "rope_parameters" in written and not {"rope_scaling", "torch_dtype"} & set(written)
    assert read_model(tmp_path) == parse_config(CONFIGS[name])


@pytest.mark.parametrize("kind", ["su", "yarn"])
def test_longrope_under_its_old_names(kind):
    assert parse_config(PHI | longrope(kind)) == parse_config(PHI | longrope("longrope"))


def test_the_new_name_for_the_dtype_wins():
    assert parse_config(LLAMA | {"dtype": "float16"}).dtype == "float16"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"model_type": "bloom"}, "'bloom' is not supported; .*llama, .*mistral"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        (LLAMA | {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        (LLAMA | {"hidden_act": "gelu"}, "gelu"),
        (LLAMA | {"is_causal": False}, "is_causal"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        (LLAMA | {"rope_parameters": {"full_attention": {}}}, "differ by layer type"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "no 'factor'"),
        (LLAMA | {"rope_scaling": {"type": "linear", "factor": 0}}, "wrong kind"),
        (LLAMA | {"rope_theta": -1}, "rope_theta is -1"),
        (LLAMA | {"rope_theta": float("nan")}, "rope_theta is nan"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor of 0.5"),
        (LLAMA | {"head_dim": 640}, "heads of size 640"),
        (LLAMA | {"num_key_value_heads": 5}, "5 key-value heads"),
        (LLAMA | {"hidden_size": "4096"}, "hidden_size is '4096'"),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        (without(LLAMA, "vocab_size"), "no 'vocab_size'"),
        (without(LLAMA, "model_type"), "no 'model_type'"),
        (MISTRAL | {"sliding_window": 0}, "sliding_window is 0"),
        (MISTRAL | {"sliding_window": [None, 4096]}, "sliding_window is"),
        (QWEN | {"use_sliding_window": True} | EVERY_OTHER, "layer_types"),
        (PHI | longrope("longrope", long_factor=[1.0]), "long_factor has 1 entries, not 48"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(config, cause):
    with pytest.raises(ModelError, match=cause):
        parse_config(config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding=encoding)
    assert read_model(tmp_path) == parse_config(LLAMA)


@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\xff\x00\xfe", b"[" * 10**5], ids=len)
def test_a_file_that_is_no_config(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=r"config\.json"):
        read_model(tmp_path)


def test_gemma_is_never_run_in_float16_unasked():
    gemma = {"model_type": "gemma3_text", "dtype": "float16"}
    assert parse_config(gemma).gpu_dtype == "bfloat16"
    assert parse_config(LLAMA | {"dtype": "float16"}).gpu_dtype == "float16"
