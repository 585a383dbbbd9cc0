"""Classifier and embedding adapters as PEFT saves them, and what PEFT makes of a prompt."""

import json
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

TOLERANCE = 1e-4
_CLASSES = {
    "SEQ_CLS": AutoModelForSequenceClassification,
    "TOKEN_CLS": AutoModelForTokenClassification,
    "FEATURE_EXTRACTION": AutoModel,
}


def make_peft_with_head(base, task, labels=2, seed=0, added=0, **config):
    """All that trains is random. The vocabulary has `added` tokens more."""
    torch.manual_seed(seed)
    model = _CLASSES[task].from_pretrained(base, dtype=torch.float32, num_labels=labels)
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    config = {"r": 8, "lora_alpha": 8, "target_modules": "all-linear"} | config
    model = get_peft_model(model, LoraConfig(task_type=task, **config))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_magnitude" not in name:
            gain = 0.3 if "lora_B" in name else 1
            parameter.data.normal_(0, gain * parameter.shape[-1] ** -0.5)
    return model.eval()


def save_with_head(folder, base, task, labels=2, seed=0, **config):
    make_peft_with_head(base, task, labels, seed, **config).save_pretrained(folder)
    return Path(folder)


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


class HeadOracle:
    """Gives a classifier's logits, or else every token's final hidden state."""

    def __init__(self, base, adapter=None, labels=2, added=0, **config):
        task = "FEATURE_EXTRACTION"
        if adapter:
            task = json.loads(Path(adapter, "adapter_config.json").read_text())["task_type"]
        model = _CLASSES[task].from_pretrained(
            base, dtype=torch.float32, num_labels=labels, **config
        )
        if added:
            model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
        if adapter:
            model = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        self.model = model.eval()

    @torch.inference_mode()
    def __call__(self, tokens):
        return self.model(input_ids=torch.tensor([tokens]), use_cache=False)[0][0]


def pooled(answer, width):
    """The vectors in the one output of an engine's answer: [vectors, width]."""
    [output] = answer.outputs
    assert output.failure is None and output.token is None and output.finish == "length"
    return torch.tensor(np.frombuffer(output.pooled, np.float32)).view(-1, width)


def assert_close(found, expected):
    found = torch.as_tensor(found, dtype=torch.float32)
    torch.testing.assert_close(found, torch.as_tensor(expected), atol=TOLERANCE, rtol=0)


def describe_modules(folder, *modules, pooling=None, dense=None, model=None, transformer=None):
    """Write sentence-transformers' files into a folder. `modules` follow Transformer and Pooling.

    `dense` is the Dense module's config, whose random tensors are returned.
    """
    names = ["Transformer", "Pooling", *modules]
    listed = [
        {"path": f"{index}_{name}" if index else "", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(names)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", pooling or {"pooling_mode": "mean"})
    write_json(folder / "config_sentence_transformers.json", model or {})
    write_json(folder / "sentence_bert_config.json", transformer or {})
    if "Dense" not in modules:
        return None
    write_json(folder / "2_Dense/config.json", dense or {})
    torch.manual_seed(0)
    tensors = {"linear.weight": torch.randn(24, 64) / 8, "linear.bias": torch.randn(24) / 4}
    save_file(tensors, folder / "2_Dense/model.safetensors")
    return tensors


def add_head(adapter, hidden, task="SEQ_CLS", labels=3):
    """Make a classifier of any family's chat adapter, and return its matrix."""
    config = json.loads((adapter / "adapter_config.json").read_text())
    write_json(adapter / "adapter_config.json", config | {"task_type": task})
    matrix = torch.randn(labels, hidden, generator=torch.Generator().manual_seed(labels)) / 8
    path = adapter / "adapter_model.safetensors"
    save_file(load_file(path) | {"base_model.model.score.weight": matrix}, path)
    return matrix
