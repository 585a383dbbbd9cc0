"""Decides how many tokens of each running sequence a step computes.

A *chunk* is the tokens of one sequence in one step. A sequence's *pending* tokens are those that it
has and that no step has computed yet. An adapter is named by its *digest*, the hash of its content.
"""

from collections.abc import Collection

from manylora.scheduler.cache.adapter_residency import AdapterResidency
from manylora.scheduler.cache.kv_cache_manager import KVCacheManager
from manylora.scheduler.sequence import Sequence
from manylora.scheduler.step_budget import StepBudget
from manylora.spec.plan import Chunk, Limits


def plan_chunks(
    limits: Limits,
    running: Collection[Sequence],
    kv_cache: KVCacheManager,
    adapters: AdapterResidency,
) -> list[Chunk]:
    """Fill a step from the `running` sequences, which are given oldest first."""
    budget = StepBudget(limits, kv_cache.groups, len(kv_cache.pools), len(running))
    decoding = []
    prompts = []
    for sequence in running:
        pending = sequence.num_pending
        has_blocks = sequence.has_next_blocks
        if pending == 0 or not has_blocks or adapters.is_loading(sequence.digests):
            continue
        if pending > 1:
            prompts.append(sequence)
        else:
            decoding.append(sequence)
    # An image whose tokens all see each other cannot be split between chunks. If the oldest prompt
    # has come to one, it gets room before the decoding sequences do. No chunk ends inside one.
    if prompts:
        budget.set_aside_image(prompts[0])
    chunks = []
    for sequence in decoding:
        if budget.take_one_token(sequence):
            chunks.append(_plan_chunk(kv_cache, sequence, sequence.num_computed + 1))
    for sequence, count in budget.share_among(prompts).items():
        if count > 0:
            # A sliding window gets its blocks chunk by chunk, and may get fewer than it wants.
            end = sequence.num_computed + count
            kv_cache.allocate(sequence, end)
            end = sequence.cut_at_or_before(min(end, sequence.num_allocated))
            chunks.append(_plan_chunk(kv_cache, sequence, end))
    return chunks


def _plan_chunk(kv_cache: KVCacheManager, sequence: Sequence, end: int) -> Chunk:
    """Make the chunk that computes a sequence up to `end`, and count those tokens as computed."""
    request = sequence.request
    start = sequence.num_computed
    samples = end == sequence.num_tokens and end < sequence.max_length
    sequence.num_computed = end
    if samples:
        sequence.num_tokens += 1  # the next step may be planned before this token is known
    sequence.steps_in_flight += 1
    is_scored = sequence.prompt_logprobs is not None
    block_tables, state_pages = kv_cache.plan_chunk(sequence, start, end, samples)
    return Chunk(
        slot=sequence.slot,
        start=start,
        count=end - start,
        tokens=sequence.tokens[start:end],
        block_tables=block_tables,
        adapters=sequence.residents if start >= request.adapters_from else (),
        long_rope=sequence.long_rope,
        sample=samples,
        targets=request.prompt[start + 1 : end + 1] if is_scored else [],
        dp_group=sequence.dp_group,
        state_pages=state_pages,
        pooling=request.pooling,
        reports_routes=sequence.routed_until is not None,
    )
