"""LoRA that is saved for each expert, as PEFT did before transformers stacked them.

Today's PEFT reads such a file only if it covers all experts alike, so the oracle adds these terms
to the stacked weights itself.
"""

import json
import re
from itertools import product
from pathlib import Path

import torch
from peft import LoraConfig
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
NAMES = ("gate_proj", "up_proj", "down_proj")
MIXTRAL = ("w1", "w3", "w2")  # the same three, as Mixtral names them
_KEY = re.compile(
    rf"{PREFIX}(model\.layers\.(\d+)\.(?:\w+\.)?experts\.(\d+)\.(\w+))\.lora_A\.weight"
)


def _setting(config, field, default, path):
    """Look a module up in the config's `rank_pattern` or `alpha_pattern`."""
    patterns = config.get(field) or {}
    return patterns.get(get_pattern_key(patterns, path), default)


def add_experts(folder, base, seed, layers, experts, modules=NAMES, strength=1.0, **config):
    """Add random LoRA on these experts to the adapter in `folder`, or make one with `config`."""
    torch.manual_seed(seed)
    model = AutoConfig.from_pretrained(base)
    folder = Path(folder)
    if not (folder / WEIGHTS).exists():
        LoraConfig(task_type="CAUSAL_LM", **config).save_pretrained(folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / WEIGHTS) if (folder / WEIGHTS).exists() else {}
    width = getattr(model, "moe_intermediate_size", model.intermediate_size)
    is_sparse_moe = model.model_type in ("mixtral", "granitemoe", "granitemoehybrid")
    block = "block_sparse_moe" if is_sparse_moe else "mlp"
    if model.model_type == "nemotron_h":  # whose experts have no gate
        block, modules = "mixer", [module for module in modules if module != "gate_proj"]
    names = dict(zip(NAMES, MIXTRAL if model.model_type == "mixtral" else NAMES, strict=True))
    for layer, expert, module in product(layers, experts, modules):
        path = f"model.layers.{layer}.{block}.experts.{expert}.{names[module]}"
        if model.model_type == "gemma4_text":  # whose experts are beside the MLP
            path = path.replace(".mlp.", ".")
        inputs = width if module == "down_proj" else model.hidden_size
        outputs = model.hidden_size if module == "down_proj" else width
        rank = _setting(config, "rank_pattern", config["r"], path)
        tensors[f"{PREFIX}{path}.lora_A.weight"] = torch.randn(rank, inputs) * inputs**-0.5
        tensors[f"{PREFIX}{path}.lora_B.weight"] = torch.randn(outputs, rank) * strength / rank**0.5
    save_file(tensors, folder / WEIGHTS)
    return folder


def fold_experts(model, adapter):
    """Add single experts' terms to the model. Returns the other tensors, or None if it had none."""
    file = Path(adapter, WEIGHTS)
    if not file.exists():
        return None
    config = json.loads(Path(adapter, "adapter_config.json").read_text())
    tensors = load_file(file)
    found = [match for match in map(_KEY.fullmatch, tensors) if match]
    for path, layer, expert, name in (match.groups() for match in found):
        a, b = (tensors.pop(f"{PREFIX}{path}.lora_{x}.weight").float() for x in "AB")
        alpha = _setting(config, "alpha_pattern", config["lora_alpha"], path)
        layer = model.model.layers[int(layer)]
        stacks = next(x for name, x in layer.named_modules() if name.split(".")[-1] == "experts")
        down = stacks.down_proj.data[int(expert)]
        if model.config.model_type == "nemotron_h":
            weights = (None, stacks.up_proj.data[int(expert)], down)
        else:
            gate_up = stacks.gate_up_proj.data[int(expert)]
            weights = (*gate_up.chunk(2), down)
        if model.config.model_type == "gpt_oss":
            weights = (gate_up.T[::2], gate_up.T[1::2], down.T)
        weight = weights[(NAMES + MIXTRAL).index(name) % 3]
        weight += b @ a * alpha / len(a) ** (0.5 if config.get("use_rslora") else 1)
    return tensors if found else None
