"""Plans each step, and takes in its result.

The loop plans step n + 1 while step n still runs on the device, and commits results in the order of
their plans. A sequence that a planned step names is *in flight*. It keeps its pages until that step
is committed, even if it has ended or was preempted meanwhile.

A *chunk* is the tokens of one sequence in one step, and a *slot* is a running sequence's row in the
sampler's state. The *pool* is the device's pages, which the KV cache and adapters share. An adapter
is named by its *digest*, the hash of its content. A *draft* is a token that is guessed to follow a
chunk. A step with drafts is committed before the next is planned.
"""

import random
import time

from manylora.scheduler.admission import Admission
from manylora.scheduler.cache.adapter_residency import AdapterResidency
from manylora.scheduler.cache.host_prefixes import HostPrefixes
from manylora.scheduler.cache.kv_cache_manager import KVCacheManager
from manylora.scheduler.cache.pool import Pool
from manylora.scheduler.cache.prefix_lookup import CachedPrefix
from manylora.scheduler.chunks import plan_chunks
from manylora.scheduler.fair_queue import FairQueue
from manylora.scheduler.sequence import NO_SLOT, Sequence
from manylora.scheduler.speculation.drafter import Drafter
from manylora.spec.cache import CacheGroup
from manylora.spec.messages import Failure, Output, Request
from manylora.spec.plan import Chunk, Limits, Resident, Sample, Start, StepPlan, StepResult
from manylora.spec.sampling import MAX_MASK_IDS

