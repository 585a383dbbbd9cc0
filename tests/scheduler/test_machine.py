"""The real loop, intake and scheduler on a simulated device, with events in any order."""

import os
import select
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from manylora.engine import intake
from manylora.engine.loop import Engine
from manylora.spec import messages
from manylora.spec.pages import PAGE_TOKENS
from manylora.spec.plan import Footprint, Limits
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings
from tests.scheduler.simulation import APART, VOCAB, Device, Threads, choose, named_pages

LENGTH, FETCHES = 90, 2
ADAPTERS = {
    "a": Footprint(1, 8, False),
    "b": Footprint(2, 16, False),
    "c": Footprint(3, 8, True),
    "d": Footprint(3, 64, False),
}
_STEM = [i % VOCAB for i in range(LENGTH)]
TEXTS = [_STEM, [*_STEM[:20], 7, *_STEM[21:]], [9, *_STEM[1:]]]  # they part late, and at once

digests = st.sampled_from(list(ADAPTERS))
picks = st.integers(0, 7)
requests = st.fixed_dictionaries(
    {
        "adapter": st.sampled_from([None, None, *ADAPTERS, "ab", "bd", "acd"]),  # or a mix
        "late": st.sampled_from([0, 0, 0, 14, 32]),  # where the adapter starts to apply
        "text": st.sampled_from([0, 0, 1, 2]),
        "length": st.sampled_from([33, 1, 15, 16, 17, 32, 40, 41, 48, 65]),
        "max_tokens": st.sampled_from([18, 0, 1, 2, None]),
        "salt": st.sampled_from([None, None, "pepper"]),
        "scored": st.sampled_from([False, False, False, True]),
        "stops": st.booleans(),
    }
)


@pytest.fixture(autouse=True)
def small_world(monkeypatch):
    """Adapters need no packing, and margins are narrow enough for short sequences to cross."""
    monkeypatch.setattr("manylora.scheduler.scheduler._GROWTH", 1)
    monkeypatch.setattr("manylora.scheduler.residency._FETCHES", FETCHES)
    monkeypatch.setattr(intake, "Packing", lambda adapter, sites, layout: adapter)


