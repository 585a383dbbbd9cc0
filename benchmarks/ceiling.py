"""The most tokens a second that one stream could make, if reading memory were all that it did.

The *ceiling* is the device's copy speed over the bytes that one token reads. Those are the weights
that it passes, its adapter, its KV cache and its recurrent state. Norms and biases are too small to
count. A *site* is one linear layer, and its *slices* are the checkpoint's modules that it fuses.
"""

import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch

from manylora.bench.workload import Workload
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import ROUTED, ROUTER
from manylora.spec.model.sites import model_sites

VALUE_BYTES = 2  # bfloat16: unquantized weights, adapters and the KV cache
_STATE_BYTES = 4  # a recurrent state is in float32
_COPY_BYTES = {"cuda": 2**30, "cpu": 2**26}  # several times the largest cache
_COPIES = 20


@cache
def copy_speed(device_kind: str) -> float:
    """The bytes a second that a large copy moves, counting both its reads and its writes.

    Call it first before any engine starts, since that takes all of a GPU's memory. It is measured
    in a process of its own, which leaves nothing on the device.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_time_copies, torch.device(device_kind)).result()


def _time_copies(device: torch.device) -> float:
    source = torch.zeros(_COPY_BYTES[device.type], dtype=torch.uint8, device=device)
    target = source.clone()
    target[0].item()  # waits for the device
    began = time.perf_counter()
    for _ in range(_COPIES):
        target.copy_(source)
    target[0].item()
    return 2 * source.nbytes * _COPIES / (time.perf_counter() - began)


def bytes_per_token(model: ModelSpec, workload: Workload) -> float:
    """What a token in the middle of the workload's answer reads."""
    context = workload.input_len + workload.output_len // 2
    return _weight_bytes(model, workload) + cache_bytes(model, context)


def _weight_bytes(model: ModelSpec, workload: Workload) -> float:
    rank = workload.rank(0) if workload.adapters else 0
    total: float = model.vocab * model.hidden * VALUE_BYTES  # the LM head
    for roles in model_sites(model).layers:
        # Two slices can name one module, which is then read once.
        shapes = {part.module: part.shape for site in roles.values() for part in site.slices}
        for module, shape in shapes.items():
            is_routed = ROUTED in module
            module_bytes = math.prod(shape) * bytes_per_weight(model, module)
            is_adapted = workload.routed_experts if is_routed else not module.endswith(ROUTER)
            if is_adapted:
                module_bytes += rank * sum(shape) * VALUE_BYTES
            copies = model.experts.per_token if is_routed else 1
            total += copies * module_bytes
    return total


def bytes_per_weight(model: ModelSpec, module: str) -> float:
    """A quantized weight's scales are left out, which makes the ceiling a little higher."""
    quantization = model.quantization
    if quantization and quantization.covers(module) and quantization.scheme(module):
        return quantization.scheme(module).bits / 8
    return VALUE_BYTES


def cache_bytes(model: ModelSpec, context: int) -> int:
    """The KV and the recurrent state of one sequence of so many tokens."""
    total = 0
    for attention in model.attentions.values():
        cache = attention.cache
        tokens = min(context, cache.window or context)
        total += tokens * cache.planes * cache.kv_heads * cache.head_dim * VALUE_BYTES
    one_rank = model_sites(model).shard
    for layer in model.layers:
        if layer.recurrent:
            words = sum(kind.pieces * kind.words for kind in layer.recurrent.state(one_rank))
            total += words * _STATE_BYTES
    return total
