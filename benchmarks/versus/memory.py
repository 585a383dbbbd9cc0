"""Estimates the GPU memory of servers, to find those that can start at the same time.

A start takes longer than most rows, and hardly uses the GPU. Servers that fit together can
therefore start at once, and are then measured one at a time while the others idle.
"""

import math

from benchmarks import ceiling
from benchmarks.versus.files import ModelFiles
from benchmarks.versus.rows import Row
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import ROUTED
from manylora.spec.model.sites import model_sites

GIB = 2**30
_KV_MARGIN = 1.25  # for blocks that are partly filled; vLLM's hold 528 tokens on Qwen3.5
_SPARE_CACHE_BYTES = 2 * GIB
_WORKING_BYTES = 6 * GIB  # CUDA's context, graphs, activations, logits and quantization scales
_USABLE_SHARE = 0.95


def cache_bytes(rows: list[Row], files: ModelFiles) -> int:
    """Memory for KV and adapters with which none of the rows has to preempt or evict."""

    def needed(row: Row) -> float:
        workload = row.workload
        sequence = ceiling.cache_bytes(files.spec, workload.input_len + workload.output_len)
        ranks = sum(workload.rank(index) for index in row.adapters().values())
        return _KV_MARGIN * row.sequences * sequence + files.adapter_bytes(ranks)

    return math.ceil(max(map(needed, rows))) + _SPARE_CACHE_BYTES


def server_bytes(rows: list[Row], files: ModelFiles) -> int:
    return _weight_bytes(files.spec) + cache_bytes(rows, files) + _WORKING_BYTES


def fitting_together(sizes: list[int], gpu_bytes: int) -> list[list[int]]:
    """Group the indices of servers of these sizes. Each joins the first group with room for it."""
    groups: list[list[int]] = []
    for index, size in enumerate(sizes):
        for group in groups:
            if size + sum(sizes[member] for member in group) <= _USABLE_SHARE * gpu_bytes:
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def _weight_bytes(model: ModelSpec) -> int:
    total = 2.0 * model.vocab * model.hidden * ceiling.VALUE_BYTES  # the embedding and the head
    for roles in model_sites(model).layers:
        shapes = {part.module: part.shape for site in roles.values() for part in site.slices}
        for module, shape in shapes.items():
            copies = model.experts.count if ROUTED in module else 1
            total += copies * math.prod(shape) * ceiling.bytes_per_weight(model, module)
    return math.ceil(total)
