"""Tiny random models and adapters, saved by transformers and PEFT, which are also the oracle."""

import json
import re
import shutil
import tempfile
from itertools import chain
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.experts import WEIGHTS, fold_experts

NEW_EMBEDDINGS = "new_embeddings.safetensors"
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


def save_model(folder, family="llama", seed=0, shard_size="1GB", **config):
    """Norms and biases are random too, so that dropping one shows."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | config))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            adds_one = family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
            parameter.data.normal_(0 if adds_one and "linear_attn" not in name else 1, 0.2)
        elif name.endswith(("router.scale", "per_expert_scale")):
            parameter.data.normal_(1, 0.2)
            parameter.data *= len(parameter) ** 0.5 if name.endswith("router.scale") else 1
        elif name.endswith("A_log"):  # so that some heads of a state remember a whole prompt
            parameter.data.copy_(torch.linspace(-5, 1, len(parameter)))
        else:
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.2)
        if family.startswith("gemma4") and ".k_norm." in name:  # nothing else scales its scores
            parameter.data *= len(parameter) ** -0.5
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 0.9)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def make_peft(base, seed=0, strength=0.3, added=0, retrained=(), **config):
    """A PEFT model whose terms are about `strength` times the base's at PEFT's default scale.

    Its vocabulary has `added` tokens more, or fewer. The `retrained` rows of the embedding and the
    head are changed in place, as by a trainer that unfreezes them.
    """
    torch.manual_seed(seed)
    config = {"r": 8, "target_modules": "all-linear"} | config
    config.setdefault("lora_alpha", config["r"])
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if model.config.model_type == "nemotron_h":
        config = _for_nemotron(config)
    text_config = model.config.get_text_config()
    vocab, unit = text_config.vocab_size, text_config.hidden_size**-0.5
    if added:
        model.resize_token_embeddings(vocab + added, mean_resizing=False)
    if rows := [*retrained, *range(vocab, vocab + added)]:
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            end.weight.data[rows] = unit * torch.randn(len(rows), model.config.hidden_size)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **config))
    from_base = config.get("init_lora_weights") in ("pissa", "olora")
    for name, parameter in model.named_parameters():
        values = parameter.data
        if "lora_magnitude" in name:
            values *= 1 + strength * torch.randn_like(values)
        elif "lora_embedding_A" in name or "trainable_tokens_delta" in name:
            values.normal_(0, unit)
        elif "lora_" in name and values.ndim == 1:
            values.normal_(0, strength)
        elif "lora_" in name and not from_base:
            gain = 1 if "lora_A" in name else strength
            values.normal_(0, gain * parameter.shape[-1] ** -0.5)
        elif parameter.requires_grad:  # these start from the base, and training moves them
            values += strength * values.square().mean().sqrt() * torch.randn_like(values)
    return model


def _for_nemotron(config):
    """Its embedding has another name, and PEFT refuses to target Mamba-2's out_proj there."""

    def renamed(name):
        return "embeddings" if name == "embed_tokens" else name

    config = config | {"exclude_modules": ["out_proj"]}
    for field in ("target_modules", "modules_to_save"):
        if isinstance(config.get(field), list):
            config[field] = [renamed(name) for name in config[field]]
    if isinstance(tokens := config.get("trainable_token_indices"), dict):
        config["trainable_token_indices"] = {renamed(name): ids for name, ids in tokens.items()}
    return config


def save_adapter(folder, base, seed=0, strength=0.3, embeddings="auto", **config):
    """`embeddings` is PEFT's save_embedding_layers, or "apart" for new_embeddings.safetensors."""
    model = make_peft(base, seed, strength, **config)
    model.save_pretrained(folder, save_embedding_layers=embeddings != "apart" and embeddings)
    if embeddings == "apart":
        ends = {"input": model.get_input_embeddings(), "output": model.get_output_embeddings()}
        new = {f"{x}_embeddings": end.weight[-config["added"] :].clone() for x, end in ends.items()}
        save_file(new, Path(folder, NEW_EMBEDDINGS))
    return Path(folder)


def _resize(model, adapter):
    """What a user of PEFT has to do before loading an adapter with another vocabulary."""
    vocab = model.config.get_text_config().vocab_size
    if (path := Path(adapter, NEW_EMBEDDINGS)).exists():
        new = load_file(path)
        model.resize_token_embeddings(vocab + len(new["input_embeddings"]), mean_resizing=False)
        model.get_input_embeddings().weight.data[vocab:] = new["input_embeddings"]
        model.get_output_embeddings().weight.data[vocab:] = new["output_embeddings"]
        return
    tokens = json.loads(Path(adapter, "adapter_config.json").read_text()).get(
        "trainable_token_indices"
    )
    tokens = [*chain(*tokens.values())] if isinstance(tokens, dict) else tokens or []
    size = max(vocab, max(tokens, default=0) + 1)
    for key, tensor in (
        load_file(path) if (path := Path(adapter, WEIGHTS)).exists() else {}
    ).items():
        if re.search(r"(lm_head|embed_tokens|\.embeddings)\.(.*\.)?weight$", key):
            size = size if "lora_A" in key else len(tensor)
    if size != vocab:
        model.resize_token_embeddings(size, mean_resizing=False)


def _adapted(model, adapter):
    if (rest := fold_experts(model, adapter)) is None:
        return PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(adapter, "adapter_config.json"), folder)
        save_file(rest, Path(folder, WEIGHTS))
        return PeftModel.from_pretrained(model, folder, torch_device="cpu") if rest else model


class Oracle:
    def __init__(self, base, adapter=None, dtype=torch.float32, device="cpu"):
        model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
        if getattr(model.config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # transformers 5.17's SDPA leaves out the cap
        if adapter:
            _resize(model, adapter)
            model = _adapted(model, adapter)
        self.model = model.to(device).eval()

    @torch.inference_mode()
    def distributions(self, tokens):
        """Row i holds the log-probabilities of the token after `tokens[i]`."""
        ids = torch.tensor([tokens], device=self.model.device)
        return self.model(input_ids=ids, use_cache=False).logits[0].float().log_softmax(-1).cpu()

    def score(self, tokens):
        """The log-probability of each token from the second on."""
        return self.distributions(tokens)[range(len(tokens) - 1), tokens[1:]]
