"""One replica: it relays each call to its child, once that has the adapters that are named."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from manylora.cluster.calls import Call, Reply, failure
from manylora.cluster.child import Child
from manylora.cluster.listing import Lister, is_listing
from manylora.cluster.managing import Manager
from manylora.cluster.mirror import Mirror
from manylora.cluster.names import Authority
from manylora.cluster.store import Store
from manylora.server.faults import fault_of
from manylora.spec.errors import ManyloraError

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
            else:
                names = [name for given in call.named for name in self.child.adapters(given)]
                if call.lorax and self.child.default_adapter:
                    names.append(self.child.default_adapter)
                with self.mirror.using(names):
                    await self._prepare(call, names)
                    async with aclosing(self.child.stream(call)) as parts:
                        async for part in parts:
                            yield part
        except ManyloraError as error:
            yield failure(call, fault_of(error))

    async def _prepare(self, call: Call, names: list[str]) -> None:
        if not names:
            return
        await self.mirror.refresh()
        if not all(map(self.mirror.is_aligned, names)):
            probe = Call("GET", f"/v1/models/{self.child.bases[0]}", "", call.headers)
            if (await self.child.ask(probe)).status == 401:
                return  # a stranger starts no download, and the child refuses the call too
        await asyncio.gather(*map(self.mirror.align, names))
