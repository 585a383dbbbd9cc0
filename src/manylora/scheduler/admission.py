"""Decides which waiting request starts next, and whether there is space for it.

Requests start in the fair queue's order, with three exceptions. One whose adapter has to be fetched
is passed until that has arrived, and so is one that waits for a shared prefix. And while long
prompts fill every step, a short one may overtake.

An adapter is named by its *digest*, the hash of its content, and a *mix* is several adapters on one
request. The *pool* is the device's pages, for KV and adapters. An adapter is *cached* if it is
there or in the host cache, and is otherwise *fetched* from its source. With data-parallel
attention, each *DP group* of ranks has its own pool and sequences.

`limits.tokens` is a step's token budget in each DP group. `limits.rank_tokens` bounds the sum of
the LoRA ranks of a step's tokens, since the LoRA kernels' scratch has that size.
"""

from collections.abc import Iterator
from itertools import islice

from manylora.scheduler.cache.adapter_residency import AdapterResidency
from manylora.scheduler.cache.kv_cache_manager import KVCacheManager
from manylora.scheduler.cache.prefix_lookup import CachedPrefix
from manylora.scheduler.fair_queue import FairQueue
from manylora.scheduler.sequence import Sequence
from manylora.scheduler.shared_prefixes import waits_for_prefix
from manylora.spec.plan import Limits

_PREFETCH_REQUESTS = 8  # so many waiting requests have their adapters loaded ahead
_OVERTAKE_REQUESTS = 32  # a short prompt is looked for among so many waiting requests
_GROWTH_TOKENS = 64  # admission leaves each running sequence the pages for so many more tokens
_DECODE_WEIGHT = 256  # in choosing a DP group, a running sequence counts as so many prompt tokens
_PATIENCE_STEPS = 8  # the least that an adapter with no running request waits before it preempts


class BatchLoad:
    """What the running sequences ask of the coming steps. It is made anew for each plan."""

    def __init__(self, limits: Limits, kv_cache: KVCacheManager) -> None:
        self._limits = limits
        self._kv_cache = kv_cache
        self.pending: list[int] = []  # for each sequence, the tokens that are left to compute
        self.rank = 0  # the sum of their LoRA ranks
        # For each DP group: the pages that its sequences will soon need, and how busy it is.
        self.reserved_pages = [0] * len(kv_cache.pools)
        self.work = [0] * len(kv_cache.pools)

    def add(self, sequence: Sequence) -> None:
        pending = sequence.num_pending
        self.pending.append(pending)
        self.rank += sequence.rank
        self.work[sequence.dp_group] += _DECODE_WEIGHT + pending
        soon = min(sequence.num_tokens + _GROWTH_TOKENS, sequence.max_length - 1)
        step_tokens = min(pending + 1, self._limits.tokens)
        pages = self._kv_cache.pages_to_reach(sequence, soon, step_tokens)
        self.reserved_pages[sequence.dp_group] += pages

    @property
    def fills_a_step(self) -> bool:
        """Whether a further prompt would only hold pages while it waits for its turn."""
        return sum(self.pending) >= self._limits.tokens * len(self.work)

    @property
    def has_long_prompt(self) -> bool:
        return max(self.pending, default=0) > self._limits.tokens

    def is_short(self, tokens: int) -> bool:
        """Whether a prompt would at once get some of the half of a step that short ones share.

        Prompts of up to twice its length count against it. So each overtaker is much shorter than
        the last, and the request at the head of the queue is not held up for long.
        """
        rivals = sum(pending for pending in self.pending if 1 < pending < 2 * tokens)
        return rivals < self._limits.tokens // 2


