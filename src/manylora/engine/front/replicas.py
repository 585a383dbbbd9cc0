"""Data parallelism: several engines, the *replicas*, behind the interface of one `EngineClient`.

The engines know an adapter by its *digest*, a hash of its content. To *stage* it is to put its
weights into an engine's host cache, and to *pin* it is to keep them on the device. `fetch` reads an
adapter again for an engine that lacks it.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

import msgspec

from manylora.adapters.canonical import Adapter
from manylora.engine.front.client import EngineClient, FetchAdapter
from manylora.engine.front.output_queue import Listener
from manylora.engine.front.router import ReplicaRouter
from manylora.spec.errors import AdapterError, EngineError, ManyloraError
from manylora.spec.messages import Activity, EngineInfo, Output, Place, Request, Stats
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")
T = TypeVar("T")
_FIRST_RETRY_SECONDS = 2  # after a replica has failed to start; it doubles with each failure
_MAX_RETRY_SECONDS = 60
_UNRESPONSIVE_SECONDS = 3  # of silence, after which a replica may be frozen and gets no requests
_TIERS = ("device", "host", "source")  # where an adapter can be, nearest first
#: The fields of `Stats` that count up over an engine's life. The others describe one moment.
_CUMULATIVE = (
    "steps",
    "preemptions",
    "adapter_loads",
    "adapter_evictions",
    "late_compiles",
    "restored_tokens",
    "draft_chunks",
    "drafts",
    "accepted_drafts",
)


@dataclass
class _Sleep:
    """The replicas' sleep and the parts that have woken, which one that starts again repeats."""

    level: int
    has_weights: bool = False
    has_pool: bool = False


