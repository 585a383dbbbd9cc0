"""Qwen3.5's and Qwen3-Next's checkpoints. `qwen3_5_text` takes every adapter form in the zoo."""

import json
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from manylora.bench.shapes import SHAPES
from manylora.models.registry import parse_config
from manylora.ops.quantized import Quantized
from manylora.spec.errors import AdapterError, ModelError
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout
from tests.engine.test_families import run_together
from tests.support.checks import assert_matches, error, prompt
from tests.support.local import Local
from tests.support.quantized import quantize_model
from tests.support.remote import engines
from tests.support.tiny import Oracle, save_adapter, save_model
from tests.support.zoo import GATED_SHARED, HYBRID, HYBRIDS, save_expert_forms, save_special_forms

slow = pytest.mark.slow
CONFIGS = {
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | GATED_SHARED,
    "qwen3_next": HYBRIDS["qwen3_next"],
}
LINEAR = [f"in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba")]
LINEAR += ["out_proj", "q_proj", "k_proj", "v_proj", "o_proj", "shared_expert_gate"]
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def save_base(folder, family):
    return save_model(folder / "base", family, **deepcopy(CONFIGS[family]))


def save_adapters(folder, base):
    paths = save_expert_forms(folder, base, ["stacked"])
    paths["linear"] = save_adapter(folder / "linear", base, r=5)
    paths["dora"] = save_adapter(folder / "dora", base, 1, target_modules=LINEAR, use_dora=True)
    return paths