class World:
    """An engine, the process around it, and a front that does what `EngineClient` does."""

    def __init__(
        self, pages, host_pages, tokens=64, sequences=4, long_after=None, ahead=True, groups=1
    ):
        limits = Limits(tokens=tokens, sequences=sequences, rank_tokens=256, length=LENGTH)
        info = SimpleNamespace(max_model_len=LENGTH, pool_pages=pages, host_pages=host_pages)
        self.long_after = long_after or LENGTH
        self.device, self.threads = Device(limits, long_after, groups), Threads()
        self.engine = Engine(
            self.device, info, long_after, Settings(model="", tp=groups, enable_dp_attention=True)
        )
        self.late, self.engine.guides.masks = set(), self._masks
        self.engine.ahead, self.engine.intake._threads = ahead, self.threads
        self.scheduler, self.host_cache = self.engine.scheduler, self.device.host_cache
        self.open = {}  # by id: a request, and its outputs
        self.kept = set()  # loaded, and not unloaded since
        self.staging = set()  # sent, and not yet answered
        self.fetches = []  # not yet answered
        self.lost = set()  # requests whose adapter could not be read again while they were open
        self.seen = Counter()
        self.pinning = False  # whether the pool's room may have changed under a request
        self.busy = False

    def close(self):
        os.close(self.engine.intake.doorbell)
        os.close(self.engine.intake._ring)

    def _masks(self, plan):
        """As `Guides` treats a request whose mask is late."""
        for chunk in plan.chunks:
            sequence = self.scheduler.running[chunk.slot]
            if chunk.sample and not sequence.ended and sequence.request.id in self.late:
                self.scheduler.pause(chunk)
                self.seen["pauses"] += 1

    def masks_arrive(self):
        self.busy |= bool(self.late)
        self.late.clear()
        for sequence in self.scheduler.open.values():
            sequence.paused = False

    # The front

    def send(self, message):
        self.engine.handle(message)
        self.busy = True

    def add(
        self, adapter, length, max_tokens=2, text=0, salt=None, scored=False, stops=False, late=0
    ):
        self.seen["requests"] += 1
        request = messages.Request(
            id=self.seen["requests"],
            prompt=TEXTS[text][:length],
            sampling=Sampling(max_tokens=max_tokens, prompt_logprobs=0 if scored else None),
            adapters=tuple((digest, 1 / (i + 1)) for i, digest in enumerate(adapter or "")),
            adapters_from=min(late, length - 1) if adapter else 0,
            salt=salt,
            end_tokens=(0, 1, 2) if stops else (),
        )
        self.open[request.id] = request, []
        self.send(messages.Add([request]))
        return request.id

    def cancel(self, request_id):
        self._take_news()
        if self.open.pop(request_id, None):
            self.send(messages.Cancel(request_id))

    def load(self, digest):
        self.kept.add(digest)
        self._offer(digest)

    def unload(self, digest):
        self.kept.discard(digest)
        self.send(messages.Forget(digest))

    def pin(self, digest, pinned):
        self.pinning = True
        self.send(messages.Pin(digest, pinned))

    def answer(self, index, found=True):
        digest = self.fetches.pop(index)
        if found:
            self._offer(digest)
        else:
            self.lost |= {r.id for r, _ in self.open.values() if digest in dict(r.adapters)}
            self.send(messages.Unavailable(digest, "it is gone"))

    def _offer(self, digest):
        if digest not in self.staging:
            self.staging.add(digest)
            adapter = SimpleNamespace(digest=digest, footprint=ADAPTERS[digest])
            self.engine.intake.offer(lambda: adapter)
            self.busy = True

    def _take_news(self):
        for message in self.engine.take_news():
            match message:
                case messages.Outputs(outputs):
                    for output in outputs:
                        self._receive(output)
                case messages.Pinned(refusal):
                    self.seen["refused pins" if refusal else "pins"] += 1
                case messages.Fetch(digest):
                    self.fetches.append(digest)
                    self.seen["fetches"] += 1
                case messages.Staged(digest, refusal):
                    assert refusal is None
                    self.staging.remove(digest)
                    if digest not in self.kept:
                        self.unload(digest)

    def _receive(self, output):
        request, outputs = self.open[output.id]  # so nothing comes after the end
        outputs.append(output)
        if output.finish or output.failure:
            del self.open[output.id]
            self.seen[output.finish or output.failure.kind] += 1
            self._check_answer(request, outputs)

    def _check_answer(self, request, outputs):
        taken = sum(ADAPTERS[digest].pages for digest, _ in request.adapters)
        room = (self.scheduler.pools[0].size - taken) * PAGE_TOKENS
        solo, finish = self._solo(request, room)
        tokens = [output.token for output in outputs if output.token is not None]
        if failure := outputs[-1].failure:
            assert tokens == solo[: len(tokens)]
            assert {
                "request": len(request.prompt) > room
                or taken > self.scheduler.adapters.host.size
                or self.pinning,
                "adapter": request.id in self.lost,
                "generation": request.id in self.device.overflowing,
            }[failure.kind]
            return
        if self.pinning and outputs[-1].finish == "length":
            solo, finish = solo[: len(tokens)], "length"
        assert (tokens, outputs[-1].finish) == (solo, finish)
        first, *later = outputs
        assert all(o.cached_tokens is None and o.prompt_logprobs is None for o in later)
        assert 0 <= first.cached_tokens < len(request.prompt)
        self.seen["hits"] += first.cached_tokens > 0
        self.seen["switches"] += len(request.prompt) <= self.long_after < len(request.prompt + solo)
        if request.sampling.prompt_logprobs is not None:
            scores = [(entry.value, *entry.top_ids) for entry in first.prompt_logprobs]
            assert scores == list(enumerate(request.prompt))[1:]

    def _solo(self, request, room):
        wanted = request.sampling.max_tokens
        most = min(LENGTH, room + 1) - len(request.prompt)
        output = []
        while len(output) < (most if wanted is None else min(most, wanted)):
            tokens = request.prompt + output
            output.append(choose(request, tokens, len(tokens) > self.long_after))
            if output[-1] in request.end_tokens:
                return output, "stop"
        return output, "length"

    # The process

    def rang(self):
        return bool(select.select([self.engine.intake.doorbell], [], [], 0)[0])

    def step(self):
        """One turn of the loop, unless it sleeps."""
        if self.rang():
            self.engine.intake.silence()
        elif not self.busy:
            return
        self.busy = self.engine.step()
        self._take_news()
        self.check()

    def settle(self):
        """Answer everything, until the loop sleeps for good."""
        for _ in range(5000):
            while self.fetches:
                self.answer(0)
            while self.threads.jobs:
                self.threads.finish(0)
            while self.host_cache.copies:
                self.host_cache.finish()
            if not self.busy and not self.rang():
                assert not self.open and not self.staging
                return
            self.step()
        raise AssertionError("the loop spins")

    # What must always hold

    def check(self):
        scheduler, adapters = self.scheduler, self.scheduler.adapters
        mirrored = [block for s in scheduler.running.values() for block in s.held]
        mirrored += filter(None, adapters.pins.values())
        mirrored += [block for _, block in adapters._loading.values()]
        busy = self.device.busy_pages()
        for group, pool in enumerate(scheduler.pools):
            held = [b for s in scheduler.running.values() if s.group == group for b in s.blocks]
            held += [(block, *block.twins)[group] for block in mirrored]
            busy -= {group * APART + page for page in _check_books(pool, held)}
            assert all(bool(pool.find(d)) == bool(adapters.pool.find(d)) for d in ADAPTERS)
            self.seen["second group"] += bool(group and held)
        assert not busy
        held = [block for block, _ in adapters._loading.values()]
        held += [*adapters._fetched.values(), *(job[2] for job in self.engine.intake._writing)]
        _check_books(adapters.host, held)
        if not self.busy and not self.rang() and not self.late:
            self._check_sleep()

    def _check_sleep(self):
        scheduler, asked = self.scheduler, {*self.fetches, *self.staging}
        assert not scheduler.running and not self.device.steps and not self.host_cache.copying
        assert self.threads.jobs or not self.staging, "an adapter waits, and nothing will wake it"
        tiers = scheduler.pools[0], scheduler.adapters.host
        for sequence in scheduler.waiting:
            missing = {d for d in sequence.digests if not any(tier.find(d) for tier in tiers)}
            assert missing and (
                missing & asked or len(asked) >= (1 if sequence.digests[1:] else FETCHES)
            )

    def check_empty(self):
        """Once all adapters are unloaded, nothing is left but cached prefixes."""
        for digest in list(self.kept):
            self.unload(digest)
        self.settle()
        stats, adapters = self.engine.stats(), self.scheduler.adapters
        assert stats.free_pages + stats.cached_pages == stats.pool_pages
        assert adapters.host.free == adapters.host.size
        books = adapters.footprints, adapters._requests, adapters._forgotten, adapters._asked
        assert not any(books) and not self.scheduler.open
        assert sorted(self.scheduler._slots) == list(range(self.scheduler.limits.sequences))


