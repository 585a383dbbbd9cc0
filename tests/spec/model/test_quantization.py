"""What a `quantization_config` and --quantization are taken to mean, and what is refused."""

import json

import pytest

from manylora.models.registry import read_model
from manylora.spec.errors import ModelError
from manylora.spec.model.quantization import Scheme, parse_quantization
from tests.support.quantized import FORMATS, describe

GPTQ, AWQ, FP8, NF4 = (describe(FORMATS[x]) for x in ("gptq-4", "awq", "fp8-block", "nf4"))
UP = "model.layers.1.mlp.up_proj"


def compressed(name, part=None, **changes):
    config = describe(FORMATS[name])
    group = config["config_groups"]["group_0"]
    (group[part] if part else group).update(changes)
    return config


def saved(folder, **fields):
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
    config = dict.fromkeys(sizes, 8) | {"model_type": "llama", "num_hidden_layers": 2}
    config["head_dim"] = 16
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "quark"}, "'quark' is not supported, only 'fp8'"),
        ({"quant_algo": "NVFP4"}, "NVIDIA ModelOpt .quant_algo 'NVFP4'"),
        ({"algorithm": "other"}, "quant_method None"),
        ("awq", "wrong kind"),
        (GPTQ | {"bits": 3}, "bits 3 is not supported, only 4, 8"),
        (GPTQ | {"dynamic": {"+:.*up": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "wrong kind"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"group_size": 0}, "0 is no size"),
        (GPTQ | {"group_size": "128"}, "'128' is no size"),
        (AWQ | {"version": "GEMV"}, "'gemv'"),
        (AWQ | {"bits": 8}, "bits 8"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"group_size": None}, "has no 'group_size'"),
        (FP8 | {"fmt": "e5m2"}, "'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, "wrong kind"),
        (NF4 | {"load_in_4bit": False, "load_in_8bit": True}, "LLM.int8"),
        (compressed("ct-w8", format="int-quantized"), "'int-quantized'"),
        (compressed("ct-w4", format="nvfp4-pack-quantized"), "nvfp4"),
        (compressed("ct-w4", format="marlin-24"), "marlin-24"),
        (compressed("ct-w4", input_activations={"type": "int"}), "input_activations"),
        (compressed("ct-w4", "weights", num_bits=3), "num_bits 3 for weights"),
        (compressed("ct-w4", "weights", strategy="tensor_group"), "'tensor_group'"),
        (compressed("ct-w4", targets=["Embedding"]), "Embedding"),
        (compressed("ct-w4") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (compressed("ct-w4") | {"transform_config": {"config_groups": {"u": {}}}}, "transform"),
        (compressed("ct-fp8-channel", "input_activations", type="int"), "'int' for input_act"),
        (compressed("ct-fp8-channel", "weights", symmetric=False), "symmetric False"),
        (compressed("ct-fp8-static", "input_activations", strategy="channel"), "static input"),
        (compressed("ct-fp8-static", output_activations={"num_bits": 8}), "output_activations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        read_model(saved(tmp_path, quantization_config=config))


@pytest.mark.parametrize(
    ("file", "content", "scheme"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": -1}, Scheme("gptq", 4, (1, 0))),
        (
            "quantize_config.json",
            {"bits": 8, "group_size": 128, "desc_act": True, "sym": False},
            Scheme("gptq", 8, (1, 128), symmetric=False, shuffled=True),
        ),
        (
            "quant_config.json",
            {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"},
            Scheme("awq", 4, (1, 128), symmetric=False),
        ),
    ],
)
def test_older_files_beside_the_config(tmp_path, file, content, scheme):
    (tmp_path / file).write_text(json.dumps(content), encoding="utf-8-sig")
    assert read_model(saved(tmp_path)).quantization.scheme(UP) == scheme
    assert read_model(saved(tmp_path, quantization_config=FP8)).quantization.method == "fp8"


def test_a_name_wins_over_a_pattern_and_that_over_the_class():
    groups = {
        target: compressed("ct-w4", "weights", group_size=size)["config_groups"]["group_0"]
        | {"targets": [target]}
        for target, size in (("Linear", 16), ("re:.*mlp", 32), (UP, 64))
    }
    found = parse_quantization(compressed("ct-w4") | {"config_groups": groups})
    modules = "lm_head", "model.layers.0.mlp.up_proj", UP
    assert [found.scheme(module).block[1] for module in modules] == [16, 32, 64]


def test_the_first_override_counts():
    dynamic = {r"+:.*\.1\.": {"bits": 8}, ".*up_proj": {"group_size": 64}, "-:.*k_proj": {}}
    found = parse_quantization(GPTQ | {"dynamic": dynamic})
    assert found.scheme(UP) == Scheme("gptq", 8, (1, 32))
    assert found.scheme(UP.replace("1", "0")) == Scheme("gptq", 4, (1, 64))
    assert found.covers(UP) and not found.covers("model.layers.0.self_attn.k_proj")


def test_the_option_converts_or_names_the_checkpoints_own_format(tmp_path):
    assert read_model(saved(tmp_path)).quantization is None
    assert read_model(tmp_path, "fp8").quantization.converted
    with pytest.raises(ModelError, match=r"'awq', but this checkpoint is not quantized"):
        read_model(tmp_path, "awq")
    assert not read_model(saved(tmp_path, quantization_config=FP8), "fp8").quantization.converted
    assert read_model(saved(tmp_path, quantization_config=AWQ), "awq") == read_model(tmp_path)
    with pytest.raises(ModelError, match=r"'fp8', but .* quantized already, as 'awq'"):
        read_model(tmp_path, "fp8")
