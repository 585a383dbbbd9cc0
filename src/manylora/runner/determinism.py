"""Refuses `--deterministic` where some op's result can depend on the other rows of its step."""

import torch

from manylora.spec.errors import ModelError
from manylora.spec.model import LatentAttentionSpec, ModelSpec
from manylora.spec.settings import Settings


def check_can_be_deterministic(settings: Settings, model: ModelSpec, device: torch.device) -> None:
    layers = model.layers
    long_after = model.rope.long_after
    # Past that length, LongRoPE computes all earlier tokens again with other frequencies.
    may_switch_rope = (
        long_after is not None and (settings.max_model_len or model.context) > long_after
    )
    obstacles = {
        f"on {device.type}": device.type not in ("cpu", "cuda"),
        "with --tp": settings.tp > 1,
        "with --kv-cache-dtype fp8": settings.kv_cache_dtype == "fp8",
        "with --model-impl transformers": model.traced is not None,
        "for a model with recurrent layers": any(layer.recurrent for layer in layers),
        "for a model with latent attention": any(
            isinstance(layer.attention, LatentAttentionSpec) for layer in layers
        ),
        "for a model with per-layer embeddings": model.per_layer_embeddings is not None,
        f"for LongRoPE, unless --max-model-len is at most {long_after}": may_switch_rope,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ModelError(f"--deterministic cannot hold {obstacle}.")
