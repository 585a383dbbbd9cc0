"""Experts and nested text models are found by one name, however they were saved."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from manylora.checkpoint.files import Checkpoint
from manylora.models.registry import parse_config, read_model
from manylora.ops.quantized import FP8, Quantized
from manylora.spec.errors import ModelError
from manylora.spec.model.names import TensorNames
from manylora.spec.model.quantization import parse_quantization
from manylora.spec.model.shards import Run
from tests.models.test_sparse_and_nested import CONFIGS
from tests.support.quantized import quantize_model
from tests.support.zoo import save_family

MLP = "model.layers.1.mlp"
COMMON_NAMES = TensorNames()


def names_of(model):
    return parse_config(CONFIGS[model]).names


def whole(checkpoint, module, shape):
    return checkpoint.matrix(module, tuple(shape), *map(Run.whole, shape))


def written(folder, tensors, quantization=None, names=COMMON_NAMES):
    save_file(tensors, folder / "model.safetensors")
    return Checkpoint(folder, quantization and parse_quantization(quantization), names=names)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "granitemoe", "deepseek_v3"])
@pytest.mark.parametrize("as_published", [True, False])
def test_experts_are_those_of_transformers(name, as_published, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_family(tmp_path, name))
    model.save_pretrained(tmp_path, save_original_format=as_published)
    checkpoint, layer = Checkpoint.of(read_model(tmp_path), tmp_path), model.model.layers[1]
    block = getattr(layer, "mlp", None) or layer.block_sparse_moe
    expected = {"gate": (getattr(block, "gate", None) or block.router).weight}
    for index in range(1, len(block.experts.down_proj)):
        matrices = *block.experts.gate_up_proj[index].chunk(2), block.experts.down_proj[index]
        for module, matrix in zip(("gate", "up", "down"), matrices, strict=True):
            expected[f"experts.{index}.{module}_proj"] = matrix
    for module, matrix in expected.items():
        assert torch.equal(whole(checkpoint, f"{MLP}.{module}", matrix.shape), matrix)
    assert len([each for each in checkpoint.unread() if f"{MLP}.experts" in each]) == 3
    checkpoint.skip(f"{MLP}.experts.0")
    assert not [each for each in checkpoint.unread() if f"{MLP}.experts" in each]
    assert f"{MLP[:-3]}input_layernorm.weight" in checkpoint.unread()


@pytest.mark.parametrize("form", ["fp8-small-blocks", "gptq-dynamic", "awq", "ct-mixed", "nf4"])
def test_quantized_experts_under_mixtrals_names(form, tmp_path):
    folder, plain = quantize_model(save_family(tmp_path, "mixtral"), tmp_path, form)
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace("down_proj", "w2"))
    model = read_model(folder)
    checkpoint, canonical = Checkpoint.of(model, folder), model.names.canonical
    for key, matrix in load_file(plain / "model.safetensors").items():
        if ".experts." in key:
            found = whole(checkpoint, canonical(key).removesuffix(".weight"), matrix.shape)
            torch.testing.assert_close(found.dequantize(), matrix)
    assert not [each for each in checkpoint.unread() if ".experts." in each]


def test_stacked_fp8_experts(tmp_path):
    codes, scales = torch.randn(2, 64, 32).to(FP8), torch.rand(2, 4, 2)
    name, config = f"{MLP}.experts.gate_up_proj", {"quant_method": "fp8"}
    tensors = {name: codes, f"{name}_scale_inv": scales}
    checkpoint = written(tmp_path, tensors, config | {"weight_block_size": [16, 16]})
    expected = codes[1, 32:].float() * torch.kron(scales[1, 2:], torch.ones(16, 16))
    found = whole(checkpoint, f"{MLP}.experts.1.up_proj", (32, 32))
    torch.testing.assert_close(found.dequantize(), expected)
    checkpoint = written(tmp_path, tensors, config | {"weight_block_size": [20, 16]})
    with pytest.raises(ModelError, match="span gate_proj and up_proj"):
        whole(checkpoint, f"{MLP}.experts.1.up_proj", (32, 32))


@pytest.mark.parametrize("module", [f"{MLP}.gate", "model.visual.blocks.0.mlp.up_proj"])
def test_routers_and_towers_are_never_quantized(module, tmp_path):
    codes = torch.randn(8, 32).to(FP8)
    tensors = {f"{module}.weight": codes, f"{module}.weight_scale": torch.tensor(2.0)}
    found = whole(written(tmp_path, tensors, {"quant_method": "fp8"}), module, (8, 32))
    assert torch.equal(found, codes.float() * 2)

    other = f"{MLP}.experts.0.up_proj"
    written(tmp_path, {f"{x}.weight": codes.float() for x in (module, other)})
    converting = Checkpoint(
        tmp_path, read_model(save_family(tmp_path, "mixtral"), "fp8").quantization
    )
    assert torch.equal(whole(converting, module, (8, 32)), codes.float())
    assert isinstance(whole(converting, other, (8, 32)), Quantized)


@pytest.mark.parametrize(
    ("saved", "name"),
    [
        ("model.language_model.layers.0.mlp.up_proj", "model.layers.0.mlp.up_proj"),
        ("language_model.model.embed_tokens", "model.embed_tokens"),
        ("model.language_model.model.norm", "model.norm"),
        ("language_model.lm_head", "lm_head"),
        ("model.text_model.norm", "model.norm"),
        ("visual.merger.mlp.0", "model.visual.merger.mlp.0"),
    ],
)
def test_prefixes(saved, name, tmp_path):
    names = names_of("Qwen2.5-VL-3B")
    checkpoint = written(tmp_path, {f"{saved}.weight": torch.arange(3.0)}, names=names)
    assert checkpoint.read(f"{name}.weight", (3,)).tolist() == [0, 1, 2]
    with pytest.raises(ModelError, match="one tensor twice"):
        written(tmp_path, {f"{x}.weight": torch.ones(3) for x in (saved, name)}, names=names)


def test_only_gemmas_tower_and_deepseeks_extra_layer_go_unused(tmp_path):
    def unread(model, names):
        tensors = {f"{name}.weight": torch.ones(1) for name in names}
        return written(tmp_path, tensors, names=names_of(model)).unread()

    tower, other = ["vision_tower.x", "multi_modal_projector.x"], "model.layers.61.mlp.gate"
    extra_layer = ["model.layers.6.eh_proj", "model.layers.6.mlp.gate"]
    assert unread("Gemma-3-1B", [*tower, other]) == [f"{other}.weight"]
    assert unread("DeepSeek-V3", [*extra_layer, other]) == [f"{other}.weight"]
    assert len(unread("Qwen3-30B-A3B", [*tower, *extra_layer])) == 4
