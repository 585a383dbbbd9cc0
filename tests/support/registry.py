"""What a registry needs around it in a test."""

import asyncio
from functools import wraps

from manylora.adapters.canonical import Adapter
from manylora.adapters.digest import seal
from manylora.adapters.registry.registry import Upload
from manylora.adapters.storage.adapter_files import CONFIG, WEIGHTS
from manylora.spec.errors import AdapterError
from tests.support.deadlines import run_async


def make_adapter(modules):
    return seal(Adapter("", dict(modules)), modules[min(modules)].a.dtype)


def in_a_loop(test):
    """Run an async test, with one deadline for everything that it awaits."""

    @wraps(test)
    def run(*args, **kwargs):
        run_async(test(*args, **kwargs))

    return run


class Store:
    """Like an engine, it keeps what was sent to it even if the sender stops waiting."""

    def __init__(self):
        self.digests, self.pins = set(), set()
        self.most_pins = 100
        self.refusal = None
        self.called = asyncio.Event()
        self.open = asyncio.Event()
        self.open.set()

    async def stage(self, adapter):
        self.called.set()
        await asyncio.shield(self._arrive(adapter.digest))

    async def _arrive(self, digest):
        await self.open.wait()
        if self.refusal:
            raise AdapterError(self.refusal)
        self.digests.add(digest)

    def forget(self, digest):
        self.digests.discard(digest)
        self.pins.discard(digest)

    async def pin(self, digest, pinned):
        assert digest in self.digests
        if pinned and len(self.pins | {digest}) > self.most_pins:
            raise AdapterError("too many pins")
        (self.pins.add if pinned else self.pins.discard)(digest)

    def stall(self):
        self.called.clear()
        self.open.clear()


async def settle():
    """Wait for what has been left running."""
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others)
    await asyncio.sleep(0)


async def digest_of(registry, name):
    """As a request gets it, and as it is read again."""
    entry = await registry.resolve(name)
    try:
        assert (await registry.fetch(entry.digest)).digest == entry.digest
    finally:
        registry.release(entry)
    return entry.digest


def upload(folder):
    return Upload((folder / CONFIG).read_bytes(), (folder / WEIGHTS[0]).read_bytes())
