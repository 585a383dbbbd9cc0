"""Takes adapters into the host cache. Threads lay them out and copy; the loop only keeps books."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from manylora.adapters.canonical import Adapter
from manylora.adapters.packing import Packing
from manylora.engine.followers import Followers, Offer
from manylora.engine.pacing import Pacer
from manylora.runner.runner import Runner
from manylora.scheduler.cache.pool import Block
from manylora.scheduler.scheduler import Scheduler
from manylora.spec.errors import AdapterError
from manylora.spec.messages import Staged
from manylora.spec.plan import Footprint
from manylora.spec.settings import format_size

T = TypeVar("T")


class _Laid(NamedTuple):
    footprint: Footprint  # on the rank that needs most
    packing: Packing
    offer: Offer


class Intake:
    def __init__(self, runner: Runner, scheduler: Scheduler, followers: Followers) -> None:
        self._runner, self._adapters, self._followers = runner, scheduler.adapters, followers
        self._threads = ThreadPoolExecutor(4, "intake")
        self.pacer = Pacer()
        self._offered: deque[Future[tuple[str, _Laid | AdapterError]]] = deque()
        self._writing: deque[tuple[str, Footprint, Block, Future[None]]] = deque()
        #: Becomes readable when a thread has finished something for `advance` to pick up.
        self.doorbell, self._ring = os.pipe()

    def offer(self, adapter: Callable[[], Adapter]) -> None:
        self._offered.append(self._submit(lambda: self._lay_out(adapter())))

    def ring(self) -> None:
        os.write(self._ring, b".")

    def silence(self) -> None:
        """Reset the doorbell, once it has rung."""
        os.read(self.doorbell, 4096)

    def advance(self) -> list[Staged]:
        news = []
        while self._writing and self._writing[0][-1].done():
            digest, footprint, block, written = self._writing.popleft()
            try:
                written.result()
            except (AdapterError, MemoryError, RuntimeError) as error:
                self._adapters.host.release(block)
                news.append(Staged(digest, f"the host has no memory for it: {error}"))
            else:
                self._adapters.staged(digest, footprint, block)
                news.append(Staged(digest))
        while self._offered and self._offered[0].done():
            digest, laid = self._offered[0].result()
            if isinstance(laid, AdapterError):
                news.append(Staged(digest, str(laid)))
            elif held := self._adapters.host.find(digest):
                self._adapters.host.hold(held)
                self._adapters.staged(digest, laid.footprint, held)
                news.append(Staged(digest))
            elif not self._write(digest, laid):
                # The pages are held by writes, which ring when they end, or for loads, which the
                # loop is busy with. Its last step before it sleeps may be the one that frees them.
                if not self._writing:
                    self.ring()
                break
            self._offered.popleft()
        return news

    def _lay_out(self, adapter: Adapter) -> tuple[str, _Laid | AdapterError]:
        ops = self._runner.ops
        try:
            packing = Packing(adapter, ops.config.sites, ops.config.layout, self.pacer.pause)
            offer = self._followers.offer(adapter, self.pacer.pause)
            pages = max(packing.footprint.pages, offer.pages)
            footprint = msgspec.structs.replace(packing.footprint, pages=pages)
            self._check(footprint)
        except AdapterError as error:
            return adapter.digest, error
        return adapter.digest, _Laid(footprint, packing, offer)

    def _check(self, footprint: Footprint) -> None:
        ops = self._runner.ops
        tiers = (
            (
                "pool",
                "--pool-size",
                self._adapters.pool.size,
                ops.config.layout.tables,
            ),  # and a block
            ("host cache", "--host-cache", self._adapters.host.size, 0),
        )
        for name, flag, size, spare in tiers:
            if footprint.pages + spare > size:
                takes, has = (
                    format_size(n * ops.config.layout.page_bytes) for n in (footprint.pages, size)
                )
                raise AdapterError(
                    f"it takes {takes}, too much for a {name} of {has}. Raise {flag}."
                )
        if footprint.rank > ops.config.limits.rank_tokens:
            raise AdapterError(f"its rank is above the limit of {ops.config.limits.rank_tokens}.")

    def _write(self, digest: str, laid: _Laid) -> bool:
        if (block := self._adapters.allocate_on_host(laid.footprint)) is None:
            return False
        pages = list(block.pages)
        own = partial(self._runner.host_cache.write, laid.packing, pages)
        written = self._submit(partial(laid.offer.write, pages, own))
        self._writing.append((digest, laid.footprint, block, written))
        return True

    def _submit(self, job: Callable[[], T]) -> Future[T]:
        future = self._threads.submit(job)
        future.add_done_callback(lambda _: self.ring())
        return future
