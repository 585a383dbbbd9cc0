"""The loop: plan a step, launch it, and commit the one before."""

from collections import defaultdict
from contextlib import nullcontext, suppress

import msgspec

from manylora.engine.followers import Followers
from manylora.engine.grammar_manager import GrammarManager
from manylora.engine.intake import Intake
from manylora.runner.runner import Runner, Step
from manylora.scheduler.cache.pool import EvictionPriority
from manylora.scheduler.scheduler import Scheduler
from manylora.spec import messages
from manylora.spec.messages import EngineInfo, FromEngine, ToEngine
from manylora.spec.settings import Settings, format_size


class Engine:
    def __init__(
        self,
        runner: Runner,
        info: EngineInfo,
        long_after: int | None,
        settings: Settings,
        followers: Followers | None = None,
    ) -> None:
        limits = msgspec.structs.replace(runner.ops.config.limits, length=info.max_model_len)
        self.runner, self._followers = runner, followers or Followers()
        self.scheduler = Scheduler(
            limits,
            runner.ops.config.layout.groups,
            info.pool_pages,
            info.host_pages,
            long_after,
            settings.prefix_caching,
            settings.seed,
            settings.groups,
        )
        self.intake = Intake(runner, self.scheduler, self._followers)
        self.grammars = GrammarManager(self.scheduler, self.intake.ring)
        #: Whether a step is launched before the last one's tokens are read. A CPU computes while
        #: it launches, so there this would only delay them.
        self.ahead = runner.on_gpu
        # On a CPU the loop is launching all the time, which would starve the intake.
        self._launching = self.intake.pacer.launching if runner.on_gpu else nullcontext
        self.step_began: float | None = None  # while one is under way
        self._in_flight: Step | None = None
        self._steps, self._compiled = 0, runner.ops.compiled_kernels()
        self._news: list[FromEngine] = []

    def handle(self, message: ToEngine) -> None:
        match message:
            case messages.Add():
                for request in message.unpack():
                    self.scheduler.add(request)
            case messages.Cancel(request_id):
                self.scheduler.cancel(request_id)
            case messages.Forget(digest):
                self.scheduler.adapters.forget(digest)
            case messages.Unavailable(digest, reason):
                self.scheduler.fetch_failed(digest, reason)
            case messages.GetStats():
                self._news.append(self.stats())
            case messages.Prepare(tokenizer, vocab):
                with suppress(Exception):  # the first request that needs it is told why
                    self.grammars.tokenizer(tokenizer, vocab)
            case messages.Flush():
                for pool in self.scheduler.pools:
                    pool.drop_prefixes()
            case messages.GetPlaces():
                self._news.append(self._places())
            case messages.Pin(digest, pinned):
                self._news.append(messages.Pinned(self._pin(digest, pinned)))

    def step(self) -> bool:
        """Returns whether there may be more to do before the next message."""
        scheduler, runner = self.scheduler, self.runner
        with self._launching():
            self._news += self.intake.advance()
            for digest in self._followers.arrived(runner.host_cache.arrived()):
                scheduler.adapters.loaded(digest)
            self.grammars.resume()
            plan = scheduler.plan()
            self._followers.send(plan)
            self.grammars.ask(plan)
            step, previous = runner.forward(plan), self._in_flight
        self._commit()
        if plan.chunks:
            masks = self.grammars.masks(plan)
            with self._launching():
                runner.sample(step, masks)
            self._in_flight, self._steps = step, self._steps + 1
            if not self.ahead:
                self._commit()
        copying = runner.host_cache.copying or self._followers.copying
        return bool(plan.chunks or previous or copying)

    def take_news(self) -> list[FromEngine]:
        news, self._news = self._news, []
        if outputs := self.scheduler.take_outputs():
            news.append(messages.Outputs(outputs))
        if evicted := self.scheduler.adapters.take_evictions():
            news.append(messages.Evicted(evicted))
        return news + [messages.Fetch(d) for d in self.scheduler.adapters.take_fetches()]

    def stats(self) -> messages.Stats:
        scheduler, pools, adapters = self.scheduler, self.scheduler.pools, self.scheduler.adapters
        resident = [block for digest in adapters.footprints if (block := pools[0].find(digest))]
        return messages.Stats(
            pool_pages=pools[0].size * len(pools),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            free_pages=sum(pool.free for pool in pools),
            cached_pages=sum(
                len(block.pages)
                for pool in pools
                for block in pool.idle()
                if block.priority is not EvictionPriority.ADAPTER
            ),
            adapter_pages=sum(len(block.pages) for block in resident) * len(pools),
            resident_adapters=len(resident),
            host_adapters=sum(bool(adapters.host.find(digest)) for digest in adapters.footprints),
            steps=self._steps,
            preemptions=scheduler.preemptions,
            adapter_loads=adapters.loads,
            adapter_evictions=adapters.evictions,
            late_compiles=self.runner.ops.compiled_kernels() - self._compiled,
            adapters=self._activity(),
        )

    def _activity(self) -> dict[str, messages.Activity]:
        scheduler = self.scheduler
        found: dict[str, messages.Activity] = defaultdict(messages.Activity)
        for digest, loads in scheduler.adapters.loads_of.items():
            found[digest] = messages.Activity(0, 0, loads, scheduler.adapters.evictions_of[digest])
        for sequence in scheduler.open.values():
            for digest in sequence.digests:
                found[digest].running += sequence.slot >= 0
                found[digest].waiting += sequence.slot < 0
        return dict(found)

    def _places(self) -> messages.Places:
        adapters, places = self.scheduler.adapters, {}
        for digest, footprint in adapters.footprints.items():
            size = footprint.pages * self.runner.ops.config.layout.page_bytes
            place = places[digest] = messages.Place("source", size)
            if adapters.pool.find(digest):
                place.tier = "device"
            elif adapters.host.find(digest):
                place.tier = "host"
        return messages.Places(places)

    def _pin(self, digest: str, pinned: bool) -> str | None:
        adapters = self.scheduler.adapters
        if not pinned:
            adapters.unpin(digest)
        elif digest not in adapters.footprints:
            return "it was unloaded before it could be pinned."
        elif not adapters.pin(digest):
            pages = adapters.pinned_pages() + adapters.footprints[digest].pages, adapters.pool.size
            takes, has = (format_size(n * self.runner.ops.config.layout.page_bytes) for n in pages)
            return (
                f"pinned adapters would take {takes}, more than half of the pool's {has}. "
                "Pin fewer, or raise --pool-size."
            )
        return None

    def _commit(self) -> None:
        if step := self._in_flight:
            self._in_flight = None
            self.scheduler.commit(step.plan, self.runner.result(step))