@pytest.mark.parametrize(
    ("family", "device"),
    [
        pytest.param("qwen3_next", "cpu", marks=slow),
        pytest.param("qwen3_5_moe_text", "cpu", marks=slow),
        pytest.param("qwen3_next", "cuda", marks=pytest.mark.gpu),
        pytest.param("qwen3_5_moe_text", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_mixed_batch_in_chunks_and_from_the_cache(family, device, tmp_path):
    base = save_base(tmp_path, family)
    paths = save_adapters(tmp_path, base) | save_special_forms(tmp_path, base, ["norms"])
    run_together(base, paths, budgets=[23], device=device, max_num_seqs=16)


@slow
def test_preempted_sequences_go_on_the_same(tmp_path):
    base = save_base(tmp_path, "qwen3_5_text")
    path = save_adapter(tmp_path / "a", base, r=2, target_modules=["in_proj_qkv", "in_proj_a"])
    local = Local(base, pages=44, max_num_batched_tokens=24)
    digest = local.load(path)
    answers = [local.submit(prompt(length), digest, max_tokens=150) for length in (20, 33, 50)]
    local.run()
    assert local.engine.stats().preemptions
    for answer in answers:
        assert_matches(answer, Oracle(base, path), unlike=Oracle(base))


@slow
@pytest.mark.parametrize(
    ("family", "form", "mode"),
    [
        ("qwen3_next", "gptq-4", {"enable_expert_parallel": True}),
        ("qwen3_5_moe_text", "fp8-small-blocks", {"enable_dp_attention": True}),
        ("qwen3_5_moe_text", "awq", {}),
    ],
)
def test_quantized_over_two_ranks(family, form, mode, tmp_path):
    """As in published checkpoints, the narrow projections stay in 16 bits."""
    config = CONFIGS[family] | {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
    base = save_model(tmp_path / "base", family, **deepcopy(config))
    skip = ("in_proj_a", "in_proj_b", "in_proj_ba")
    quantized, plain = quantize_model(base, tmp_path, form, skip=skip)
    paths = save_adapters(tmp_path, plain)
    with engines(quantized, tp=2, max_num_batched_tokens=50, **mode) as remote:
        answers = {path: remote.submit(prompt(60), remote.load(path)) for path in paths.values()}
        remote.finish(*answers.values())
    for path, answer in answers.items():
        assert_matches(answer, Oracle(plain, path), Oracle(plain))


@slow
def test_converting_to_fp8_spares_the_narrow_projections(tmp_path):
    base = save_base(tmp_path, "qwen3_5_text")
    answer = Local(base, quantization="fp8").generate(prompt(21))
    assert error(answer, Oracle(base)) > 0.01
    weights = load_file(base / "model.safetensors")
    for key, weight in weights.items():
        if key.endswith(("_proj.weight", "_qkv.weight", "_z.weight")):
            weights[key] = Quantized.as_fp8(weight).dequantize()
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert_matches(answer, Oracle(base))


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=slow)])
def test_adapters_of_either_class_load_on_either_checkpoint(family, tmp_path):
    text = save_base(tmp_path, f"{family}_text")
    text_config = json.loads((text / "config.json").read_text())
    tower = TOWER | {"out_hidden_size": text_config["hidden_size"]}
    config = AutoConfig.for_model(family, text_config=text_config, vision_config=tower)
    model = AutoModelForImageTextToText.from_config(config)
    plain = Oracle(text)
    model.model.language_model.load_state_dict(plain.model.model.state_dict())
    model.lm_head.load_state_dict(plain.model.lm_head.state_dict())
    whole = tmp_path / "whole"
    model.save_pretrained(whole)
    # Published checkpoints also hold a layer that predicts further tokens.
    tensors = load_file(whole / "model.safetensors") | {"mtp.fc.weight": torch.ones(64, 128)}
    save_file(tensors, tmp_path / "extended")
    (tmp_path / "extended").replace(whole / "model.safetensors")

    of_text = save_adapter(tmp_path / "of-text", text, target_modules=LINEAR)
    lora = LoraConfig(target_modules=[*LINEAR, "qkv"], init_lora_weights=False, lora_alpha=2)
    trained = Oracle(text)
    trained.model = get_peft_model(model, lora).eval()
    trained.model.device = torch.device("cpu")
    trained.model.save_pretrained(tmp_path / "of-whole")
    oracles = {of_text: Oracle(text, of_text), tmp_path / "of-whole": trained}
    for base in (text, whole):
        local = Local(base)
        for path, oracle in oracles.items():
            assert_matches(local.generate(prompt(30), local.load(path)), oracle, unlike=plain)


def test_a_trained_convolution_is_refused(tmp_path):
    base = save_base(tmp_path, "qwen3_5_text")
    path = save_adapter(tmp_path / "a", base, modules_to_save=["conv1d"])
    with pytest.raises(AdapterError, match="conv1d"):
        Local(base).load(path)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_silent_config_has_the_defaults_of_transformers(family):
    defaults = AutoConfig.for_model(family).to_dict()
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    silent = {key: defaults.get(key) for key in (*keys, "model_type", "num_attention_heads")}
    assert parse_config(silent) == parse_config(defaults)


def test_the_form_in_which_qwen3_5_is_published():
    shape = SHAPES["qwen3.5-9b"]
    text = shape | {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mlp_only_layers": []}
    text["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * 8
    text["rope_parameters"] = shape["rope_parameters"] | {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    }
    whole = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    tower = {"out_hidden_size": 4096, "deepstack_visual_indexes": []}
    model = parse_config(whole | {"text_config": text, "vision_config": tower})
    assert parse_config(text).layers == parse_config(shape).layers
    assert model.attentions.keys() == parse_config(shape).attentions.keys()
    assert model.rope.axes == (0, 1, 2) * 10 + (0, 1)
    assert len(model.rope.frequencies) == 32

    # A state's pages hold little besides its 24 x 32 matrices and their tails.
    layout = page_layout(model, model_sites(model), item_bytes=2)
    needed = 24 * 32 * (128 * 128 + 3 * 3 * 128) * 4
    assert needed <= layout.state_pages * layout.page_bytes < 1.01 * needed


def test_the_published_gptq_form_quantizes_routed_experts_alone():
    dynamic = {"lm_head": {}, "model.language_model.embed_tokens": {}}
    dynamic |= {f"-:.*{name}.*": {} for name in ("attn", "shared_expert", "mtp", "visual")}
    gptq = SHAPES["llama-3.1-8b-gptq"]["quantization_config"] | {"dynamic": dynamic}
    model = parse_config(SHAPES["qwen3.5-35b-a3b"] | {"quantization_config": gptq})
    covered = filter(model.quantization.covers, model_sites(model).modules)
    assert {module.split(".")[4] for module in covered} == {"experts"}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"linear_num_key_heads": 5}, "linear_num_key_heads"),
        ({"linear_key_head_dim": 256}, "linear_key_head_dim"),
        ({"layer_types": ["sliding_attention"] * 32}, "layer_types"),
        ({"layer_types": ["linear_attention"] * 32}, "without any attention"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        parse_config(SHAPES["qwen3.5-9b"] | change)
