"""Chooses what the user has left open: the dtype, a step's limits, the pool and the context.

The *pool* is the paged device memory that the KV cache, recurrent layers' states and adapters
share.
"""

import logging

import torch

from manylora.runner.runner import Runner
from manylora.runner.warmup import measure_pool_bytes
from manylora.spec.cache import MOST_STATES, blocks_for, longest_sequence
from manylora.spec.errors import ModelError
from manylora.spec.model import ModelSpec
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import MAX_POOL_BYTES, PageLayout
from manylora.spec.plan import Limits
from manylora.spec.resources import available_memory, total_memory
from manylora.spec.settings import Settings, format_size

logger = logging.getLogger("manylora")

_MAX_CPU_POOL_BYTES = 8 * 2**30  # by default
_MAX_STEP_TOKENS = 2**15  # a kernel's grid has at most 65,535 rows
# The LoRA kernels' scratch holds this rank for every token of a full step. A step whose adapters
# have a higher rank on average holds fewer tokens.
_RANK_PER_TOKEN = 64
_MIN_RANK_TOKENS = 2**16
_ATTENTION_RATIO = 3  # a step's attention may cost so many times the GEMMs of a full step


def choose_dtype(name: str, model: ModelSpec, device: torch.device) -> torch.dtype:
    if name == "float16" and model.overflows_float16:
        logger.warning("%s models are known to overflow in float16; use bfloat16", model.family)
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return getattr(torch, model.gpu_dtype)
    if device.type == "cpu" and model.dtype == "bfloat16":
        from manylora.ops.cpu.linear import has_bfloat16_matmul  # Numba is slow to import

        if has_bfloat16_matmul():
            return torch.bfloat16
    return torch.float32


def step_limits(settings: Settings, model: ModelSpec, device: torch.device) -> Limits:
    if settings.max_model_len and settings.max_model_len > model.context:
        raise ModelError(
            f"max_model_len is {settings.max_model_len}, but the model's context is "
            f"{model.context} tokens."
        )
    on_gpu = device.type == "cuda"
    sequences = settings.max_num_seqs or (256 if on_gpu else 64)
    usual_tokens = max(2048 if on_gpu else 512, sequences + _largest_whole_image(model))
    tokens = settings.max_num_batched_tokens or usual_tokens
    if tokens > _MAX_STEP_TOKENS:
        logger.warning(
            "steps hold %d tokens, which is the limit, and not %d", _MAX_STEP_TOKENS, tokens
        )
        tokens = _MAX_STEP_TOKENS
    return Limits(
        tokens=tokens,
        sequences=min(sequences, tokens),  # each needs a token in every step
        rank_tokens=max(tokens * _RANK_PER_TOKEN, _MIN_RANK_TOKENS),
        length=settings.max_model_len or model.context,
        attended_keys=tokens * _ATTENTION_RATIO * _keys_as_costly_as_weights(model),
    )


def _largest_whole_image(model: ModelSpec) -> int:
    """The most tokens of an image that attends in both directions, and so must fit a step; or 0."""
    vision = model.vision
    if vision is None or not vision.bidirectional:
        return 0
    return vision.tokens(vision.largest_run(model.context))


def _keys_as_costly_as_weights(model: ModelSpec) -> int:
    """The keys, summed over all layers, whose attention costs a token as much as its GEMMs do."""
    weights = 0
    for layer in model_sites(model).layers:
        for site in layer.values():  # a linear layer, whose last bound is its number of outputs
            copies = len(site.experts) if site.experts else 1  # a step of prompts reads all experts
            weights += copies * len(site.inputs) * site.bounds[-1]
    # A key takes one multiplication for each query dimension, and so does its value.
    query_widths = [each.heads * each.head_dim for each in model.attentions.values()]
    mean_width = sum(query_widths) // len(query_widths)
    return max(weights // (2 * mean_width), 1)


def requested_pool_bytes(settings: Settings, layout: PageLayout) -> int | None:
    """The pool's size in bytes if the user has given it, in bytes or in tokens.

    A size in tokens also gets room for the recurrent states that one sequence may need at once.
    """
    if settings.pool_size is None and settings.pool_tokens is not None:
        kv_pages = blocks_for(settings.pool_tokens) * layout.tables
        return (kv_pages + MOST_STATES * layout.state_pages) * layout.page_bytes
    return settings.pool_size


def choose_pool_bytes(settings: Settings, runner: Runner, local_world_size: int) -> int:
    """On a GPU the pool takes what is left. On a CPU, `local_world_size` ranks share a quarter."""
    if runner.on_gpu:
        logger.info("compiling kernels and measuring memory; the first start is the slowest")
        most = measure_pool_bytes(runner)
        default = most
        if settings.memory_fraction:
            free, total = torch.cuda.mem_get_info()
            all_but_the_pool = torch.cuda.memory_reserved() + free - most
            default = min(int(settings.memory_fraction * total) - all_but_the_pool, most)
    else:
        most = total_memory()
        default = min(available_memory() // 4 // local_world_size, _MAX_CPU_POOL_BYTES)
    requested = requested_pool_bytes(settings, runner.ops.config.layout)
    if requested is not None and requested > most:
        raise ModelError(
            f"pool_size is {format_size(requested)}, but the device has room for "
            f"{format_size(max(most, 0))}."
        )
    return max(min(requested or default, MAX_POOL_BYTES), 0)


def choose_max_model_len(
    settings: Settings, model: ModelSpec, layout: PageLayout, pages: int
) -> int:
    """The longest sequence: `max_model_len` if it is set, and otherwise the model's context.

    If the pool is too small for it, the former is refused, and the latter is shortened.
    """
    wanted = settings.max_model_len or model.context
    longest = longest_sequence(layout.groups, pages, layout.state_pages)
    if wanted <= longest:
        return wanted
    # A quarter of the pool is left to the adapters.
    beside_adapters = longest_sequence(layout.groups, pages * 3 // 4, layout.state_pages)
    if settings.max_model_len or beside_adapters == 0:
        raise ModelError(
            f"a pool of {format_size(pages * layout.page_bytes)} holds {longest} tokens, too few "
            f"for sequences of {wanted}. Raise --pool-size, or lower --max-model-len."
        )
    return beside_adapters