class Replicas:
    """Routes each request to one replica, and stages each adapter on all of them.

    The public methods do what `EngineClient`'s do. A replica that dies is started again, and then
    fetches adapters as requests need them. The whole has ended only when such a start fails while
    no replica is running.
    """

    info: EngineInfo  # of the replica with the smallest pool

    def __init__(self, settings: Settings, folder: Path, fetch: FetchAdapter) -> None:
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        #: By index, the replicas that have started and have not been found dead.
        self.engines: dict[int, EngineClient] = {}
        self._settings = settings
        self._folder = folder
        self._fetch = fetch
        self._router = ReplicaRouter(settings.replicas)
        self._open: dict[int, tuple[Request, int]] = {}  # by id: a request and its replica's index
        self._supervisors: list[asyncio.Task[None]] = []
        # What a restarted replica has to be told.
        self._staged_digests: set[str] = set()
        self._pinned_digests: set[str] = set()
        self._prepared: list[tuple[str, int]] = []  # the arguments of each `prepare`
        self._paused = False
        self._sleep: _Sleep | None = None  # None while the replicas are awake
        # Dead replicas' counts stay in the sum, so that counters never fall.
        self._latest_stats: dict[EngineClient, Stats] = {}
        self._stats_of_dead = _sum_stats([])

    async def start(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for index in range(self._settings.replicas):
                    tasks.create_task(self._start_replica(index))
        except BaseException as error:
            await self.close()
            if isinstance(error, ExceptionGroup):
                raise error.exceptions[0] from None
            raise
        infos = [engine.info for engine in self.engines.values()]
        self.info = min(infos, key=lambda info: info.pool_pages)
        self._supervisors = [asyncio.create_task(self._supervise(index)) for index in self.engines]

    async def close(self) -> None:
        if not self.ended.done():
            self.ended.set_result("the engine was closed.")
        for supervisor in self._supervisors:
            supervisor.cancel()
        for engine in list(self.engines.values()):
            await engine.close()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    def check(self) -> None:
        self._alive()

    def submit(self, requests: list[Request], listener: Listener, retry: bool = True) -> None:
        """With `retry`, a request whose replica dies before its first token goes to another.

        That happens only once, since the request may be what kills replicas.
        """
        may_retry = {request.id for request in requests} if retry else set()

        def relay(output: Output) -> None:
            if output.finish or output.failure:
                request, index = self._open.pop(output.id)
                self._router.done(request, index)
                replica_died = output.failure is not None and output.failure.kind == "engine"
                if replica_died and output.id in may_retry:
                    with suppress(EngineError):  # no replica is left, so the failure stands
                        self.submit([request], listener, retry=False)
                        return
            may_retry.discard(output.id)
            listener(output)

        engines = self._responsive()
        by_replica = defaultdict(list)
        for request in requests:
            index = self._router.route(request, engines)
            by_replica[index].append(request)
            self._open[request.id] = (request, index)
        for index, routed in by_replica.items():
            engines[index].submit(routed, relay)

    def cancel(self, request_id: int) -> None:
        if request_id in self._open:
            request, index = self._open.pop(request_id)
            self._router.done(request, index)
            self.engines[index].cancel(request_id)

    async def stage(self, adapter: Adapter) -> None:
        self._staged_digests.add(adapter.digest)
        await _call_each(self._responsive(), lambda engine: engine.stage(adapter))

    def forget(self, digest: str) -> None:
        self._staged_digests.discard(digest)
        self._pinned_digests.discard(digest)
        self._router.forget(digest)
        for engine in self.engines.values():
            engine.forget(digest)

    async def pin(self, digest: str, pinned: bool) -> None:
        """If one replica refuses the pin, none keeps it."""
        if pinned:
            self._pinned_digests.add(digest)
        else:
            self._pinned_digests.discard(digest)
        try:
            await _call_each(self._alive(), lambda engine: self._pin_on(engine, digest, pinned))
        except AdapterError:
            await self.pin(digest, False)
            raise

    async def places(self) -> dict[str, Place]:
        """For each adapter, the nearest place that it has on any replica."""
        nearest: dict[str, Place] = {}
        for places in await _call_each(self._responsive(), EngineClient.places):
            for digest, place in places.items():
                known = nearest.get(digest)
                if known is None or _TIERS.index(place.tier) <= _TIERS.index(known.tier):
                    nearest[digest] = place
        return nearest

    async def stats(self) -> Stats:
        """The sum over all replicas. An unresponsive one counts with its latest answer."""

        async def update(engine: EngineClient) -> None:
            self._latest_stats[engine] = await engine.stats()

        await _call_each(self._responsive(), update)
        return _sum_stats([*self._latest_stats.values(), self._stats_of_dead])

    async def prepare(self, tokenizer: str, vocab: int) -> None:
        self._prepared.append((tokenizer, vocab))
        await _call_each(self._alive(), lambda engine: engine.prepare(tokenizer, vocab))

    def flush(self) -> None:
        for engine in self._alive().values():
            engine.flush()

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        for engine in self._alive().values():
            engine.set_paused(paused)

    @property
    def is_asleep(self) -> bool:
        return any(engine.is_asleep for engine in self.engines.values())

    async def sleep(self, level: int) -> None:
        if level > 0 or self._sleep is None:  # level 0 gives up nothing, so it changes no sleep
            self._sleep = _Sleep(level)
        await _call_each(self._alive(), lambda engine: engine.sleep(level))

    async def wake(self, weights: bool = True, pool: bool = True) -> None:
        """Replicas that can wake do so, even if another cannot."""
        await _call_each(self._alive(), lambda engine: engine.wake(weights, pool))
        if not self.is_asleep:
            self._sleep = None
        elif self._sleep is not None:
            self._sleep.has_weights |= weights
            self._sleep.has_pool |= pool

    def _alive(self) -> dict[int, EngineClient]:
        """The replicas that have not ended, by index. Raises `EngineError` if there is none."""
        if self.ended.done():
            raise EngineError(self.ended.result())
        alive = {index: each for index, each in self.engines.items() if not each.ended.done()}
        if not alive:
            raise EngineError("every replica has died, and is being started again.")
        return alive

    def _responsive(self) -> dict[int, EngineClient]:
        """The live replicas without those that seem frozen, unless all of them do."""
        alive = self._alive()
        responsive = {i: each for i, each in alive.items() if each.silent < _UNRESPONSIVE_SECONDS}
        return responsive or alive

    async def _pin_on(self, engine: EngineClient, digest: str, pinned: bool) -> None:
        # A replica that started after the adapter was loaded does not know it yet.
        if pinned and digest not in await engine.places():
            await engine.restage(digest)
        # The pin may have been taken back during those waits.
        await engine.pin(digest, pinned and digest in self._pinned_digests)

    async def _start_replica(self, index: int) -> None:
        """Start one replica, and add it to `engines` once it can take requests."""
        settings = self._settings
        if settings.seed is not None:  # with one seed, replicas would give equal samples
            settings = msgspec.structs.replace(settings, seed=settings.seed + index)
        is_restart = bool(self._supervisors)
        if is_restart:  # requests are checked against the first start's length, so it must stay
            settings = msgspec.structs.replace(settings, max_model_len=self.info.max_model_len)
        engine = EngineClient(settings, self._folder, self._fetch, index)
        # All replicas share one set. A restarted one would otherwise take each adapter that it
        # fetches for one that was unloaded meanwhile, and forget it at once.
        engine.staged_digests = self._staged_digests
        engine.on_eviction = partial(self._router.evicted, index)
        await engine.start()
        try:
            for tokenizer, vocab in self._prepared:
                await engine.prepare(tokenizer, vocab)
            if (sleep := self._sleep) is not None:
                await engine.sleep(sleep.level)
                if sleep.has_weights or sleep.has_pool:
                    await engine.wake(sleep.has_weights, sleep.has_pool)
            if engine.is_asleep and self._sleep is None:  # the others have woken meanwhile
                await engine.wake()
            engine.set_paused(self._paused)
        except BaseException:
            await engine.close()
            raise
        self.engines[index] = engine

    async def _supervise(self, index: int) -> None:
        """Start a replica again whenever it dies."""
        while True:
            engine = self.engines[index]
            reason = await asyncio.shield(engine.ended)
            logger.error("Replica %d is being started again: %s", index, reason)
            del self.engines[index]
            await engine.close()
            self._router.emptied(index)
            if engine in self._latest_stats:
                counts = _cumulative_only(self._latest_stats.pop(engine))
                self._stats_of_dead = _sum_stats([self._stats_of_dead, counts])
            if not await self._restart(index):
                return
            logger.info("Replica %d serves again", index)
            for digest in list(self._pinned_digests):
                try:
                    await self._pin_on(self.engines[index], digest, True)
                except ManyloraError as error:
                    logger.warning("Replica %d cannot pin %s again: %s", index, digest, error)

    async def _restart(self, index: int) -> bool:
        """Try to start a replica until it runs. If it fails while no other runs, end all."""
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                await self._start_replica(index)
                return True
            except ManyloraError as error:
                if not self.engines:
                    if not self.ended.done():  # another supervisor may have given up first
                        self.ended.set_result(f"no replica can be started: {error}")
                    return False
                logger.error("Replica %d cannot start: %s", index, error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _MAX_RETRY_SECONDS)


def connect(settings: Settings, folder: Path, fetch: FetchAdapter) -> EngineClient | Replicas:
    """The engine or engines for these settings, not yet started.

    `folder` holds the base model. A lone engine is not started again if it dies: its end is the
    server's.
    """
    if settings.replicas > 1:
        return Replicas(settings, folder, fetch)
    return EngineClient(settings, folder, fetch)


async def _call_each(
    engines: Mapping[int, EngineClient], call: Callable[[EngineClient], Awaitable[T]]
) -> list[T]:
    """Call all these replicas at once. Those that die meanwhile are left out, unless all do."""
    answers = await asyncio.gather(*map(call, engines.values()), return_exceptions=True)
    errors = [each for each in answers if isinstance(each, BaseException)]
    for error in errors:
        if not isinstance(error, EngineError) or len(errors) == len(answers):
            raise error
    return [each for each in answers if not isinstance(each, BaseException)]


def _cumulative_only(stats: Stats) -> Stats:
    """The same counts, with zeros for all that describes one moment."""
    counts = {name: getattr(stats, name) for name in _CUMULATIVE}
    return msgspec.structs.replace(_sum_stats([]), **counts)


def _sum_stats(parts: list[Stats]) -> Stats:
    """The sum of each field, also for each adapter."""
    names = [
        name for name in Stats.__struct_fields__ if name not in ("adapters", "accepted_drafts")
    ]
    sums = {name: sum(getattr(part, name) for part in parts) for name in names}
    adapters: dict[str, Activity] = defaultdict(Activity)
    for part in parts:
        for digest, activity in part.adapters.items():
            total = adapters[digest]
            for name in Activity.__struct_fields__:
                setattr(total, name, getattr(total, name) + getattr(activity, name))
    by_position = zip_longest(*(part.accepted_drafts for part in parts), fillvalue=0)
    return Stats(**sums, accepted_drafts=tuple(map(sum, by_position)), adapters=dict(adapters))
