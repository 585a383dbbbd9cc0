"""The comparison with transformers and PEFT, given samples whose right answer is known."""

import math
from dataclasses import replace

import pytest
import torch
from peft import PeftModel, PeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import Mistral3Config, Mistral3ForConditionalGeneration

from manylora.frontend.base_model import Base
from manylora.spec.errors import AdapterError
from manylora.spec.settings import Settings
from manylora.verify.comparison import Comparison
from manylora.verify.reference import Reference
from manylora.verify.samples import Sample
from tests.support.checks import prompt
from tests.support.experts import WEIGHTS
from tests.support.local import Local
from tests.support.mxfp4 import save_mxfp4
from tests.support.quantized import quantize_model
from tests.support.tiny import Oracle, save_adapter, save_model
from tests.support.zoo import save_expert_forms, save_family, save_special_forms

TOKENS = prompt(120, vocab=280)


def compare(base, adapter, logprobs, dtype="float32", **settings):
    settings = Settings(model=str(base), device="cpu", **settings)
    reference = Reference(Base(settings), settings, dtype)
    return reference.compare([Sample(TOKENS, logprobs)], adapter and str(adapter))


def right_answer(base, adapter=None):
    return Oracle(base, adapter).score(TOKENS).tolist()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    root = tmp_path_factory.mktemp("verify")
    base = save_model(root / "base")
    return base, save_adapter(root / "adapter", base)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_right_answer_passes_and_one_without_the_adapter_does_not(llama, dtype):
    base, adapter = llama
    right = compare(base, adapter, right_answer(base, adapter), dtype)
    assert (right.verdict, right.tokens) == ("ok", 119)
    assert (right.noise > 1e-3) == (dtype == "bfloat16")
    wrong = compare(base, adapter, right_answer(base), dtype)
    assert wrong.verdict == "OFF"
    assert wrong.difference == pytest.approx(wrong.effect, rel=1e-3)


def test_nan_is_off_and_an_effect_within_the_noise_is_said():
    good = Comparison(tokens=9, difference=0.01, largest=0.1, noise=0.01, effect=1.0)
    assert good.verdict == "ok"
    assert not replace(good, difference=math.nan).passes
    assert "too small to tell" in replace(good, effect=0.015).verdict


def judge(errors, noise=0.0, has_router=False):
    """`errors` is [samples, tokens], and the last 32 tokens of each sample are generated."""
    samples = [Sample([], row.tolist(), generated=32) for row in errors]
    exact = torch.zeros(errors.numel())
    return Comparison.of(samples, exact, exact + noise, None, has_router).verdict


@pytest.mark.parametrize("has_router", [False, True])
@pytest.mark.parametrize(
    ("wrong", "size", "noise", "verdict"),
    [
        (slice(-1, None), 0.2, 0.0, "OFF at a generated token of sample 1 (position 500)"),
        (slice(7, 8), 0.2, 0.0, "OFF at a prompt token of sample 1 (position 8)"),
        (slice(-32, None), 0.005, 0.0, "OFF in the generated tokens of sample 1"),
        (slice(-32, None), 0.15, 0.03, "OFF in the generated tokens of sample 1"),
        (slice(-1, None), 0.2, 0.05, "ok"),
    ],
)
def test_faults_that_the_mean_hides(wrong, size, noise, verdict, has_router):
    errors = torch.zeros(5, 500)
    errors[:, wrong] = size
    assert judge(errors, noise, has_router) == verdict


def test_a_near_tie_of_a_router_is_no_fault():
    errors = torch.zeros(5, 500)
    errors[1, 480] = 0.3
    errors[1, 481:] = 0.02
    assert judge(errors, has_router=True) == "ok"
    assert judge(errors).startswith("OFF")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pissa", "larger vocabulary", "new tokens"])
def test_forms_that_change_the_base(llama, tmp_path, form):
    base, _ = llama
    [adapter] = save_special_forms(tmp_path, base, [form]).values()
    assert compare(base, adapter, right_answer(base, adapter)).verdict == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["gptq-4", "fp8-static", "nf4-double", "ct-w4-actorder", "mxfp4"])