def _check_books(pool, holds):
    """Each page is free, idle or held, and only one of these. Returns the held ones."""
    users, idle = Counter(holds), list(pool.idle())
    assert all(block.users == count for block, count in users.items())
    assert all(not block.users and pool.find(block.key) is block for block in idle)
    assert set(pool._keyed.values()) <= {*users, *idle}
    held = [page for block in users for page in block.pages]
    spare = [*pool._free, *range(pool._untouched, pool.size), *(p for b in idle for p in b.pages)]
    assert sorted(held + spare) == list(range(pool.size))
    assert pool.available == len(spare)
    return set(held)


class Machine(RuleBasedStateMachine):
    def __init__(self, seen):
        super().__init__()
        self.seen, self.world = seen, None

    @initialize(
        pages=st.sampled_from([7, 4, 9, 16]),
        host_pages=st.sampled_from([3, 5, 9]),
        tokens=st.sampled_from([23, 3, 16, 128]),
        sequences=st.sampled_from([4, 1, 2, 6]),
        long_after=st.sampled_from([None, 40, 32]),
        ahead=st.sampled_from([True, True, False]),
        groups=st.sampled_from([1, 1, 2, 3]),
    )
    def start(self, **sizes):
        self.world = World(**sizes)
        for digest in ADAPTERS:
            self.world.load(digest)
        self.world.settle()

    @rule(batch=st.lists(requests, min_size=1, max_size=3))
    def add(self, batch):
        for request in batch:
            if set(request["adapter"] or "") <= self.world.kept:
                self.world.add(**request)
        self.world.step()

    @precondition(lambda self: self.world.open)
    @rule(pick=picks)
    def cancel(self, pick):
        self.world.cancel(list(self.world.open)[pick % len(self.world.open)])

    @precondition(lambda self: self.world.open)
    @rule(pick=picks)
    def overflow(self, pick):
        self.world.device.overflowing.add(list(self.world.open)[pick % len(self.world.open)])

    @precondition(lambda self: self.world.open)
    @rule(pick=picks, late=st.booleans())
    def delay_or_deliver_masks(self, pick, late):
        if late:
            self.world.late.add(list(self.world.open)[pick % len(self.world.open)])
        else:
            self.world.masks_arrive()

    @rule(digest=digests, unload=st.booleans())
    def load_or_unload(self, digest, unload):
        (self.world.unload if unload else self.world.load)(digest)

    @precondition(lambda self: self.world.scheduler.pools[0].size % 2)  # others keep exact lengths
    @rule(digest=digests, pinned=st.booleans())
    def pin(self, digest, pinned):
        self.world.pin(digest, pinned)

    @precondition(lambda self: self.world.fetches)
    @rule(pick=picks, found=st.sampled_from([True, True, False]))
    def answer_fetch(self, pick, found):
        self.world.answer(pick % len(self.world.fetches), found)

    @precondition(lambda self: self.world.threads.jobs)
    @rule(pick=picks)
    def finish_packing(self, pick):
        self.world.threads.finish(pick % len(self.world.threads.jobs))
        self.world.step()

    @precondition(lambda self: self.world.host_cache.copies)
    @rule()
    def finish_copy(self):
        self.world.host_cache.finish()

    @rule(count=st.sampled_from([1, 2, 5, 20]))
    def step(self, count):
        for _ in range(count):
            self.world.step()

    @invariant()
    def holds(self):
        self.world.check()

    def teardown(self):
        if world := self.world:
            try:
                world.masks_arrive()
                world.settle()
                world.check_empty()
            finally:
                world.close()
            stats = world.engine.stats()
            self.seen.update(world.seen, preemptions=stats.preemptions)
            self.seen.update(evictions=stats.adapter_evictions)


