"""From settings to a runner that is ready: choose what was left open, load, measure, capture."""

import logging
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
from torch.distributed import Store

from manylora.checkpoint.files import Checkpoint, RandomTensors
from manylora.layers.builder import Builder
from manylora.models.decoder import Decoder
from manylora.ops.config import BackendConfig
from manylora.ops.selection import make_backend
from manylora.parallel.group import Group
from manylora.runner.images import Images
from manylora.runner.placement import Placement
from manylora.runner.runner import Runner
from manylora.runner.warmup import room_for_pool, warm_up
from manylora.spec.cache import blocks_for, longest_sequence
from manylora.spec.errors import ModelError
from manylora.spec.messages import EngineInfo
from manylora.spec.model import ModelSpec
from manylora.spec.pages import MAX_POOL_BYTES, PageLayout, page_layout
from manylora.spec.plan import Limits
from manylora.spec.resources import available_memory, total_memory
from manylora.spec.settings import Settings, format_size
from manylora.spec.sites import model_sites

logger = logging.getLogger("manylora")
T = TypeVar("T")

_CPU_POOL_BYTES = 8 * 2**30
_MOST_TOKENS = 2**15  # a kernel's grid has at most 65,535 rows
_RANKS_PER_TOKEN = 64  # a step of higher ranks than this on average holds fewer tokens
_LEAST_RANK_TOKENS = 2**16
_ATTENTION_RATIO = 3  # a step's attention may cost so many times the matrix products of a full step


