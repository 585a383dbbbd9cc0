"""GLM's two families with experts. Their blocks are older families', so a few forms will do."""

from copy import deepcopy

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from manylora.models.registry import parse_config
from manylora.spec.errors import ModelError
from tests.support.checks import assert_matches, prompt
from tests.support.local import Local
from tests.support.quantized import quantize_model
from tests.support.remote import engines
from tests.support.tiny import Oracle, save_adapter, save_model
from tests.support.zoo import MORE_FAMILIES, save_expert_forms, save_special_forms

CONFIGS = {
    "glm4_moe": {
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "moe_intermediate_size": 48,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 2.5,
    },
    "glm4_moe_lite": MORE_FAMILIES["deepseek_v3"]
    | {
        "v_head_dim": 40,
        "n_group": 1,
        "topk_group": 1,
        "mlp_layer_types": ["sparse", "dense", "sparse"],
    },
}
families = pytest.mark.parametrize("family", CONFIGS)


def save_base(folder, family):
    return save_model(folder / "base", family, **deepcopy(CONFIGS[family]))


@families
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mixed_batch_in_chunks(family, device, tmp_path):
    base = save_base(tmp_path, family)
    paths = save_expert_forms(tmp_path, base, ["everything"])
    paths |= save_special_forms(tmp_path, base, ["norms"])
    oracles = {name: Oracle(base, path) for name, path in paths.items()}
    plain = Oracle(base)

    # Published checkpoints end in a layer that predicts further tokens.
    tensors = load_file(base / "model.safetensors")
    for module in ("eh_proj", "shared_head.head", "mlp.experts.0.up_proj"):
        tensors[f"model.layers.9.{module}.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, tmp_path / "extended")
    (tmp_path / "extended").replace(base / "model.safetensors")

    local = Local(base, device=device, pages=1024, max_num_batched_tokens=23, max_num_seqs=8)
    answers = {name: local.submit(prompt(60), local.load(path)) for name, path in paths.items()}
    of_base = local.submit(prompt(60))
    local.run()
    assert_matches(of_base, plain)
    for name, answer in answers.items():
        assert_matches(answer, oracles[name], unlike=plain)


@pytest.mark.slow
@families
def test_preempted_sequences_go_on_the_same(family, tmp_path):
    base = save_base(tmp_path, family)
    path = save_adapter(tmp_path / "a", base, r=2, target_modules=["kv_b_proj", "v_proj", "o_proj"])
    local = Local(base, pages=28, max_num_batched_tokens=24)
    digest = local.load(path)
    answers = [local.submit(prompt(length), digest, max_tokens=130) for length in (5, 20, 33)]
    local.run()
    assert local.engine.stats().preemptions
    oracle = Oracle(base, path)
    for answer in answers:
        assert len(answer.tokens) == 130
        assert_matches(answer, oracle, unlike=Oracle(base))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form", "whole_experts"),
    [
        ("glm4_moe", "awq", False),
        ("glm4_moe", "ct-w4", True),
        ("glm4_moe_lite", "fp8-block", False),
    ],
)
def test_quantized_over_two_ranks(family, form, whole_experts, tmp_path):
    quantized, plain = quantize_model(save_base(tmp_path, family), tmp_path, form)
    [path] = save_expert_forms(tmp_path, plain, ["everything"]).values()
    with engines(quantized, tp=2, enable_expert_parallel=whole_experts) as remote:
        answer = remote.finish(remote.submit(prompt(60), remote.load(path)))
    assert_matches(answer, Oracle(plain, path), Oracle(plain))


@families
def test_a_silent_config_has_the_defaults_of_transformers(family):
    defaults = AutoConfig.for_model(family, head_dim=64).to_dict()
    sizes = ("vocab", "hidden", "intermediate", "moe_intermediate")
    keys = ["model_type", "num_hidden_layers", "num_attention_heads", "n_routed_experts"]
    silent = {key: defaults[key] for key in (*keys, *(f"{name}_size" for name in sizes))}
    assert parse_config(silent | {"head_dim": 64}) == parse_config(defaults)


def test_the_form_in_which_glm_4_7_flash_is_published():
    config = AutoConfig.for_model("glm4_moe_lite").to_dict()
    del config["mlp_layer_types"], config["rope_parameters"]
    config |= {"rope_theta": 1000000, "rope_scaling": None, "partial_rotary_factor": 1.0}
    config |= {"topk_method": "noaux_tc", "first_k_dense_replace": 1}
    model = parse_config(config | {"architectures": ["Glm4MoeLiteForCausalLM"]})
    assert model.expert_layers == list(range(1, 47))
    assert model.rope.frequencies[16] == pytest.approx(1e-3)
    with pytest.raises(ModelError, match="mlp_layer_types must say"):
        parse_config(config | {"mlp_layer_types": ["dense"]})
