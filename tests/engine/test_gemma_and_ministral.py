"""What is particular to Gemma 2, Gemma 4 and Mistral 3: their checkpoints, and their refusals."""

import json
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from manylora.spec.errors import AdapterError
from tests.engine.test_families import run_together
from tests.support.checks import assert_matches, prompt
from tests.support.local import Local
from tests.support.quantized import quantize_model
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import VARIANTS, save_expert_forms, save_family, save_forms

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
slow = pytest.mark.slow
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def edit_checkpoint(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


@pytest.mark.parametrize("family", [*VARIANTS, "gemma4_text", "gemma4_text-experts"])
def test_an_adapter_on_every_linear_layer(family, tmp_path):
    base = save_family(tmp_path, family)
    run_together(base, save_forms(tmp_path, base, ["all-linear"]), budgets=[23])


@pytest.mark.parametrize(
    ("model_type", "family"),
    [
        ("gemma4", "gemma4_text"),
        pytest.param("gemma4", "gemma4_text-experts", marks=slow),
        pytest.param("mistral3", "ministral3", marks=slow),
        pytest.param("mistral3", "mistral", marks=slow),
    ],
)
def test_adapters_of_either_class_load_on_either_checkpoint(model_type, family, tmp_path):
    text = save_family(tmp_path, family)
    oracle = Oracle(text)
    config = AutoConfig.for_model(
        model_type,
        text_config=oracle.model.config.to_dict() | {"pad_token_id": 0},
        vision_config=dict(TOWER),
        tie_word_embeddings=oracle.model.config.tie_word_embeddings,
    )
    config.image_token_id = 9999  # so that no prompt has it
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(oracle.model.model.state_dict())
    model.lm_head.load_state_dict(oracle.model.lm_head.state_dict())
    model.save_pretrained(tmp_path / "whole")
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(model, lora)
    model.save_pretrained(tmp_path / "of-whole")
    whole_oracle = Oracle(text)
    whole_oracle.model = model.eval()
    of_text = save_adapter(tmp_path / "of-text", text)

    for base in (tmp_path / "whole", text):
        local = Local(base)
        for path, adapted in (
            (of_text, Oracle(text, of_text)),
            (tmp_path / "of-whole", whole_oracle),
        ):
            assert_matches(local.generate(prompt(40), local.load(path)), adapted, unlike=oracle)


def test_a_layer_that_shares_kv_may_still_have_its_projections(tmp_path):
    """The published checkpoints have them, and so have adapters from earlier transformers."""
    base = save_family(tmp_path, "gemma4_text")
    path = save_adapter(tmp_path / "a", base)
    oracle = Oracle(base, path)

    def with_stale_tensors(tensors):
        stale = {
            key.replace("layers.0.", "layers.2."): tensor.clone()
            for key, tensor in tensors.items()
            if "layers.0.self_attn.k_" in key or "layers.0.self_attn.v_" in key
        }
        assert stale and stale.keys().isdisjoint(tensors)
        return tensors | stale

    edit_checkpoint(base, with_stale_tensors)
    file = path / "adapter_model.safetensors"
    save_file(with_stale_tensors(load_file(file)), file)
    local = Local(base)
    assert_matches(local.generate(prompt(30), local.load(path)), oracle)


@pytest.mark.parametrize(
    "family",
    ["gemma4_text", *(pytest.param(x, marks=slow) for x in ("gemma4_text-experts", *VARIANTS))],
)
def test_preemption(family, tmp_path):
    base = save_family(tmp_path, family)
    path = save_adapter(tmp_path / "a", base, r=2, target_modules=["q_proj", "k_proj"])
    local, oracle = Local(base, pages=20, max_num_batched_tokens=24), Oracle(base, path)
    digest = local.load(path)
    answers = [local.submit(prompt(length), digest, max_tokens=70) for length in range(30, 90, 11)]
    local.run()
    assert local.engine.stats().preemptions
    for answer in answers:
        assert_matches(answer, oracle)


def test_the_per_layer_embeddings_cannot_be_changed(tmp_path):
    base = save_family(tmp_path, "gemma4_text")
    local = Local(base)
    forms = [
        {"target_modules": ["embed_tokens_per_layer", "q_proj"]},
        {"modules_to_save": ["embed_tokens_per_layer"]},
        {"added": 3, "modules_to_save": ["embed_tokens", "lm_head"]},
    ]
    for number, form in enumerate(forms):
        with pytest.raises(AdapterError, match="per-layer embeddings"):
            local.load(save_adapter(tmp_path / str(number), base, **form))


def test_mistrals_fp8_has_one_scale_for_a_matrix_and_one_for_its_inputs(tmp_path):
    quantized, plain = quantize_model(save_family(tmp_path, "ministral3"), tmp_path, "fp8-static")

    def as_mistral_names_them(tensors):
        names = {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"}
        renamed = {}
        for key, tensor in tensors.items():
            module, _, kind = key.rpartition(".")
            renamed[f"{module}.{names.get(kind, kind)}"] = tensor
        assert renamed["model.layers.0.mlp.up_proj.weight_scale_inv"].shape == torch.Size()
        return renamed

    edit_checkpoint(quantized, as_mistral_names_them)
    config = json.loads((quantized / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["weight_block_size"]) == ("fp8", None)
    path = save_adapter(tmp_path / "a", plain)
    local = Local(quantized)
    assert_matches(local.generate(prompt(40), local.load(path)), Oracle(plain, path))


@slow
@pytest.mark.parametrize("form", ["fp8-block", "gptq-4", "awq"])
def test_quantized_gemma_4(form, tmp_path):
    base = save_family(tmp_path, "gemma4_text", attention_k_eq_v=True)
    quantized, plain = quantize_model(base, tmp_path, form)
    run_together(quantized, save_forms(tmp_path, plain, ["all-linear"]), plain, budgets=[23])


@slow
@pytest.mark.parametrize("packed_stacks", [False, True])
def test_gemma_4_with_quantized_experts(packed_stacks, tmp_path):
    """Quantizers save a matrix for each expert, or stacks named `*_packed` and `*_scale`."""
    base = save_family(tmp_path, "gemma4_text-experts")
    names = [f"{x}_proj" for x in ("gate", "up", "down")]
    owners = [f"model.layers.{layer}.experts" for layer in range(2)]

    def unstacked(tensors):
        for owner in owners:
            stacks = (
                *tensors.pop(f"{owner}.gate_up_proj").chunk(2, 1),
                tensors.pop(f"{owner}.down_proj"),
            )
            for name, stack in zip(names, stacks, strict=True):
                tensors |= {f"{owner}.{e}.{name}.weight": x.clone() for e, x in enumerate(stack)}
        return tensors

    def stacked(tensors, kind=""):
        for owner in owners:
            gate, up, down = (
                torch.stack([tensors.pop(f"{owner}.{e}.{name}.weight{kind}") for e in range(6)])
                for name in names
            )
            tensors |= {
                f"{owner}.gate_up_proj{kind}": torch.cat([gate, up], 1),
                f"{owner}.down_proj{kind}": down,
            }
        return tensors

    def quantized_stacks(tensors):
        tensors = stacked(stacked(tensors, "_packed"), "_scale")
        return {key: x for key, x in tensors.items() if not re.search(r"experts\.\d", key)}

    edit_checkpoint(base, unstacked)
    quantized, plain = quantize_model(base, tmp_path, "ct-w4")
    edit_checkpoint(plain, stacked)
    if packed_stacks:
        edit_checkpoint(quantized, quantized_stacks)
    run_together(quantized, save_expert_forms(tmp_path, plain, ["everything"]), plain, budgets=[23])