def test_quantized_checkpoints_need_no_other_library(tmp_path, form):
    if form == "mxfp4":
        quantized, plain = save_mxfp4(save_family(tmp_path, "gpt_oss"), tmp_path)
    else:
        quantized, plain = quantize_model(save_family(tmp_path, "qwen3_moe"), tmp_path, form)
    [adapter] = save_expert_forms(tmp_path, plain, ["everything"]).values()
    found = compare(quantized, adapter, right_answer(plain, adapter))
    assert found.verdict == "ok" and found.largest < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("gpt_oss", {"quantization": "fp8"}),
        ("deepseek_v3", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    ],
)
def test_the_noise_includes_what_the_flags_round(tmp_path, family, settings):
    base = save_family(tmp_path, family)
    answer = Local(base, **settings).generate(TOKENS, max_tokens=0, prompt_logprobs=0)
    logprobs = [entry.value for entry in answer.outputs[0].prompt_logprobs]
    found = compare(base, None, logprobs, **settings)
    assert found.difference > 0.01
    assert found.noise == pytest.approx(found.difference, rel=0.35)


def test_an_adapter_that_peft_reads_in_part_is_not_compared(llama, tmp_path):
    base, _ = llama
    adapter = save_adapter(tmp_path, base, target_modules=["q_proj"])
    head = "base_model.model.model.unembed_tokens"  # Tinker's name, which the engine knows
    tensors = {key: tensor.clone() for key, tensor in load_file(adapter / WEIGHTS).items()}
    tensors[f"{head}.lora_A.weight"] = torch.ones(8, 64)
    tensors[f"{head}.lora_B.weight"] = torch.ones(300, 8)
    save_file(tensors, adapter / WEIGHTS)
    with pytest.raises(AdapterError, match=r"PEFT would ignore its .*unembed_tokens"):
        compare(base, adapter, right_answer(base))


@pytest.mark.parametrize("adapter_is_nested", [False, True])
def test_an_adapter_of_the_other_class_is_compared(tmp_path, adapter_is_nested):
    text = save_model(tmp_path / "text", "mistral")
    adapter = save_adapter(tmp_path / "adapter", text, target_modules=["q_proj", "down_proj"])
    answer = right_answer(text, adapter)
    if adapter_is_nested:
        tensors = load_file(adapter / WEIGHTS)
        nested = {k.replace(".layers.", ".language_model.layers."): v for k, v in tensors.items()}
        save_file({key: tensor.clone() for key, tensor in nested.items()}, adapter / WEIGHTS)
        base = text
    else:
        base = tmp_path / "multimodal"
        decoder = Oracle(text).model
        tower = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16}
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2}
        config = Mistral3Config(
            vision_config=tower, text_config=decoder.config.to_dict(), tie_word_embeddings=False
        )
        whole = Mistral3ForConditionalGeneration(config)
        whole.model.language_model.load_state_dict(decoder.model.state_dict())
        whole.lm_head.load_state_dict(decoder.lm_head.state_dict())
        whole.save_pretrained(base)
    found = compare(base, adapter, answer)
    assert found.verdict == "ok" and found.largest < 1e-4 and found.effect > 0.05


@pytest.mark.parametrize("step", ["load_adapter", "forward"])
def test_a_failure_of_peft_is_one_line_and_nothing_else_is_printed(llama, monkeypatch, capfd, step):
    def fail(*args, **kwargs):
        raise IndexError("two\nlines")

    base, adapter = llama
    answer = right_answer(base)
    monkeypatch.setattr(PeftModel, step, fail)
    monkeypatch.setattr(PeftModelForCausalLM, step, fail)
    capfd.readouterr()
    with pytest.raises(AdapterError, match=r"^PEFT cannot (load|run) it: IndexError: two lines$"):
        compare(base, adapter, answer)
    assert capfd.readouterr() == ("", "")
