"""Plans steps and takes in their results. Plain data in, plain data out."""

import random
import time
from itertools import islice

from manylora.scheduler.pool import Block, Pool, Worth
from manylora.scheduler.queue import FairQueue
from manylora.scheduler.residency import Residency
from manylora.scheduler.sequence import Sequence
from manylora.spec.messages import Failure, Output, Request
from manylora.spec.pages import PAGE_TOKENS, ceil_div
from manylora.spec.plan import Chunk, Limits, Resident, Start, StepPlan, StepResult

_PREFETCH = 8  # waiting requests whose adapters are loaded ahead
_GROWTH = 64  # tokens that each running sequence has room for when another is admitted
_STREAM = 256  # in choosing a group, a running sequence weighs as much as so many prompt tokens
_PATIENCE = 16  # plans for which an adapter that gets nothing waits for one that has everything


class Scheduler:
    """Plans may run ahead of their results, which are committed in the same order."""

    def __init__(
        self,
        limits: Limits,
        pool_pages: int,
        host_pages: int,
        long_after: int | None = None,
        prefix_caching: bool = True,
        seed: int | None = None,
        groups: int = 1,
    ) -> None:
        self.limits = limits
        self.pools = [Pool(pool_pages) for _ in range(groups)]  # one for each attention group
        self.adapters = Residency(self.pools, host_pages)
        self.waiting = FairQueue()
        self.running: dict[int, Sequence] = {}  # by slot, oldest first
        self.preemptions = 0
        self._prefix_caching, self._seeds = prefix_caching, random.Random(seed)
        self._long_after = limits.length if long_after is None else long_after
        self.open: dict[int, Sequence] = {}  # by request id
        self._slots = list(reversed(range(limits.sequences)))
        self._outputs: list[Output] = []
        self._stalled = 0  # plans in a row in which the head of the queue was shut out

    def add(self, request: Request) -> None:
        sequence = Sequence.of(request, self.limits.length, self._seeds.getrandbits(64))
        self.open[request.id] = sequence
        self.waiting.join(sequence)
        for digest in sequence.digests:
            self.adapters.want(digest)
        self._fit(sequence)

    def cancel(self, request_id: int) -> None:
        if sequence := self.open.get(request_id):
            self._end(sequence)

    def unavailable(self, digest: str, message: str) -> None:
        """An adapter could not be read again: the requests that wait for it fail."""
        self.adapters.unavailable(digest)
        if not self.adapters.at_hand(digest):
            for sequence in [s for s in self.waiting if digest in s.digests]:
                self.fail(sequence, Failure("adapter", message))

    def pause(self, chunk: Chunk) -> None:
        """Take back the sampling of a chunk of the last plan, until `paused` is cleared."""
        sequence = self.running[chunk.slot]
        sequence.known -= 1
        sequence.computed -= 1  # its logits are not kept, so the last token runs again
        sequence.paused, chunk.sample = True, False

    def fail(self, sequence: Sequence, failure: Failure) -> None:
        self._outputs.append(Output(sequence.request.id, failure=failure))
        self._end(sequence)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def plan(self) -> StepPlan:
        self._grow()
        starts = self._admit()
        self._prefetch()
        return StepPlan(self._chunks(), starts, self.adapters.take_loads())

    def commit(self, plan: StepPlan, result: StepResult) -> None:
        for chunk in plan.chunks:
            sequence = self.running[chunk.slot]
            if not sequence.ended:
                self._advance(sequence, chunk, result)
            sequence.in_flight -= 1
            if sequence.ended or sequence.preempted:
                self._release(sequence)

    # Planning

    def _grow(self) -> None:
        """Give running sequences the page for their next token, from the youngest if need be."""
        for sequence in list(self.running.values()):
            if sequence.slot < 0 or not sequence.gap:
                continue
            if sequence.known > self._long_after and not sequence.long:
                self._preempt(sequence)  # all its keys were turned by the wrong angles
            elif sequence.known > len(sequence.blocks) * PAGE_TOKENS:
                self._make_room(group := sequence.group)
                if self.pools[group].available and sequence.slot >= 0 and sequence.gap:
                    sequence.extend([self.pools[group].allocate(1, Worth.PREFIX)])

    def _make_room(self, group: int) -> None:
        # One alone runs out only if adapters were pinned since it began; `_fit` then decides.
        while not self.pools[group].available and len(self.running) > (not self.adapters.pins):
            if any(s.in_flight and (s.ended or s.preempted) for s in self.running.values()):
                return  # pages are about to come back
            self.preemptions += 1
            # Other groups' sequences take this pool's pages too, through their adapters.
            everyone = list(self.running.values())
            mine = [sequence for sequence in everyone if sequence.group == group]
            self._preempt((mine if mine[1:] else everyone)[-1])

    def _admit(self) -> list[Start]:
        """Start requests in order. Only those that wait for an adapter's source are passed."""
        starts: list[Start] = []
        if not (self.adapters.place_pins() and self.waiting):
            return starts
        if any(s.preempted for s in self.running.values()):
            return starts
        backlog = sum(s.gap for s in self.running.values())
        reserves, loads = [0] * len(self.pools), [0] * len(self.pools)
        for each in self.running.values():
            reserves[each.group] += self._growth(each)
            loads[each.group] += _STREAM + each.gap
        ranks = sum(s.rank for s in self.running.values())
        while sequence := self._next():
            if not self._fit(sequence):
                continue
            # Prompts are computed oldest first, so more of them would only hold pages.
            if backlog >= self.limits.tokens * len(self.pools) and self._slots:
                break
            # Half of the scratch is kept for prompts, which would else crawl behind the streams.
            ranks += sum(self.adapters.footprints[digest].rank for digest in sequence.digests)
            crowded = self.running and sequence.digests and ranks > self.limits.rank_tokens // 2
            if crowded or not (self._slots and self._place(sequence, reserves, loads)):
                self._make_way(sequence)
                break
            self._stalled = 0
            self.waiting.take(sequence)
            self.waiting.charge(sequence, sequence.gap)
            output = sequence.tokens[len(sequence.request.prompt) :]
            starts.append(Start(sequence.slot, sequence.request, sequence.seed, output))
            backlog += sequence.gap
            reserves[sequence.group] += self._growth(sequence)
            loads[sequence.group] += _STREAM + sequence.gap
        return starts

    def _next(self) -> Sequence | None:
        """The first request whose adapters are at hand, or that can never run.

        Those that it passes ask for theirs. Only one mix does, or two could take turns at pushing
        each other's members out of the host cache.
        """
        adapters, mix_asks = self.adapters, True
        for sequence in self.waiting:
            digests = sequence.digests
            if all(map(adapters.at_hand, digests)) or (digests[1:] and self._refusal(sequence)):
                return sequence
            if len(digests) == 1 or mix_asks:
                adapters.ask(digests)
                mix_asks &= len(digests) == 1
        return None

    def _make_way(self, head: Sequence) -> None:
        """Floods of long answers would else shut out another adapter until they end.

        The adapter with the most running requests gives one up: the sooner, the larger its part.
        """
        self._stalled = 0 if self.waiting.running(head) else self._stalled + 1
        if self._stalled > _PATIENCE and self.running:
            youngest = max(reversed(self.running.values()), key=self.waiting.running)
            most = self.waiting.running(youngest)
            overdue = self._stalled * most > _PATIENCE * len(self.running)
            if most > 1 and overdue and not youngest.ended:
                self.preemptions += 1
                self._preempt(youngest)

    @staticmethod
    def _growth(sequence: Sequence) -> int:
        soon = min(sequence.known + _GROWTH, sequence.limit - 1)
        return max(ceil_div(soon, PAGE_TOKENS) - len(sequence.blocks), 0)

    def _fit(self, sequence: Sequence) -> bool:
        """Shorten the output to what the pool can hold, or fail a request that can never run."""
        sequence.limit = min(sequence.limit, self.adapters.room(sequence.digests) * PAGE_TOKENS + 1)
        if refusal := self._refusal(sequence):
            self.fail(sequence, Failure("request", refusal))
        return not refusal

    def _refusal(self, sequence: Sequence) -> str | None:
        room = self.adapters.room(sequence.digests) * PAGE_TOKENS
        known = [each for d in sequence.digests if (each := self.adapters.footprints.get(d))]
        if sequence.known > room:
            return (
                f"the prompt has {sequence.known} tokens, but the pool has room for {room} beside "
                "its adapters. Shorten the prompt, or raise --pool-size."
            )
        if sum(each.pages for each in known) > self.adapters.host.size:
            return "the adapters of this mix do not fit the host cache. Raise --host-cache."
        if sum(each.rank for each in known) > self.limits.rank_tokens:
            return f"the ranks of this mix add up to more than {self.limits.rank_tokens}."
        return None

    def _place(self, sequence: Sequence, reserves: list[int], loads: list[int]) -> bool:
        """Give a sequence a group, a slot, its adapter, and pages for all it knows; or nothing."""
        if sequence.known > self._long_after and not sequence.long:
            sequence.go_long()
        pages = ceil_div(sequence.known, PAGE_TOKENS)
        cost = sum(map(self.adapters.cost, sequence.digests))
        rooms = [pool.available - cost for pool in self.pools]
        cached = [self._cached(sequence, pool) for pool in self.pools]
        fitting = [
            group
            for group, hits in enumerate(cached)
            if pages - sum(bool(block.users) for block in hits) + reserves[group] <= rooms[group]
        ]
        if not fitting or min(rooms) < 0:
            return False
        sequence.group = min(
            fitting, key=lambda group: loads[group] - len(cached[group]) * PAGE_TOKENS
        )
        pool, hits = self.pools[sequence.group], cached[sequence.group]
        for block in hits:
            pool.hold(block)
        self._hold_adapters(sequence)
        sequence.extend(hits + [pool.allocate(1, Worth.PREFIX) for _ in range(pages - len(hits))])
        sequence.published, sequence.computed = len(hits), len(hits) * PAGE_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            sequence.queued = time.monotonic() - sequence.arrived
        sequence.slot = self._slots.pop()
        self.running[sequence.slot] = sequence
        return True

    def _hold_adapters(self, sequence: Sequence) -> None:
        # Those in the pool first, or loading another could evict them.
        order = sorted(sequence.digests, key=lambda digest: not self.adapters.pool.find(digest))
        held = {digest: self.adapters.hold(digest) for digest in order}
        sequence.held = list(held.values())
        sequence.residents = tuple(
            Resident(held[digest].pages[0], self.adapters.footprints[digest], weight)
            for digest, weight in sequence.request.adapters
        )
        sequence.rank = sum(each.footprint.rank for each in sequence.residents)

    def _cached(self, sequence: Sequence, pool: Pool) -> list[Block]:
        """The pages that need no computing. The last token always does, and scored ones do."""
        hits: list[Block] = []
        pages = (sequence.known - 1) // PAGE_TOKENS if sequence.scores is None else 0
        while len(hits) < pages and (block := pool.find(sequence.key(len(hits)))):
            hits.append(block)
        return hits

    def _prefetch(self) -> None:
        """Load adapters for the head of the queue, if that leaves its requests room to start."""
        if not (self.running and self.waiting):
            return
        growth = len(self.running) * (_GROWTH // PAGE_TOKENS) // len(self.pools)
        room = self.adapters.pool.available - growth
        for sequence in islice(self.waiting, _PREFETCH):
            room -= ceil_div(sequence.known, PAGE_TOKENS)
            if len(sequence.digests) == 1:
                self.adapters.ask(sequence.digests)
            for digest in filter(self.adapters.at_hand, sequence.digests):
                room -= self.adapters.cost(digest)
                if room < 0:
                    return
                self.adapters.pool.release(self.adapters.hold(digest))

    def _chunks(self) -> list[Chunk]:
        """Single tokens first, so that no stream waits for a prompt."""
        chunks = []
        budgets, rank_tokens = [self.limits.tokens] * len(self.pools), self.limits.rank_tokens
        gaps = [(sequence, sequence.gap) for sequence in self.running.values()]
        for sequence, gap in sorted(gaps, key=lambda pair: pair[1] > 1):
            rank, room = sequence.rank, len(sequence.blocks) * PAGE_TOKENS - sequence.computed
            if (plain := sequence.request.adapters_from - sequence.computed) > 0:
                rank, room = 0, min(room, plain)
            tokens = budgets[sequence.group]
            count = min(gap, room, tokens, rank_tokens // rank if rank else tokens)
            if count and not self.adapters.loading(sequence.request.adapters):
                chunks.append(self._chunk(sequence, count))
                budgets[sequence.group], rank_tokens = tokens - count, rank_tokens - count * rank
        return chunks

    @staticmethod
    def _chunk(sequence: Sequence, count: int) -> Chunk:
        start, end = sequence.computed, sequence.computed + count
        sample = end == sequence.known < sequence.limit
        scoring = sequence.scores is not None
        sequence.computed = end
        sequence.known += sample
        sequence.in_flight += 1
        return Chunk(
            sequence.slot,
            start,
            count,
            sequence.tokens[start:end],
            (sequence.pages,),
            sequence.residents if start >= sequence.request.adapters_from else (),
            sequence.long,
            sample,
            sequence.request.prompt[start + 1 : end + 1] if scoring else [],
            sequence.group,
        )

    # Committing

    def _advance(self, sequence: Sequence, chunk: Chunk, result: StepResult) -> None:
        request, end = sequence.request, chunk.start + chunk.count
        pool = self.pools[sequence.group]
        if chunk.slot in result.broken:
            for block in sequence.blocks:
                pool.withdraw(block)
            message = "the logits are not finite: the model or its adapter overflows in this dtype."
            self.fail(sequence, Failure("generation", message))
            return
        final = min(end, sequence.computed)  # a paused sequence writes its last token again
        while self._prefix_caching and sequence.published < final // PAGE_TOKENS:
            pool.publish(sequence.blocks[sequence.published], sequence.key(sequence.published))
            sequence.published += 1
        if sequence.scores is not None:
            sequence.scores += result.scores.get(chunk.slot, ())
        if not chunk.sample and end < sequence.limit:
            return
        output = Output(request.id)
        if end == len(request.prompt):
            output.cached_tokens, output.queued = sequence.cached_tokens, sequence.queued
            output.prompt_logprobs, sequence.scores = sequence.scores, None
        if chunk.sample:
            output.token = result.tokens[chunk.slot]
            output.logprob = result.logprobs.get(chunk.slot)
            sequence.tokens.append(output.token)
            self.waiting.charge(sequence, 1)
        if output.token in request.end_tokens:
            output.finish = "stop"
        elif len(sequence.tokens) == sequence.limit:
            output.finish = "length"
        self._outputs.append(output)
        if output.finish:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self.open[sequence.request.id]
        self._release(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        sequence.preempted = True
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        """Take back all that an ended or preempted sequence holds, once no step names it."""
        if sequence.in_flight:
            return
        if sequence.slot < 0:
            self.waiting.take(sequence)
        else:
            # In reverse, so that a prefix is reclaimed from its end.
            for block in reversed(sequence.blocks):
                self.pools[sequence.group].release(block)
            for block in sequence.held:
                self.adapters.pool.release(block)
            del self.running[sequence.slot]
            self._slots.append(sequence.slot)
            sequence.slot, sequence.blocks, sequence.pages = -1, [], b""
            sequence.held, sequence.residents = [], ()
        if not sequence.ended:
            sequence.preempted, sequence.computed = False, 0
            if sequence.scores:
                sequence.scores = []
            self.waiting.put_back(sequence)
        else:
            self.waiting.leave(sequence)
            for digest in sequence.digests:
                self.adapters.unwant(digest)
