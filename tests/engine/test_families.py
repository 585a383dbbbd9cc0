"""Families with experts, latent attention or four norms give PEFT's answer, in every form."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.bench.generated import AdapterMaker
from manylora.models.registry import read_model
from manylora.ops.quantized import Quantized
from tests.engine.test_forms import SMALLEST
from tests.support.checks import TOLERANCE, assert_matches, error, prompt
from tests.support.local import Local
from tests.support.quantized import quantize_model
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import (
    ACTIVATED,
    FORMS,
    INVOCATION,
    MORE_FAMILIES,
    SPECIAL_FORMS,
    is_latent,
    save_expert_forms,
    save_family,
    save_special_forms,
)

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
slow = pytest.mark.slow
QUICK = {
    "qwen3_moe-128": ["stacked", "expert 100", "router"],
    "granitemoe": ["everything", "per expert, uneven", "one expert"],
    "deepseek_v3": ["everything", "attention and per expert", "shared", "kv_b_proj"],
    "gemma3_text": [],
}
LATENT_TARGETS = ["q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]


def without_experts(model, config):
    """A form of the dense families on a sparse one, where more than plain LoRA has no place."""
    if not model.experts:
        return config
    targets = config.get("target_modules", ["q_proj", "k_proj", "v_proj", "o_proj"])
    own = [x for x in targets if not x.startswith(("gate", "up", "down"))]
    if is_latent(model) and {"q_proj", "k_proj", "v_proj"} & set(own):
        own += LATENT_TARGETS
    # Before 0.22, PEFT took any name that ends in down_proj for the routed experts'.
    if model.experts.shared and not peft.__version__.startswith("0.21."):
        own += [f"shared_experts.{x}" for x in targets if x == "down_proj"]
    return config | {"target_modules": own}


def dense_forms(folder, base):
    model = read_model(base)
    forms = FORMS | {name: form(model) for name, form in SPECIAL_FORMS.items()}
    if is_latent(model):
        forms["latent norms"] = {"modules_to_save": ["q_a_layernorm", "kv_a_layernorm"]}
    forms = {name: without_experts(model, x) for name, x in forms.items() if x is not None}
    forms["all-linear, as PEFT expands it"] = {}
    return {
        name: save_adapter(folder / f"dense-{seed}", base, seed, **config)
        for seed, (name, config) in enumerate(forms.items())
    }


def run_together(base, paths, reference=None, budgets=(1024, 23), **settings):
    """All in one batch, whole and in chunks, and then from the cache."""
    reference = reference or base
    oracles = {name: Oracle(reference, path) for name, path in (paths | {None: None}).items()}
    tokens = prompt(120, vocab=SMALLEST)  # so many that each expert gets some
    scores = {name: oracle.score(tokens) for name, oracle in oracles.items()}
    for budget in budgets:
        local = Local(base, pages=4096, host_pages=4096, max_num_batched_tokens=budget, **settings)
        digests = {name: local.load(path) for name, path in paths.items()} | {None: None}
        for lengths in ((1, 40), (40,)):
            answers = [
                (name, local.submit(prompt(length, vocab=SMALLEST), digest, max_tokens=6))
                for length in lengths
                for name, digest in digests.items()
            ]
            local.run()
            for name, answer in answers:
                assert_matches(answer, oracles[name])
        assert {answer.outputs[0].cached_tokens for _, answer in answers} == {32}
        scored = {
            name: local.submit(tokens, digest, max_tokens=0, prompt_logprobs=0)
            for name, digest in digests.items()
        }
        local.run()
        for name, answer in scored.items():
            found = torch.tensor([entry.value for entry in answer.outputs[0].prompt_logprobs])
            assert (found - scores[name]).abs().max() < TOLERANCE, name
            assert not name or (found - scores[None]).abs().max() > 20 * TOLERANCE, name


@pytest.mark.parametrize("family", QUICK)
def test_a_few_forms(family, tmp_path):
    base = save_family(tmp_path, family)
    paths = save_expert_forms(tmp_path, base, QUICK[family])
    paths = paths or save_special_forms(tmp_path, base, ["norms", "dora on both ends"])
    run_together(base, paths, budgets=[23])


@slow
@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_all_forms(family, tmp_path):
    base = save_family(tmp_path, family)
    run_together(base, save_expert_forms(tmp_path, base) | dense_forms(tmp_path, base))


@pytest.mark.parametrize(
    "family", [x if x == "deepseek_v2" else pytest.param(x, marks=slow) for x in MORE_FAMILIES]
)
def test_activated_lora(family, tmp_path):
    base = save_family(tmp_path, family)
    path = save_adapter(tmp_path / "a", base, **without_experts(read_model(base), ACTIVATED))
    local, tokens = Local(base, max_num_batched_tokens=13), prompt(37) + INVOCATION + prompt(20)
    answer = local.generate(tokens, local.load(path), adapters_from=37)
    assert_matches(answer, Oracle(base, path), unlike=Oracle(base))


@pytest.mark.parametrize(
    ("form", "family"),
    [
        ("gptq-4", "mixtral"),
        ("fp8-small-blocks", "deepseek_v3"),
        *(
            pytest.param(form, family, marks=slow)
            for form in ("fp8-block", "fp8-static", "awq", "ct-w4", "gptq-4-desc-act", "nf4")
            for family in ("qwen3_moe", "deepseek_v2")
        ),
    ],
)
def test_quantized_experts(form, family, tmp_path):
    quantized, plain = quantize_model(save_family(tmp_path, family), tmp_path, form)
    paths = save_expert_forms(tmp_path, plain, ["everything", "one expert"])
    run_together(quantized, paths, plain, budgets=[23])


def test_converting_to_fp8_spares_the_router(tmp_path):
    base = save_family(tmp_path, "deepseek_v2")
    [path] = save_expert_forms(tmp_path, base, ["everything"]).values()
    local, weights = Local(base, quantization="fp8"), load_file(base / "model.safetensors")
    answer = local.generate(prompt(21), local.load(path))
    assert error(answer, Oracle(base, path)) > 0.01
    weights |= {k: Quantized.as_fp8(w).dequantize() for k, w in weights.items() if "_proj" in k}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert_matches(answer, Oracle(base, path))


def test_a_mix_of_adapters_on_experts(tmp_path):
    base = save_family(tmp_path, "deepseek_v3")
    paths = save_expert_forms(tmp_path, base, ["everything", "one expert"])
    local, (everything, one) = Local(base), paths.values()
    answer = local.generate(prompt(30), {local.load(everything): 1.0, local.load(one): 0.5})
    oracle = Oracle(base, everything)
    halved = json.loads((one / "adapter_config.json").read_text()) | {"lora_alpha": 8}
    (one / "adapter_config.json").write_text(json.dumps(halved))
    Oracle(base, one).model.save_pretrained(tmp_path / "merged")
    assert_matches(answer, Oracle(tmp_path / "merged", everything), unlike=oracle)


def test_gemma_with_a_tower_is_its_text_model(tmp_path):
    text = save_family(tmp_path, "gemma3_text")
    config, weights = (
        json.loads((text / "config.json").read_text()),
        load_file(text / "model.safetensors"),
    )
    weights = {f"language_model.{key}": tensor for key, tensor in weights.items()}
    weights["vision_tower.vision_model.post_layernorm.weight"] = weights[min(weights)].clone()
    (whole := tmp_path / "whole").mkdir()
    (whole / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": config}))
    save_file(weights, whole / "model.safetensors")
    assert_matches(Local(whole).generate(prompt(30)), Oracle(text))


def test_a_window_serves_a_prompt_four_times_the_pool(tmp_path):
    base = save_family(tmp_path, "mistral", max_position_embeddings=1024)
    path = save_adapter(tmp_path / "a", base, r=2, target_modules=["v_proj", "down_proj"])
    local, oracle = Local(base, pages=8, max_num_batched_tokens=48), Oracle(base, path)
    assert local.info.max_model_len == 1024
    digest, tokens = local.load(path), prompt(4 * local.info.pool_tokens + 5)
    first, again = (local.generate(tokens, digest) for _ in range(2))
    assert_matches(first, oracle, unlike=Oracle(base))
    assert_matches(again, oracle)
    assert again.outputs[0].cached_tokens == len(tokens) - 5


def test_local_and_global_layers_share_a_small_pool(tmp_path):
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    base = save_family(tmp_path, "gemma3_text", num_hidden_layers=4, layer_types=kinds)
    local, oracle = Local(base, pages=32, max_num_batched_tokens=24), Oracle(base)
    assert local.info.max_model_len > local.info.pool_tokens
    answers = [local.submit(prompt(length), max_tokens=90) for length in (30, 47, 140)]
    local.run()
    assert local.engine.stats().preemptions
    for answer in answers:
        assert len(answer.tokens) == 90
        assert_matches(answer, oracle)


def test_generated_adapters_on_made_up_weights(tmp_path):
    local = Local(save_family(tmp_path, "qwen3_moe"), load_format="dummy")
    adapter = AdapterMaker(local.model, "float32").make("a", 8)
    assert adapter.modules["model.layers.1.mlp.experts.down_proj"].ranks == (8,) * 6
    base, adapted = (local.generate(prompt(9), x).logprobs for x in (None, local.load(adapter)))
    assert adapted.isfinite().all() and (base - adapted).abs().max() > 0.01