def test_any_order_of_events():
    seen = Counter()
    run_state_machine_as_test(
        lambda: Machine(seen),
        settings=settings(
            max_examples=200,
            stateful_step_count=60,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],  # add Phase.shrink to study a failure; it takes minutes
            suppress_health_check=list(HealthCheck),
        ),
    )
    endings = "stop", "length", "request", "adapter", "generation"
    for event in (
        *endings,
        "hits",
        "switches",
        "fetches",
        "preemptions",
        "evictions",
        "pins",
        "pauses",
        "second group",
        "refused pins",
    ):
        assert seen[event], f"the examples never reached this: {event}"


@pytest.fixture
def world():
    with closing(World(pages=12, host_pages=3)) as world:
        yield world


def test_a_load_that_waits_for_a_copy_goes_on_when_the_copy_is_the_last_work(world):
    world.load("c")
    world.settle()
    request = world.add("c", 5)
    world.step()
    world.cancel(request)
    world.load("d")
    world.threads.finish(0)
    world.step()
    world.settle()
    assert world.scheduler.adapters.host.find("d")


def test_an_adapter_unloaded_during_its_copy_is_freed_after_it(world):
    world.load("c")
    world.settle()
    request = world.add("c", 5)
    world.step()
    world.cancel(request)
    world.unload("c")
    world.step()
    assert world.engine.stats().adapter_pages == 3
    world.check_empty()