class Admission:
    """Reads the scheduler's queue and running sequences. Only the scheduler changes those."""

    def __init__(
        self,
        limits: Limits,
        waiting: FairQueue,
        running: dict[int, Sequence],
        kv_cache: KVCacheManager,
        adapters: AdapterResidency,
    ) -> None:
        self._limits = limits
        self._waiting = waiting
        self._running = running
        self._kv_cache = kv_cache
        self._adapters = adapters
        self._shut_out_steps = 0  # plans in a row in which a starving request could not start

    def batch_load(self) -> BatchLoad:
        load = BatchLoad(self._limits, self._kv_cache)
        for sequence in self._running.values():
            load.add(sequence)
        return load

    # Whether a request can ever run

    def longest_sequence(self, sequence: Sequence) -> int:
        """The tokens whose KV fits the pool if this request runs alone, beside its adapters.

        The scheduler shortens the request's answer to this, so that it can always finish.
        """
        pages = self._adapters.pages_left_for_kv(sequence.digests)
        return self._kv_cache.longest_sequence(pages, step_tokens=sequence.needed_step_tokens)

    def refusal(self, sequence: Sequence) -> str | None:
        """Why a request can never run, or None."""
        longest = self.longest_sequence(sequence)
        if sequence.num_tokens > longest:
            return (
                f"the prompt has {sequence.num_tokens} tokens, but the pool has room for {longest} "
                "beside its adapters. Shorten the prompt, or raise --pool-size."
            )
        known = self._adapters.footprints
        footprints = [known[digest] for digest in sequence.digests if digest in known]
        if sum(footprint.pages for footprint in footprints) > self._adapters.host.size:
            return "the adapters of this mix do not fit the host cache. Raise --host-cache."
        rank = sum(footprint.rank for footprint in footprints)
        if rank > self._limits.rank_tokens:
            return f"the ranks of this mix add up to more than {self._limits.rank_tokens}."
        return self._image_refusal(sequence, rank)

    def _image_refusal(self, sequence: Sequence, rank: int) -> str | None:
        """Why no step can hold one of the request's images that must be computed whole, or None.

        An image must be if its tokens attend to each other in both directions. An activated LoRA
        applies only from `adapters_from` on, so its `rank` does not count for earlier images.
        """
        limits = self._limits
        invocation = sequence.request.adapters_from
        for image in sequence.whole_images:
            whole = f"this model computes an image's {len(image)} tokens in one step"
            if len(image) > limits.tokens:
                return (
                    f"{whole}, but a step holds {limits.tokens}. Raise --max-num-batched-tokens to "
                    f"at least {sequence.needed_step_tokens}."
                )
            if image.start < invocation < image.stop:
                return f"{whole}, but the activated LoRA's invocation starts among them."
            if image.start >= invocation and len(image) * rank > limits.rank_tokens:
                return (
                    f"{whole}, but at a LoRA rank of {rank} a step holds "
                    f"{limits.rank_tokens // rank}. Raise --max-num-batched-tokens."
                )
        return None

    # Which request is next

    def ready_requests(self) -> Iterator[Sequence]:
        """The waiting requests whose adapters are cached, in order. The others' are fetched.

        A mix that can never run is yielded too, so that it is refused and not fetched for ever.
        """
        # Only one mix fetches, or two could take turns at evicting each other's members.
        mix_is_fetching = False
        for sequence in self._waiting:
            is_mix = len(sequence.digests) > 1
            if all(map(self._adapters.is_cached, sequence.digests)):
                if not waits_for_prefix(sequence, self._running.values(), self._kv_cache):
                    yield sequence
            elif not is_mix:
                self._adapters.fetch(sequence.digests)
            elif self.refusal(sequence) is not None:
                yield sequence
            elif not mix_is_fetching:
                self._adapters.fetch(sequence.digests)
                mix_is_fetching = True

    def short_request(self, head: Sequence, load: BatchLoad) -> Sequence | None:
        """A request that may start although the running prompts fill the step already."""
        if not load.has_long_prompt:
            return None  # the running prompts will be done within two steps
        # A later turn of a chat is long, but mostly cached. Looking that up means hashing the
        # prompt, so it is done for the head of the queue alone.
        cached = max(prefix.tokens for prefix in self._find_prefixes(head))
        if load.is_short(head.num_tokens - cached):
            return head
        for sequence in islice(self.ready_requests(), _OVERTAKE_REQUESTS):
            # A priority only orders the requests of one tenant.
            is_other_tenant = sequence.request.tenant != head.request.tenant
            may_pass = is_other_tenant or sequence.request.priority == head.request.priority
            if may_pass and load.is_short(sequence.num_tokens):
                return sequence
        return None

    # Whether there is space for it

    def find_place(self, sequence: Sequence, load: BatchLoad) -> CachedPrefix | None:
        """Choose the DP group in which a request starts, and return its cached prefix there.

        Returns None if the request does not fit beside those that run.
        """
        # Decoding sequences may take half of the LoRA kernels' scratch. The other half is kept for
        # prompts, which would otherwise crawl.
        rank = sum(self._adapters.footprints[digest].rank for digest in sequence.digests)
        if self._running and sequence.digests and load.rank + rank > self._limits.rank_tokens // 2:
            return None
        adapter_pages = sum(map(self._adapters.pages_to_hold, sequence.digests))
        if adapter_pages > self._adapters.pool.available:
            return None

        # Beside others, a sliding window needs the pages for whole chunks as well. A lone request
        # makes do with the least, and computes smaller chunks if pages are scarce.
        step_tokens = self._limits.tokens if self._running else sequence.needed_step_tokens
        fitting = []
        for prefix in self._find_prefixes(sequence):
            kv_pages = self._kv_cache.pages_to_start(sequence, prefix, step_tokens)
            needed = kv_pages + adapter_pages + load.reserved_pages[prefix.dp_group]
            if needed <= self._kv_cache.pools[prefix.dp_group].available:
                fitting.append(prefix)
        if not fitting:
            return None
        self._shut_out_steps = 0
        # Choose the group that is least busy, counting the tokens that its cache would spare.
        return min(fitting, key=lambda prefix: load.work[prefix.dp_group] - prefix.tokens)

    def choose_victim(self, blocked: Sequence) -> Sequence | None:
        """Note that a request could not start, and name a sequence to preempt for it if one is due.

        A flood of long answers would otherwise shut out another tenant or adapter until they end.
        The one with the most requests gives up its youngest: the sooner, the larger its part.
        """
        if not self._waiting.is_shut_out(blocked):
            self._shut_out_steps = 0
            return None
        self._shut_out_steps += 1
        if self._shut_out_steps <= _PATIENCE_STEPS or not self._running:
            return None
        victim, flood = self._waiting.flood(blocked, self._running.values())
        is_due = self._shut_out_steps * flood > _PATIENCE_STEPS * len(self._running)
        if victim is not None and flood > 1 and is_due and not victim.ended:
            return victim
        return None

    def prefetch_adapters(self) -> None:
        """Load the adapters of the next few requests, if that leaves them the pages to start."""
        if not self._running or not self._waiting:
            return
        sequences_per_pool = len(self._running) // len(self._kv_cache.pools)
        growth_pages = sequences_per_pool * self._kv_cache.kv_pages(_GROWTH_TOKENS)
        spare_pages = self._adapters.pool.available - growth_pages
        for sequence in islice(self._waiting, _PREFETCH_REQUESTS):
            spare_pages -= self._kv_cache.kv_pages(sequence.num_tokens) + self._kv_cache.state_pages
            if len(sequence.digests) == 1:
                self._adapters.fetch(sequence.digests)
            for digest in filter(self._adapters.is_cached, sequence.digests):
                spare_pages -= self._adapters.pages_to_hold(digest)
                if spare_pages < 0:
                    return
                # Holding it starts the load, or makes it the last to be evicted.
                block = self._adapters.hold(digest)
                self._adapters.pool.release(block)

    def _find_prefixes(self, sequence: Sequence) -> list[CachedPrefix]:
        dp_groups = range(len(self._kv_cache.pools))
        return [self._kv_cache.find_prefix(sequence, dp_group) for dp_group in dp_groups]
