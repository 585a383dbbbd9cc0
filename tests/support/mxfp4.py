"""Gives a tiny gpt-oss random experts in MXFP4, under the names of the published checkpoints."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from manylora.bench.shapes import SHAPES


def save_mxfp4(base, out):
    """The quantized folder inside `out`, and beside it what transformers dequantizes that to."""
    torch.manual_seed(0)
    tensors = {}
    for file in base.glob("model*.safetensors"):
        tensors |= load_file(file)
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        groups = (experts, outputs, inputs // 32)
        unit = 127 - round(torch.tensor(3 * inputs**0.5).log2().item())
        tensors[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(unit - 2, unit + 2, groups, dtype=torch.uint8)
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = SHAPES["gpt-oss-20b"]["quantization_config"]
    quantized, plain = out / "quantized", out / "dequantized"
    quantized.mkdir()
    (quantized / "config.json").write_text(json.dumps(config))
    save_file(tensors, quantized / "model.safetensors", {"format": "pt"})

    loaded = AutoModelForCausalLM.from_pretrained(
        quantized, dtype=torch.float32, quantization_config=Mxfp4Config(dequantize=True)
    )
    del config["quantization_config"]
    plain.mkdir()
    (plain / "config.json").write_text(json.dumps(config))
    weights = {key: tensor.float().contiguous() for key, tensor in loaded.state_dict().items()}
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    return quantized, plain
