"""Tiny random models and adapters, saved by transformers and PEFT, which are also the oracle."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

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
            parameter.data.normal_(1, 0.2)
        else:
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def save_adapter(folder, base, seed=0, strength=0.3, **config):
    """An adapter whose terms are about `strength` times the base's at PEFT's default scale."""
    torch.manual_seed(seed)
    config = {"r": 8, "target_modules": "all-linear"} | config
    config.setdefault("lora_alpha", config["r"])
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **config))
    for name, parameter in model.named_parameters():
        if "lora_embedding_A" in name:
            parameter.data.normal_(0, model.config.hidden_size**-0.5)
        elif "lora_" in name:
            gain = 1 if "lora_A" in name else strength
            parameter.data.normal_(0, gain * parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    return Path(folder)


class Oracle:
    def __init__(self, base, adapter=None, dtype=torch.float32, device="cpu"):
        model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
        self.model = (PeftModel.from_pretrained(model, adapter) if adapter else model).to(device)
        self.model.eval()

    @torch.inference_mode()
    def distributions(self, tokens):
        """Row i holds the log-probabilities of the token after `tokens[i]`."""
        ids = torch.tensor([tokens], device=self.model.device)
        return self.model(input_ids=ids, use_cache=False).logits[0].float().log_softmax(-1).cpu()

    def score(self, tokens):
        """The log-probability of each token from the second on."""
        return self.distributions(tokens)[range(len(tokens) - 1), tokens[1:]]
