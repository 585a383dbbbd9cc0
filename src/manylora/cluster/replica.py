"""One replica: it relays each call to its child, once that has the adapters that are named."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from manylora.cluster.calls import MAX_NAMED, Call, Reply, failure
from manylora.cluster.child import Child
from manylora.cluster.listing import Lister, is_listing
from manylora.cluster.managing import Manager
from manylora.cluster.mirror import Mirror
from manylora.cluster.names import Authority
from manylora.cluster.store import Store
from manylora.server.errors import error_info
from manylora.spec.errors import ManyloraError, RequestError

logger = logging.getLogger("ray.serve")
_SETTLE_SECONDS = 1


class Replica:
    def __init__(self, child: Child, names: Authority, store: Store, cache_size: int) -> None:
        self.child = child
        self.mirror = Mirror(child, names, store, cache_size)
        self._manager = Manager(child, self.mirror, names, store)
        self._lister = Lister(child, self.mirror)

    async def maintain(self) -> None:
        """Follow pins and removals, which no request may ask about."""
        while True:
            await asyncio.sleep(_SETTLE_SECONDS)
            try:
                await self.mirror.settle()
            except ManyloraError as error:
                logger.error("%s", error)

    async def relay(self, call: Call) -> AsyncGenerator[Reply | bytes, None]:
        """A `Reply`, and then its events if it streams. A second `Reply` says why they ended."""
        try:
            if call.loads is not None:  # it runs to its end, so that nothing is left half done
                reply = await asyncio.shield(self._manager.change(call))
                yield await self._lister.with_loaded(reply) if call.sglang_change else reply
            elif is_listing(call):
                yield await self._lister.answer(call)
            elif len(call.named) > MAX_NAMED:
                raise RequestError(f"a request to a cluster may name {MAX_NAMED} adapters at most.")
            else:
                names = [name for given in call.named for name in self.child.adapters(given)]
                if call.lorax and (default := self.child.settings["default_adapter"]):
                    names.append(default)
                with self.mirror.using(names):
                    await self._prepare(call, names)
                    async with aclosing(self.child.stream(call)) as parts:
                        async for part in parts:
                            yield part
        except ManyloraError as error:
            yield failure(call, error_info(error))

    async def _prepare(self, call: Call, names: list[str]) -> None:
        if not names:
            return
        await self.mirror.refresh()
        missing = await self._missing(call)
        if missing or not all(map(self.mirror.is_aligned, names)):
            probe = Call("GET", f"/v1/models/{self.child.bases[0]}", "", call.headers)
            if (await self.child.ask(probe)).status == 401:
                return  # a stranger starts no download, and the child refuses the call too
        for name in missing:
            await asyncio.shield(self._manager.fetch(name))
            await self.mirror.refresh()
        await asyncio.gather(*map(self.mirror.align, names))

    async def _missing(self, call: Call) -> list[str]:
        """What the child would fetch for itself alone."""
        return [
            given
            for given in (call.fetchable if self.child.settings["fetch_adapters"] else ())
            if self._manager.is_valid(given) and not await self._knows(given)
        ]

    async def _knows(self, given: str) -> bool:
        for name in self.child.adapters(given):
            if self.mirror.table.live(name):
                return True
            await self.mirror.align(name)
            if await self.child.has(name):
                return True
        return False
