"""No page is lost and every request ends, with events in any order."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.scheduler.world import ADAPTERS, World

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
        "constrained": st.booleans(),
    }
)
SIZES = {
    "pages": [7, 4, 9, 16],
    "host_pages": [3, 5, 9, 30],
    "tokens": [23, 3, 16, 128],
    "sequences": [4, 1, 2, 6],
    "long_after": [None, 40, 32],
    "ahead": [True, True, False],
    "groups": [1, 1, 2, 3],
    "attended_keys": [2**62, 100],
    "drafts": [True, True, False],
    "host_prefixes": [True, False, False],
}
IMAGES = [((2, 18),), ((0, 3), (13, 33), (34, 48)), ((20, 40), (42, 64))]


class Machine(RuleBasedStateMachine):
    def __init__(self, seen, cache):
        super().__init__()
        self.seen, self.world = seen, None
        self.cache, self.has_images = cache.removesuffix(", images"), cache.endswith(", images")

    # Hypothesis's own choices stay close to the first values, and would leave whole cases out.
    @initialize(rng=st.randoms(use_true_random=True))
    def start(self, rng):
        sizes = {name: rng.choice(values) for name, values in SIZES.items()}
        pages = sizes.pop("pages")
        if self.cache == "both":  # its blocks take three pages
            pages = 2 * pages + pages % 2
        elif self.cache == "two windows":
            pages += 2
        elif "hybrid" in self.cache:
            pages += 6
        self.world = World(pages, cache=self.cache, **sizes)
        for digest in ADAPTERS:
            self.world.load(digest)
        self.world.settle()

    @rule(batch=st.lists(requests, min_size=1, max_size=3))
    def add(self, batch):
        for request in batch:
            if set(request["adapter"] or "") <= self.world.kept:
                request_id = self.world.add(**request)
                if request["constrained"] and request["stops"]:  # its first mask is late
                    self.world.late.add(request_id)
        self.world.step()

    @precondition(lambda self: self.has_images)
    @rule(request=requests, images=st.sampled_from(IMAGES), times=st.integers(1, 3))
    def add_with_images(self, request, images, times):
        for _ in range(times):
            self.add([request | {"images": images}])

    @precondition(lambda self: self.cache != "full")
    @rule(length=st.sampled_from([49, 50, 65]))
    def two_turns(self, length):
        for turn in (48, length):
            self.world.add(None, turn, max_tokens=1)
            self.step(6)

    @rule(length=st.sampled_from([30, 20, 33]), constrained=st.booleans())
    def ask_twice(self, length, constrained):
        """The second answer can be drafted from the first."""
        for _ in range(2):
            self.world.add(None, length, max_tokens=12, constrained=constrained)
            self.step(15)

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

    @precondition(lambda self: self.world.host_cache.prefix_copies)
    @rule(pick=picks)
    def finish_prefix_copy(self, pick):
        self.world.host_cache.finish_prefix_copy(pick % len(self.world.host_cache.prefix_copies))
        self.world.step()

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
            self.seen.update(restored=stats.restored_tokens)
            accepted = sum(stats.accepted_drafts)
            self.seen.update(accepted=accepted, rejected=stats.drafts - accepted)


ENDINGS = "stop", "length", "request", "adapter", "generation"
OF_THE_CACHE = "length", "generation", "hits", "switches", "preemptions", "pauses", "second group"
OF_THE_CACHE += "accepted", "rejected"  # drafts
OF_ADAPTERS = "fetches", "evictions", "pins", "refused pins", "restored"


@pytest.mark.parametrize(
    ("cache", "examples", "events"),
    [
        ("full", 120, [*ENDINGS, *OF_THE_CACHE, *OF_ADAPTERS]),
        ("window", 40, [*OF_THE_CACHE, "hits past a window", "longer than the pool"]),
        ("both", 50, [*OF_THE_CACHE, "hits past a window", "request"]),
        ("hybrid", 50, [*OF_THE_CACHE, "request"]),
        ("hybrid with a window", 30, ["length", "hits", "pauses"]),
        ("two windows", 40, OF_THE_CACHE),
        pytest.param(
            "both, images", 120, [*OF_THE_CACHE, "hits past an image"], marks=pytest.mark.slow
        ),
    ],
)
def test_any_order_of_events(cache, examples, events):
    seen = Counter()
    options = settings(
        max_examples=examples,
        stateful_step_count=60,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # add Phase.shrink to study a failure; it takes minutes
        suppress_health_check=list(HealthCheck),
    )
    # Hypothesis also draws on the constants of whatever modules are imported, so one seed's
    # examples vary. Further seeds are tried until the rare events have come up.
    for number in range(6):
        run_state_machine_as_test(seed(number)(lambda: Machine(seen, cache)), settings=options)
        if all(seen[event] for event in events):
            break
    for event in events:
        assert seen[event], f"the examples never reached this: {event}"