def test_a_prompt_that_is_preempted_while_it_is_scored_is_scored_once():
    with closing(World(pages=6, host_pages=3, tokens=3)) as world:
        world.add(None, 2, max_tokens=40)
        world.add(None, 65, text=2, scored=True)
        world.settle()
        assert world.scheduler.preemptions and world.seen["length"] == 2


def test_others_run_while_an_adapter_is_read_or_copied(world):
    for digest in "cd":
        world.load(digest)
    world.settle()
    slow = {world.add("c", 5), world.add("d", 5)}
    world.add(None, 20, max_tokens=10)
    for _ in range(12):
        world.step()
    assert world.fetches == ["c"] and world.host_cache.copies
    assert set(world.open) == slow


def test_a_failure_takes_its_pages_out_of_the_cache(world):
    request = world.add(None, 40, max_tokens=20)
    for _ in range(3):
        world.step()
    pages = named_pages(world.device.steps[0].plan.chunks[0])
    assert [block.pages[0] for block in world.scheduler.pools[0]._keyed.values()] == pages[:2]
    world.device.overflowing.add(request)
    world.settle()
    assert world.seen["generation"] == 1
    assert world.scheduler.pools[0].free == 12


def steps_until_ended(world, request, meanwhile=lambda: None):
    for steps in range(400):
        if request not in world.open:
            return steps
        meanwhile()
        world.step()
        while world.fetches:
            world.answer(0)
        while world.threads.jobs:
            world.threads.finish(0)
        while world.host_cache.copies:
            world.host_cache.finish()
    raise AssertionError("it starves")


@pytest.mark.parametrize(
    ("pages", "sequences", "floods"),
    [(40, 4, ["a"]), (16, 8, ["a"]), (40, 4, ["a", None]), (60, 8, ["d"])],
    ids=["slots", "pages", "two floods", "ranks"],
)
def test_a_cold_adapter_is_served_soon_behind_floods_of_long_answers(pages, sequences, floods):
    with closing(World(pages, host_pages=3, sequences=sequences)) as world:
        for digest in ("c", floods[0]):  # the second pushes the first out of the host cache
            world.load(digest)
            world.settle()
        for flood in floods * 100:
            world.add(flood, 17, max_tokens=None)
        for _ in range(5):
            world.step()
            while world.host_cache.copies:
                world.host_cache.finish()
        steps = steps_until_ended(world, world.add("c", 17), lambda: world.add(floods[0], 17))
        assert steps < 16 * len(floods) + 16  # the flood's answers have 73 tokens
        assert world.seen["fetches"] == 1


def test_adapters_get_equal_tokens_however_many_requests_they_send():
    with closing(World(pages=40, host_pages=9, sequences=2)) as world:
        for digest in "ab":
            world.load(digest)
        world.settle()
        short = [world.add("a", 15, max_tokens=5, salt=str(i)) for i in range(100)]
        long = [world.add("b", 65, max_tokens=15, salt=str(i)) for i in range(10)]
        steps_until_ended(world, long[-1])
        assert 34 <= sum(request not in world.open for request in short) <= 46  # 80 tokens to 20


def test_a_flood_on_the_base_model_does_not_starve_an_adapter_that_was_served_much():
    with closing(World(pages=40, host_pages=9, sequences=1)) as world:
        world.load("a")
        world.settle()
        first, second = (world.add("a", 65, salt=salt) for salt in "xy")
        steps_until_ended(world, world.add("a", 1), lambda: world.add(None, 15))
        assert first not in world.open and second not in world.open


def test_a_pinned_adapter_stays_while_others_come_and_go():
    with closing(World(pages=7, host_pages=9)) as world:
        for digest in "bcd":
            world.load(digest)
        world.settle()
        world.pin("b", True)
        world.pin("c", True)  # both would be more than half of the pool
        for digest in "cdcd":
            world.add(digest, 17)
            world.settle()
            assert world.scheduler.pools[0].find("b")
        assert (world.seen["pins"], world.seen["refused pins"], world.seen["length"]) == (1, 1, 4)
        world.check_empty()
