"""Small models whose heads have real sizes, and the engine's options, for tests on a GPU."""

import torch

from tests.support.tiny import Oracle
from tests.support.zoo import save_family

SIZES = {"vocab_size": 9000, "intermediate_size": 1408, "num_hidden_layers": 3}
REAL_HEADS = {
    "llama": {"hidden_size": 1024, "num_attention_heads": 8},
    "llama-3": {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3},
    "mistral": {"hidden_size": 512, "sliding_window": 150},
    "qwen2": {"hidden_size": 896, "num_attention_heads": 14},
    "qwen3-yarn": {"hidden_size": 384, "head_dim": 128},
    "phi3-partial": {"hidden_size": 384, "num_key_value_heads": 4},
    "qwen3_moe": {"hidden_size": 512, "head_dim": 128, "moe_intermediate_size": 256},
    "deepseek_v3": {
        "hidden_size": 512,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "gpt_oss": {"hidden_size": 576, "head_dim": 64, "num_attention_heads": 16},  # in MXFP4
    "gemma4_text": {
        "hidden_size": 640,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 9000,
        "final_logit_softcapping": 30.0,
    },
    "gemma4_text-experts": {
        "hidden_size": 704,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "head_dim": 256,
        "global_head_dim": 512,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
    },
    "nemotron_h-experts": {
        "hidden_size": 448,
        "head_dim": 128,
        "n_groups": 2,
        "mamba_num_heads": 8,
        "mamba_head_dim": 80,
        "ssm_state_size": 128,
        "moe_intermediate_size": 320,
        "moe_shared_expert_intermediate_size": 640,
    },
    "qwen3_5_text": {
        "hidden_size": 512,
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gemma3_text": {"hidden_size": 640, "head_dim": 256, "num_hidden_layers": 2},
}
GPU = {"device": "cuda", "max_num_batched_tokens": 256, "max_num_seqs": 32, "pages": 4096}


def save_real(folder, family):
    """Its weights are rounded to bfloat16, as a real checkpoint's are."""
    base = save_family(folder, family, **SIZES | REAL_HEADS[family] | {"shard_size": "20MB"})
    Oracle(base, dtype=torch.bfloat16).model.float().save_pretrained(base, max_shard_size="20MB")
    return base