_NOT_FINITE = "the logits are not finite: the model or its adapter overflows in this dtype."
_MASKS_TOO_LARGE = (
    f"the sampling masks of a prompt's answers may hold {MAX_MASK_IDS:,} token ids, and these hold "
    "more. Lower top_k, top_p, max_tokens or n."
)


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        cache_groups: tuple[CacheGroup, ...],
        state_pages: int,
        pool_pages: int,
        host_pages: int,
        long_rope_after: int | None = None,
        prefix_caching: bool = True,
        seed: int | None = None,
        dp_groups: int = 1,
        host_prefixes: bool = False,
    ) -> None:
        """With data-parallel attention, each of the `dp_groups` has a pool of `pool_pages`.

        A sequence of more than `long_rope_after` tokens uses LongRoPE's second frequencies.
        `state_pages` is the size of a sequence's state in recurrent layers, or 0. `host_pages` is
        the size of the host cache, which holds adapters, and with `host_prefixes` also the prefixes
        that the pool evicts. `seed` determines the seeds of requests that bring none.
        """
        self.limits = limits
        self.pools = [Pool(pool_pages) for _ in range(dp_groups)]
        self.kv_cache = KVCacheManager(self.pools, cache_groups, state_pages, prefix_caching)
        self.adapters = AdapterResidency(self.pools, host_pages)
        self.host_prefixes: HostPrefixes | None = None
        if host_prefixes:
            self.host_prefixes = HostPrefixes(limits, self.kv_cache, self.adapters.host)
        self.waiting = FairQueue()
        self.running: dict[int, Sequence] = {}  # by slot, oldest first
        self.open: dict[int, Sequence] = {}  # waiting or running, by request id
        self.preemptions = 0
        self._admission = Admission(
            limits, self.waiting, self.running, self.kv_cache, self.adapters
        )
        self._long_rope_after = limits.length if long_rope_after is None else long_rope_after
        self.drafter = Drafter(limits, self.kv_cache, self._long_rope_after)
        self._seeds = random.Random(seed)
        self._free_slots = list(reversed(range(limits.sequences)))
        self._outputs: list[Output] = []

    # What the loop asks for

    def add(self, request: Request) -> None:
        sequence = Sequence(request, self.limits.length, self._seeds.getrandbits(64))
        self.open[request.id] = sequence
        self.waiting.add(sequence)
        for digest in sequence.digests:
            self.adapters.add_demand(digest)
        self._fit_to_pool(sequence)

    def cancel(self, request_id: int) -> None:
        if request_id in self.open:
            self._end(self.open[request_id])

    def fail(self, sequence: Sequence, failure: Failure) -> None:
        self._outputs.append(Output(sequence.request.id, failure=failure))
        self._end(sequence)

    def fetch_failed(self, digest: str, message: str) -> None:
        """Fail the requests that wait for an evicted adapter whose files cannot be read again."""
        self.adapters.fetch_failed(digest)
        if self.adapters.is_cached(digest):
            return
        affected = [sequence for sequence in self.waiting if digest in sequence.digests]
        for sequence in affected:
            self.fail(sequence, Failure("adapter", message))

    def pause(self, chunk: Chunk) -> None:
        """Keep a chunk of the latest plan from sampling, because its grammar's mask is late.

        The sequence sits out until `paused` is cleared. Its logits are not kept, so it then
        computes its last token again.
        """
        chunk.sample = False
        chunk.drafts = ()
        sequence = self.running[chunk.slot]
        sequence.num_tokens -= 1
        sequence.num_computed -= 1
        sequence.paused = True
        self.kv_cache.roll_back(sequence)

    def plan(self) -> StepPlan:
        self._allocate_next_tokens()
        starts = self._admit()
        self._admission.prefetch_adapters()
        chunks = plan_chunks(self.limits, self.running.values(), self.kv_cache, self.adapters)
        self.drafter.add_drafts(chunks, self.running)
        plan = StepPlan(chunks, starts, self.adapters.take_loads())
        if self.host_prefixes is not None:
            self.host_prefixes.keep_pages_free()
            plan.prefix_copies = self.host_prefixes.take_copies()
        return plan

    def copied(self, name: str) -> None:
        """Note that a copy between the host cache and the pool has ended on every rank.

        The copy of an adapter is named by its digest, and that of a prefix by `HostPrefixes`.
        """
        if self.host_prefixes is None or not self.host_prefixes.copied(name):
            self.adapters.loaded(name)

    def flush(self) -> None:
        """Drop what finished requests have left: their prefixes, and their answers for drafts.

        A client asks for this, for example by resetting the prefix cache.
        """
        for pool in (*self.pools, self.adapters.host):
            pool.drop_prefixes()
        self.drafter.histories.clear()

    def empty_pools(self) -> None:
        """Give up all pages before the engine sleeps. No step and no copy may be under way.

        Running requests are preempted. They and the pinned adapters come back with later plans.
        """
        for sequence in reversed(list(self.running.values())):
            self._preempt(sequence)
        self.adapters.unplace_pins()
        for pool in self.pools:
            for block in list(pool.idle()):
                pool.evict(block)
        assert all(pool.free == pool.size for pool in self.pools)

    def commit(self, plan: StepPlan, result: StepResult) -> None:
        for chunk in plan.chunks:
            sequence = self.running[chunk.slot]
            if not sequence.ended:
                self._advance(sequence, chunk, result)
            sequence.steps_in_flight -= 1
            if sequence.ended or sequence.preempted:
                self._release(sequence)

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    # Keeping the running sequences going

    def _allocate_next_tokens(self) -> None:
        """Give each running sequence the blocks for its smallest chunk, oldest first."""
        for sequence in list(self.running.values()):
            if self._must_switch_rope(sequence):
                # All its keys were rotated by the wrong angles, so it starts over.
                if sequence.is_running and sequence.num_pending > 0:
                    self._preempt(sequence)
            elif not sequence.has_next_blocks:
                self._allocate_or_preempt(sequence)

    def _allocate_or_preempt(self, sequence: Sequence) -> None:
        """Preempt the youngest sequences until this one has its next block, or is itself out."""
        # A request was sized to fit the pool when it was admitted, so the last one running is kept.
        # Adapters pinned since then may have taken its space, and then it is preempted too.
        keep = 0 if self.adapters.pins else 1
        while sequence.is_running and sequence.num_pending > 0:
            if self.kv_cache.allocate(sequence, sequence.num_computed + sequence.smallest_chunk):
                return
            if len(self.running) <= keep or self._pages_return_soon():
                return
            # Sequences of other DP groups take pages of this pool too, through their adapters.
            everyone = list(self.running.values())
            same_pool = [other for other in everyone if other.dp_group == sequence.dp_group]
            candidates = same_pool if len(same_pool) > 1 else everyone
            self.preemptions += 1
            self._preempt(candidates[-1])

    def _pages_return_soon(self) -> bool:
        """Whether committing the step in flight, or the end of a copy, will release pages."""
        if self.host_prefixes is not None and self.host_prefixes.is_restoring:
            return True
        return any(
            sequence.ended or sequence.preempted or self.kv_cache.releases_on_commit(sequence)
            for sequence in self.running.values()
            if sequence.steps_in_flight > 0
        )

    def _must_switch_rope(self, sequence: Sequence) -> bool:
        return sequence.num_tokens > self._long_rope_after and not sequence.long_rope

    # Starting requests

    def _admit(self) -> list[Start]:
        """Start waiting requests until the batch is full."""
        starts: list[Start] = []
        if not self.adapters.place_pins() or not self.waiting:
            return starts
        # A preempted sequence is about to free its pages for whoever needed them.
        if any(sequence.preempted for sequence in self.running.values()):
            return starts
        load = None
        while (head := next(self._admission.ready_requests(), None)) is not None:
            # Check it again: since `add`, its adapters' sizes or new pins may have become known.
            if not self._fit_to_pool(head):
                continue
            if not self._free_slots:
                self._preempt_if_starving(head)
                break
            load = load or self._admission.batch_load()
            sequence = self._admission.short_request(head, load) if load.fills_a_step else head
            if sequence is None:
                break
            if sequence is not head and not self._fit_to_pool(sequence):
                continue
            if self._must_switch_rope(sequence):
                sequence.switch_to_long_rope()
            prefix = self._admission.find_place(sequence, load)
            if prefix is None:
                self._preempt_if_starving(sequence)
                break
            if self.host_prefixes and not self.host_prefixes.prepare(sequence, prefix):
                break
            starts.append(self._start(sequence, prefix))
            load.add(sequence)
        return starts

    def _fit_to_pool(self, sequence: Sequence) -> bool:
        """Shorten a request's answer to what the pool can hold, or fail it and return False."""
        # The last token that is generated needs no KV.
        most_tokens = self._admission.longest_sequence(sequence) + 1
        sequence.max_length = min(sequence.max_length, most_tokens)
        refusal = self._admission.refusal(sequence)
        if refusal is not None:
            self.fail(sequence, Failure("request", refusal))
        return refusal is None

    def _preempt_if_starving(self, blocked: Sequence) -> None:
        """Make room for a request that another tenant or adapter has shut out for too long."""
        victim = self._admission.choose_victim(blocked)
        if victim is not None:
            self.preemptions += 1
            self._preempt(victim)

    def _start(self, sequence: Sequence, prefix: CachedPrefix) -> Start:
        """Give a sequence its cached prefix, its adapters, its further blocks and a slot."""
        self.kv_cache.hold_prefix(sequence, prefix)
        self._hold_adapters(sequence)
        self.kv_cache.allocate_prompt(sequence)
        sequence.slot = self._free_slots.pop()
        self.running[sequence.slot] = sequence
        self.waiting.start(sequence)
        # The queue counts the tokens served to each adapter, also those of running requests.
        self.waiting.charge(sequence, sequence.num_pending)
        if sequence.cached_tokens is None:  # a restart after a preemption is not reported
            sequence.cached_tokens = prefix.tokens
            sequence.queue_seconds = time.monotonic() - sequence.arrival_time
        generated = sequence.tokens[len(sequence.request.prompt) :]
        return Start(sequence.slot, sequence.request, sequence.seed, generated)

    def _hold_adapters(self, sequence: Sequence) -> None:
        # Those that are in the pool are held first, or loading another could evict them.
        order = sorted(sequence.digests, key=lambda digest: self.adapters.pool.find(digest) is None)
        blocks = {digest: self.adapters.hold(digest) for digest in order}
        sequence.adapter_blocks = list(blocks.values())
        sequence.residents = tuple(
            Resident(blocks[digest].pages[0], self.adapters.footprints[digest], weight)
            for digest, weight in sequence.request.adapters
        )
        sequence.rank = sum(resident.footprint.rank for resident in sequence.residents)

    # Taking in results

    def _advance(self, sequence: Sequence, chunk: Chunk, result: StepResult) -> None:
        """Apply one chunk's result to its sequence, and emit an output if there is news."""
        if chunk.slot in result.broken:
            self.kv_cache.withdraw(sequence)
            self.fail(sequence, Failure("generation", _NOT_FINITE))
            return
        end = chunk.start + chunk.count
        samples = result.samples[chunk.slot] if chunk.sample else []
        if chunk.drafts:
            self.drafter.count(chunk, accepted=len(samples) - 1)
        if chunk.draft_state_pages:
            self.kv_cache.keep_drafts(sequence, accepted=max(len(samples) - 1, 0))
        # A chunk that was paused will write its last token again, so that token's KV is not final.
        was_paused = not chunk.sample and end == len(sequence.tokens) and end < sequence.max_length
        self.kv_cache.commit(sequence, chunk.start, end - 1 if was_paused else end)
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += result.scores.get(chunk.slot, ())
        if chunk.slot in result.routes:
            sequence.add_routes(chunk.start, chunk.count, result.routes[chunk.slot])
        if chunk.slot in result.pooled:
            sequence.pooled.append(result.pooled[chunk.slot])

        if samples:
            self._emit(sequence, samples[0])
        elif end == sequence.max_length:  # a request for no new tokens ends with its prompt
            self._emit(sequence, None)
        # Each further sample follows an accepted draft, which is now one more computed token.
        for position, sample in enumerate(samples[1:], end):
            if sequence.ended:
                break
            sequence.num_computed += 1
            sequence.num_tokens += 1
            self.kv_cache.commit(sequence, position, position + 1)
            self._emit(sequence, sample)

    def _emit(self, sequence: Sequence, sample: Sample | None) -> None:
        """Add a new token to its sequence and the outputs, and end the sequence if it is done."""
        request = sequence.request
        output = Output(request.id)
        if len(sequence.tokens) == len(request.prompt):
            output.cached_tokens = sequence.cached_tokens
            output.queued = sequence.queue_seconds
            output.prompt_logprobs = sequence.prompt_logprobs
            sequence.prompt_logprobs = None
            output.pooled = b"".join(sequence.pooled) or None
        if sequence.routed_until is not None:
            output.routes = sequence.take_routes()
        if sample is not None:
            if not sequence.count_mask(sample.sampling_mask):
                self.fail(sequence, Failure("request", _MASKS_TOO_LARGE))
                return
            output.token = sample.token
            output.logprob = sample.logprob
            output.sampling_mask = sample.sampling_mask
            sequence.tokens.append(output.token)
            self.waiting.charge(sequence, 1)
        if output.token in request.end_tokens:
            output.finish = "stop"
        elif len(sequence.tokens) == sequence.max_length:
            output.finish = "length"
        self._outputs.append(output)
        if output.finish is not None:
            self._end(sequence)

    # Ending and preempting

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self.open[sequence.request.id]
        self._release(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        sequence.preempted = True
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        """Take back all that an ended or preempted sequence holds, and queue the latter again.

        While the sequence is in flight this does nothing, and `commit` calls it once more.
        """
        if sequence.steps_in_flight > 0:
            return
        if sequence.is_running:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)
        if sequence.ended:
            self.waiting.close(sequence)
            self.drafter.close(sequence)
            for digest in sequence.digests:
                self.adapters.remove_demand(digest)
            return
        sequence.preempted = False
        sequence.num_computed = 0
        sequence.pooled = []
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs = []
        self.waiting.put_back(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self.kv_cache.free(sequence)
        for block in sequence.adapter_blocks:
            self.adapters.pool.release(block)
        sequence.adapter_blocks = []
        sequence.residents = ()
        del self.running[sequence.slot]
        self._free_slots.append(sequence.slot)
        sequence.slot = NO_SLOT
