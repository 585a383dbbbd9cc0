"""Several engines that the front uses as it would one `EngineClient`."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from manylora.adapters.canonical import Adapter
from manylora.engine.client import EngineClient, Fetch
from manylora.engine.router import Router
from manylora.spec.errors import AdapterError, EngineError, ManyloraError
from manylora.spec.messages import Activity, EngineInfo, Output, Place, Request, Stats
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")
T = TypeVar("T")
_RETRY_SECONDS = (1, 60)  # at first, and at most
_DOUBT_SECONDS = 3
_TIERS = ("device", "host", "source")


class Replicas:
    """An adapter is staged on all of them. One that dies is started again, and fetches on demand.

    They count as ended only when a start fails while none is running.
    """

    info: EngineInfo

    def __init__(self, settings: Settings, folder: Path, fetch: Fetch) -> None:
        self._settings, self._folder, self._fetch = settings, folder, fetch
        self._router = Router(settings.replicas)
        #: By replica, those that have started and not been found dead.
        self.engines: dict[int, EngineClient] = {}
        self._open: dict[int, tuple[Request, int]] = {}  # by id
        self._kept: set[str] = set()
        self._pins: set[str] = set()
        self._prepared: list[tuple[str, int]] = []
        self._past: list[Stats] = []  # of dead engines, so that counts never fall
        self._latest: dict[EngineClient, Stats] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def start(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for index in range(self._settings.replicas):
                    tasks.create_task(self._start(index))
        except BaseException as error:
            await self.close()
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
        self.info = min((each.info for each in self.engines.values()), key=lambda i: i.pool_pages)
        self._keepers = [asyncio.create_task(self._keep(index)) for index in self.engines]

    async def close(self) -> None:
        if not self.ended.done():
            self.ended.set_result("the engine was closed.")
        for keeper in self._keepers:
            keeper.cancel()
        for engine in list(self.engines.values()):
            await engine.close()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def check(self) -> None:
        self._alive()

    def submit(
        self, requests: list[Request], listener: Callable[[Output], None], again: bool = True
    ) -> None:
        """A request whose replica dies before its first token moves, once: it may be the cause."""
        unheard = {request.id for request in requests if again}

        def relay(output: Output) -> None:
            if output.finish or output.failure:
                request, index = self._open.pop(output.id)
                self._router.done(request, index)
                if output.id in unheard and output.failure and output.failure.kind == "engine":
                    with suppress(EngineError):
                        return self.submit([request], listener, again=False)
            unheard.discard(output.id)
            listener(output)

        awake, routed = self._awake(), defaultdict(list)
        for request in requests:
            routed[index := self._router.route(request, awake)].append(request)
            self._open[request.id] = request, index
        for index, some in routed.items():
            awake[index].submit(some, relay)

    def cancel(self, request_id: int) -> None:
        if found := self._open.pop(request_id, None):
            self._router.done(*found)
            self.engines[found[1]].cancel(request_id)

    async def stage(self, adapter: Adapter) -> None:
        self._kept.add(adapter.digest)
        await self._on_all(lambda engine: engine.stage(adapter))

    def forget(self, digest: str) -> None:
        self._kept.discard(digest)
        self._pins.discard(digest)
        self._router.forget(digest)
        for engine in self.engines.values():
            engine.forget(digest)

    async def pin(self, digest: str, pinned: bool) -> None:
        (self._pins.add if pinned else self._pins.discard)(digest)
        try:
            await self._on_all(lambda engine: self._pin(engine, digest, pinned), frozen=True)
        except AdapterError:
            await self.pin(digest, False)
            raise

    async def places(self) -> dict[str, Place]:
        """The nearest on any replica."""
        found = [each for p in await self._on_all(EngineClient.places) for each in p.items()]
        return dict(sorted(found, key=lambda pair: -_TIERS.index(pair[1].tier)))

    async def stats(self) -> Stats:
        async def ask(engine: EngineClient) -> None:
            self._latest[engine] = await engine.stats()

        await self._on_all(ask)
        return _total([*self._latest.values(), *self._past])

    async def prepare(self, tokenizer: str, vocab: int) -> None:
        self._prepared.append((tokenizer, vocab))
        await self._on_all(lambda engine: engine.prepare(tokenizer, vocab), frozen=True)

    def flush(self) -> None:
        for engine in self._alive().values():
            engine.flush()

    def _alive(self) -> dict[int, EngineClient]:
        if self.ended.done():
            raise EngineError(self.ended.result())
        if not (alive := {i: each for i, each in self.engines.items() if not each.ended.done()}):
            raise EngineError("every replica has died, and is being started again.")
        return alive

    def _awake(self) -> dict[int, EngineClient]:
        """Without those that seem frozen, unless all do."""
        alive = self._alive()
        return {i: each for i, each in alive.items() if each.silent < _DOUBT_SECONDS} or alive

    async def _on_all(
        self, call: Callable[[EngineClient], Awaitable[T]], frozen: bool = False
    ) -> list[T]:
        """Replicas that die meanwhile are left out."""
        engines = (self._alive() if frozen else self._awake()).values()
        answers = await asyncio.gather(*map(call, engines), return_exceptions=True)
        errors = [each for each in answers if isinstance(each, BaseException)]
        for error in errors:
            if not isinstance(error, EngineError) or len(errors) == len(answers):
                raise error
        return [each for each in answers if not isinstance(each, BaseException)]

    async def _pin(self, engine: EngineClient, digest: str, pinned: bool) -> None:
        if pinned and digest not in await engine.places():  # it has started since the load
            await engine.restage(digest)
        await engine.pin(digest, pinned and digest in self._pins)

    async def _start(self, index: int) -> None:
        settings = self._settings
        if settings.seed is not None:  # or replicas would give equal samples
            settings = msgspec.structs.replace(settings, seed=settings.seed + index)
        if self._keepers:  # requests have been checked against it
            settings = msgspec.structs.replace(settings, max_model_len=self.info.max_model_len)
        engine = EngineClient(settings, self._folder, self._fetch, index)
        engine.kept, engine.on_eviction = self._kept, partial(self._router.evicted, index)
        await engine.start()
        try:
            for each in self._prepared:  # before any request is sent to it
                await engine.prepare(*each)
        except BaseException:
            await engine.close()
            raise
        self.engines[index] = engine

    async def _keep(self, index: int) -> None:
        while True:
            reason = await asyncio.shield((engine := self.engines[index]).ended)
            logger.error("Replica %d is being started again: %s", index, reason)
            await self.engines.pop(index).close()
            self._router.emptied(index)
            if last := self._latest.pop(engine, None):
                self._past = [_total([_counts(last), *self._past])]
            pause = _RETRY_SECONDS[0]
            while index not in self.engines:
                try:
                    await self._start(index)
                except ManyloraError as error:
                    if not self.engines:
                        return self.ended.set_result(f"no replica can be started: {error}")
                    logger.error("Replica %d cannot start: %s", index, error)
                    await asyncio.sleep(pause := min(2 * pause, _RETRY_SECONDS[1]))
            logger.info("Replica %d serves again", index)
            for digest in list(self._pins):
                try:
                    await self._pin(self.engines[index], digest, True)
                except ManyloraError as error:
                    logger.warning("Replica %d cannot pin %s again: %s", index, digest, error)


def connect(settings: Settings, folder: Path, fetch: Fetch) -> EngineClient | Replicas:
    """Still to be started. A lone engine is not started again: its end is the server's."""
    return (Replicas if settings.replicas > 1 else EngineClient)(settings, folder, fetch)


def _counts(stats: Stats) -> Stats:
    """Without what describes a moment."""
    kept = ("steps", "preemptions", "adapter_loads", "adapter_evictions", "late_compiles")
    zeros = {name: 0 for name in stats.__struct_fields__ if name not in kept}
    return msgspec.structs.replace(stats, **zeros | {"adapters": {}})


def _total(parts: list[Stats]) -> Stats:
    names = (name for name in Stats.__struct_fields__ if name != "adapters")
    rows = defaultdict(list)
    for part in parts:
        for digest, activity in part.adapters.items():
            rows[digest].append(msgspec.structs.astuple(activity))
    return Stats(
        **{name: sum(getattr(part, name) for part in parts) for name in names},
        adapters={d: Activity(*map(sum, zip(*each, strict=True))) for d, each in rows.items()},
    )
