"""What is found out, and what is refused, from a config.json alone."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama

from manylora.bench.shapes import SHAPES
from manylora.models.registry import read_model
from manylora.spec.errors import ModelError
from manylora.spec.model.sites import model_sites
from manylora.spec.settings import Settings
from manylora.transformers_impl.tracing import trace_model
from tests.support.any_decoder import tiny_fields
from tests.support.zoo import rope


def save_config(folder, model_type, **changes):
    fields = tiny_fields(AutoConfig.for_model(model_type)) | changes
    AutoConfig.for_model(model_type, **fields).save_pretrained(folder)
    return folder


def test_an_unlisted_family_is_told_of_the_flag(tmp_path):
    with pytest.raises(ModelError, match=r"'gpt2' is not supported.*--model-impl transformers"):
        read_model(save_config(tmp_path, "gpt2"))


def test_modules_keep_their_names_and_conv1d_is_turned(tmp_path):
    modules = model_sites(trace_model(save_config(tmp_path, "gpt2"))).modules
    assert modules["transformer.h.3.attn.c_attn"] == (192, 64)
    assert len(modules) == 4 * 4 + 2


def test_a_real_size_gives_the_native_family_s_matrices_and_cache(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-3.1-8b"]))
    traced, native = trace_model(tmp_path), read_model(tmp_path)
    assert model_sites(traced).modules == model_sites(native).modules
    assert [x.attention.cache for x in traced.layers] == [x.attention.cache for x in native.layers]
    assert (traced.context, traced.dtype) == (native.context, native.dtype)


def test_a_step_between_the_decoder_and_the_lm_head_is_noticed(tmp_path):
    for model_type, unchanged in (("gpt2", True), ("opt", True), ("bert", False)):
        folder = save_config(tmp_path / model_type, model_type, is_decoder=True)
        assert trace_model(folder).traced.head_takes_final_states == unchanged, model_type


def test_windows_and_soft_caps_are_found(tmp_path):
    model = trace_model(save_config(tmp_path, "gemma2"))
    assert [layer.attention.window for layer in model.layers] == [19, None, 19, None]
    assert model.layers[0].attention.soft_cap == 50
    assert model.traced.logit_steps == (1 / 30, "tanh", 30)


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("mamba", {}, "layers mix tokens outside attention"),
        ("bloom", {}, "does not use transformers' attention interface"),
        ("bert", {"is_decoder": False}, "BertSelfAttention is bidirectional"),
        ("llama4_text", {"attn_temperature_tuning": False}, "neither causal nor a sliding window"),
        ("llama4_text", {"no_rope_layers": [0] * 4}, "counts positions for itself"),
        ("llama", rope("dynamic", factor=2.0), "rotary type 'dynamic'"),
        ("falcon", {"alibi": True}, "such as ALiBi"),
        ("doge", {}, "DogeAttention makes a mask of its own"),
        ("llama", {"head_dim": 1024}, "heads of size 1024"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "its architecture is"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "is quantized"),
        ("bart", {}, "has an encoder"),
    ],
)
def test_what_is_not_computed_exactly_is_refused_by_name(tmp_path, model_type, changes, reason):
    with pytest.raises(ModelError, match=reason):
        trace_model(save_config(tmp_path, model_type, **changes))


def test_a_switch_on_the_largest_position_is_refused(tmp_path, monkeypatch):
    rotary = modeling_llama.LlamaRotaryEmbedding.forward

    def switching(self, x, position_ids):
        return rotary(self, x, position_ids.where(position_ids.max() < 100, position_ids // 2))

    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "forward", switching)
    with pytest.raises(ModelError, match="switches on the largest position"):
        trace_model(save_config(tmp_path, "llama"))


def test_an_unknown_change_to_the_logits_is_refused(tmp_path, monkeypatch):
    forward = modeling_llama.LlamaForCausalLM.forward

    def clamping(self, **inputs):
        output = forward(self, **inputs)
        output.logits = torch.clamp(output.logits, max=100)
        return output

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", clamping)
    with pytest.raises(ModelError, match=r"LM head's output with aten\.clamp"):
        trace_model(save_config(tmp_path, "llama"))


def test_code_in_the_model_s_folder_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "auto_map": auto_map}))
    with pytest.raises(ModelError, match="never run"):
        trace_model(tmp_path)
    assert trace_model(save_config(tmp_path, "llama", auto_map=auto_map)).family == "llama"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "value"), [("tp", 2), ("quantization", "fp8"), ("kv_cache_dtype", "fp8")]
)
def test_flags_that_it_lacks_are_refused(name, value):
    with pytest.raises(ModelError, match=f"does not support --{name.replace('_', '-')}"):
        Settings(model="any", model_impl="transformers", **{name: value})