def start_runner(
    settings: Settings,
    model: ModelSpec,
    folder: Path,
    placement: Placement | None = None,
    store: Store | None = None,
) -> tuple[Runner, EngineInfo]:
    """With a `store` in which they meet, all ranks make this call together."""
    placement = placement or Placement.of(settings)
    placement.claim()
    device = placement.device
    dtype = _dtype(settings.dtype, model, device)
    sites, limits = model_sites(model, placement.shard), step_limits(settings, model, device)
    layout = page_layout(model, sites, dtype.itemsize, settings.kv_cache_dtype == "fp8")
    if settings.pool_tokens and not settings.pool_size:
        size = blocks_for(settings.pool_tokens) * layout.tables * layout.page_bytes
        settings = msgspec.structs.replace(settings, pool_size=size)
    if settings.pool_size:  # refuse it before the weights are read
        _length(settings, model, settings.pool_size // layout.page_bytes, layout)
    dummy = settings.load_format == "dummy"
    form = model.quantization
    tensors = RandomTensors(device, dtype, form) if dummy else Checkpoint(folder, form, device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    logger.info("loading a %s model as %s on %s", model.family, _name(dtype), name)
    if form and device.type != "cuda":
        logger.info("this device has no kernels for %s weights; they are dequantized", form.method)
    if placement.shares_gpu:
        logger.warning("ranks that share a GPU use gloo and no CUDA graphs, which is slow")
    try:
        ops = make_backend(
            BackendConfig(sites, layout, limits, device, dtype, settings.emulate_rounding)
        )
        group = Group(placement.shard, store, device, placement.shares_gpu) if store else None
        least = group.all_reduce_min if group else int
        build = Builder(model, tensors, ops, group)
        decoder = Decoder(build, lambda layers: _track(layers, "layers read"))
        images = Images(build, tensors) if model.vision else None
        build.finish()
        runner = Runner(decoder, images, settings.graphs and not placement.shares_gpu)
        pages = (
            least(_pool_bytes(settings, runner, placement.local_world_size)) // layout.page_bytes
        )
        length = _length(settings, model, pages, layout)
        ops.pool.attach(torch.empty(pages, layout.page_bytes, dtype=torch.uint8, device=device))
        for shape in _track(runner.graph_keys.all(), "CUDA graphs captured"):
            runner.capture(shape)
        warm_up(runner)
    except torch.OutOfMemoryError as error:
        raise ModelError(f"the model does not fit in the memory of {name}: {error}") from error
    if length < model.context and not settings.max_model_len:
        logger.warning(
            "the pool cannot hold the model's context of %d tokens, so the longest sequence is %d; "
            "--pool-size and --max-model-len change that",
            model.context, length,
        )  # fmt: skip
    host_bytes = least(settings.host_cache or available_memory() // 2 // placement.local_world_size)
    logger.info(
        "pool: %s, which is %d tokens without adapters; host cache: up to %s",
        format_size(pages * layout.page_bytes), layout.tokens_in(pages), format_size(host_bytes),
    )  # fmt: skip
    return runner, EngineInfo(
        device=str(device),
        device_name=name,
        device_warning=placement.device_warning,
        dtype=_name(dtype),
        max_model_len=length,
        max_num_seqs=limits.sequences,
        max_num_batched_tokens=limits.tokens,
        page_bytes=layout.page_bytes,
        pool_pages=pages,
        pool_tokens=layout.tokens_in(pages),
        host_pages=host_bytes // layout.page_bytes,
    )


def _dtype(name: str, model: ModelSpec, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return getattr(torch, model.gpu_dtype)
    if device.type == "cpu" and model.dtype == "bfloat16":
        from manylora.ops.cpu.linear import has_bfloat16_matmul  # Numba is slow to import

        if has_bfloat16_matmul():
            return torch.bfloat16
    return torch.float32


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def step_limits(settings: Settings, model: ModelSpec, device: torch.device) -> Limits:
    if (settings.max_model_len or 0) > model.context:
        raise ModelError(
            f"max_model_len is {settings.max_model_len}, but the model's context is "
            f"{model.context} tokens."
        )
    tokens, sequences = (2048, 256) if device.type == "cuda" else (512, 64)
    tokens = settings.max_num_batched_tokens or max(tokens, settings.max_num_seqs or 0)
    if tokens > _MOST_TOKENS:
        logger.warning("steps hold %d tokens, which is the limit, and not %d", _MOST_TOKENS, tokens)
        tokens = _MOST_TOKENS
    return Limits(
        tokens=tokens,
        sequences=min(settings.max_num_seqs or sequences, tokens),  # each needs a token a step
        rank_tokens=max(tokens * _RANKS_PER_TOKEN, _LEAST_RANK_TOKENS),
        length=settings.max_model_len or model.context,
        attended_keys=tokens * _ATTENTION_RATIO * _keys_like_weights(model),
    )


def _keys_like_weights(model: ModelSpec) -> int:
    """The keys, over all layers, that cost a token as much to attend to as the weights do."""
    sites = model_sites(model)
    weights = 0
    for site in (site for layer in sites.layers for site in layer.values()):
        copies = len(site.experts) if site.experts else 1  # a step of prompts reads all experts
        weights += copies * len(site.inputs) * site.bounds[-1]
    # Each key takes one multiplication for each query dimension, and so does its value.
    return max(weights // (2 * model.heads * model.head_dim), 1)


def _pool_bytes(settings: Settings, runner: Runner, local_world_size: int) -> int:
    if runner.on_gpu:
        logger.info("compiling kernels and measuring memory; the first start is the slowest")
        room = default = room_for_pool(runner)
        if settings.memory_fraction:
            free, total = torch.cuda.mem_get_info()
            ours = torch.cuda.memory_reserved() + free - room  # but for the pool
            default = min(int(settings.memory_fraction * total) - ours, room)
    else:
        room = total_memory()
        default = min(available_memory() // 4 // local_world_size, _CPU_POOL_BYTES)
    if (settings.pool_size or 0) > room:
        raise ModelError(
            f"pool_size is {format_size(settings.pool_size or 0)}, but the device has room for "
            f"{format_size(max(room, 0))}."
        )
    return max(min(settings.pool_size or default, MAX_POOL_BYTES), 0)


def _length(settings: Settings, model: ModelSpec, pages: int, layout: PageLayout) -> int:
    """The longest sequence. A default that has to be lowered leaves some room for adapters."""
    wanted = settings.max_model_len or model.context
    room = longest_sequence(layout.groups, pages)
    lowered = longest_sequence(layout.groups, pages * 3 // 4)
    if wanted <= room:
        return wanted
    if settings.max_model_len or lowered == 0:
        raise ModelError(
            f"a pool of {format_size(pages * layout.page_bytes)} holds {room} tokens, too few for "
            f"sequences of {wanted}. Raise --pool-size, or lower --max-model-len."
        )
    return lowered


def _track(items: Collection[T], what: str) -> Iterator[T]:
    shown = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - shown > 5:
            shown = time.monotonic()
            logger.info("%d of %d %s", done, len(items), what)
        yield item
