"""What `--model-impl` chooses: one of our own families, or transformers' code for any decoder.

transformers' models take seconds to import, so `transformers_impl` is imported only when chosen.

A *traced* model is one that runs transformers' code, with our ops put in. A *chunk* is the tokens
of one sequence in one step, and the *pool* is the paged memory of the KV cache.
"""

import logging
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from manylora.models.interface import TextModel
from manylora.models.registry import read_model
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.runner.batches import BatchBuilder, in_row_order
from manylora.runner.graph_keys import GraphKeys
from manylora.spec.cache import blocks_for
from manylora.spec.model import ModelSpec
from manylora.spec.plan import Chunk, Limits
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")
# The self-check's prompts. Each step has a chunk of both: one token of the first, as in decoding,
# and several of the second. The second is longer than a block.
_PROMPT_LENGTHS = (4, 28)
_CHUNK_SIZES = (1, 7)


def read_spec(settings: Settings, folder: Path) -> ModelSpec:
    """Read the spec of the model in a folder, without touching any weights."""
    if settings.model_impl != "transformers":
        return read_model(folder, settings.quantization)
    from manylora.transformers_impl.tracing import trace_model

    return trace_model(folder)


def load_transformers_model(
    settings: Settings, spec: ModelSpec, folder: Path, ops: Backend
) -> tuple[TextModel, bool]:
    """Load a traced model and check it. Also returns whether it will run under CUDA graphs."""
    from manylora.transformers_impl.decoder import TransformersDecoder
    from manylora.transformers_impl.loading import load_untouched
    from manylora.transformers_impl.self_check import SelfCheck, waits_for_gpu

    assert spec.traced is not None
    config = ops.config
    dummy = settings.load_format == "dummy"
    model = load_untouched(spec, folder, config.device, config.dtype, dummy)
    prompts = _test_prompts(spec.vocab, config.limits)
    # The check records the model's own results first, since the decoder replaces its layers.
    check = SelfCheck(model, spec.traced, prompts)
    decoder = TransformersDecoder(model, spec, ops)

    on_gpu = config.device.type == "cuda"
    keys = GraphKeys(config.limits, padded=on_gpu)
    batches = BatchBuilder(ops)
    check.compare(decoder, _test_steps(ops, keys, batches, prompts))
    logger.info("with our ops put in, %s matches transformers on a test prompt", spec.family)

    if on_gpu and settings.graphs:
        empty_batch = batches.for_step(keys.fit(1, has_prefill=False, adapters=[]), [])
        if waits_for_gpu(decoder, empty_batch):
            logger.warning(
                "transformers' code for %s waits for the GPU within a step, so it runs without "
                "CUDA graphs, which is slow",
                spec.family,
            )
            return decoder, False
    return decoder, settings.graphs


def _test_prompts(vocab: int, limits: Limits) -> list[list[int]]:
    """Two random prompts for the self-check, or one if only one sequence can run.

    Their ids come from the vocabulary's second quarter, to keep clear of special tokens.
    """
    rng = random.Random(0)
    ordinary = range(vocab // 4, vocab // 2 + 1)
    lengths = _PROMPT_LENGTHS[-limits.sequences :]
    return [rng.choices(ordinary, k=min(length, limits.length)) for length in lengths]


def _test_steps(
    ops: Backend, keys: GraphKeys, batches: BatchBuilder, prompts: list[list[int]]
) -> Iterator[tuple[Batch, list[int]]]:
    """Yield the batch of each step, and for its rows their tokens' indices in the joined prompts.

    This gives the back end a small pool, which stays until the real one is attached.
    """
    config = ops.config
    groups = config.layout.groups
    blocks = blocks_for(max(_PROMPT_LENGTHS))
    pages = np.arange(len(prompts) * blocks * config.layout.tables, dtype=np.int32)
    pool_shape = (len(pages), config.layout.page_bytes)
    ops.pool.attach(torch.zeros(pool_shape, dtype=torch.uint8, device=config.device))
    # For each cache group, [prompt, block, page of the block].
    group_ends = np.cumsum([group.pages_per_block for group in groups])
    group_pages = np.split(pages.reshape(len(prompts), blocks, -1), group_ends[:-1], axis=2)

    longest_chunk = config.limits.tokens - len(prompts) + 1
    sizes = [min(size, longest_chunk) for size in _CHUNK_SIZES[-len(prompts) :]]
    for step in range(max(_PROMPT_LENGTHS)):
        chunks = []
        for slot, (prompt, size) in enumerate(zip(prompts, sizes, strict=True)):
            start = step * size
            tables = tuple(
                of_group[slot, group.first_block(start) :].tobytes()
                for group, of_group in zip(groups, group_pages, strict=True)
            )
            if tokens := prompt[start : start + size]:
                chunks.append(Chunk(slot, start, len(tokens), tokens, tables))
        if not chunks:
            return
        chunks = in_row_order(chunks)
        indices: list[int] = []
        for chunk in chunks:
            first = sum(map(len, prompts[: chunk.slot])) + chunk.start
            indices += range(first, first + chunk.count)
        key = keys.fit(len(indices), has_prefill=chunks[-1].count > 1, adapters=[])
        yield batches.for_step(key, chunks), indices
