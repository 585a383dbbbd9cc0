"""The front's end of the line to an engine process."""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from manylora.adapters.canonical import Adapter, encode
from manylora.engine.child_process import start_child
from manylora.engine.wire import SILENCE_SECONDS, Launch, open_socket
from manylora.spec import messages
from manylora.spec.errors import AdapterError, EngineError, ManyloraError, ModelError
from manylora.spec.messages import EngineInfo, Failure, Output, Request, Stats
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")
_POLL_SECONDS = 0.2
_TRANSFERS = 4  # adapters on their way to the engine at once, which bounds their memory
_ENVIRONMENT = {  # of the engine, where the user has not set them
    # Each adapter arrives in a new buffer, and touching that in small pages outlasts the copy.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # Idle threads that spin for long make a CPU that has other work several times slower.
    "GOMP_SPINCOUNT": "3000",
}


Fetch = Callable[[str], Awaitable[Adapter]]


class EngineClient:
    """Use it from one event loop: `await start()`, then the rest, then `await close()`.

    `fetch` reads an adapter again, by digest, when a request needs one that the engine has
    dropped from its host cache. If it raises, those requests fail with its message.
    """

    info: EngineInfo

    def __init__(self, settings: Settings, folder: Path, fetch: Fetch, replica: int = 0) -> None:
        self._fetch = fetch
        self._sockets = tempfile.mkdtemp(prefix="manylora-")  # only this user may enter it
        self._launch = Launch(settings, str(folder), self._sockets, replica)
        self._context = zmq.asyncio.Context()
        self._commands = open_socket(zmq.Context(self._context), self._sockets, "commands", True)
        self._adapters = open_socket(zmq.Context(self._context), self._sockets, "adapters", True)
        self._events = open_socket(self._context, self._sockets, "events", True)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._listeners: dict[int, Callable[[Output], None]] = {}
        self._staging: dict[str, asyncio.Future[Any]] = {}
        self.kept: set[str] = set()  # staged, and not forgotten since
        self.silent = 0.0  # seconds since it was last heard
        self._label = f"replica {replica}: " * (settings.replicas > 1)
        self.on_eviction: Callable[[list[str]], None] = lambda digests: None
        self._replies: deque[asyncio.Future[Any]] = deque()  # they come in the order of asking
        self._transfers = asyncio.Semaphore(_TRANSFERS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        #: Resolves, with the reason, when the engine has died or was closed.
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def pid(self) -> int:
        """Of rank 0."""
        return self._processes[0].pid

    async def start(self) -> None:
        """Return once the engine is ready. Raises `ModelError` or `EngineError`."""
        settings = self._launch.settings
        for rank in reversed(range(1 if settings.torchrun else settings.tp)):
            peers = [] if rank else [process.pid for process in self._processes]
            launch = msgspec.structs.replace(self._launch, rank=rank, peers=peers)
            self._processes.insert(0, _start(launch))
        self._spawn(self._receive())
        try:
            self.info = await self._wait(self._ready)
        except BaseException:
            await self.close()
            raise

    def check(self) -> None:
        if self.ended.done():
            raise EngineError(self.ended.result())

    def submit(self, requests: list[Request], listener: Callable[[Output], None]) -> None:
        """Start requests together. `listener` gets each one's outputs, through to the last."""
        self._send(messages.Add(requests))
        self._listeners.update({request.id: listener for request in requests})

    def cancel(self, request_id: int) -> None:
        """End a request, if it still runs. Its listener hears no more of it."""
        if self._listeners.pop(request_id, None) is not None:
            self._send(messages.Cancel(request_id))

    async def stage(self, adapter: Adapter) -> None:
        """Put an adapter in the host cache. Raises `AdapterError` if it can never be served."""
        self.kept.add(adapter.digest)
        await self._transfer(adapter)

    def forget(self, digest: str) -> None:
        """Free an adapter's memory once its requests have ended."""
        self.kept.discard(digest)
        if not self.ended.done():
            self._send(messages.Forget(digest))

    async def pin(self, digest: str, pinned: bool) -> None:
        """Keep a staged adapter in the pool, until the opposite call or `forget`.

        Raises `AdapterError` if pinned adapters would take more than half of the pool.
        """
        if refusal := (await self._ask(messages.Pin(digest, pinned))).refusal:
            raise AdapterError(refusal)

    async def places(self) -> dict[str, messages.Place]:
        """Where each adapter that was staged and not forgotten is now, by digest."""
        return (await self._ask(messages.GetPlaces())).adapters

    async def stats(self) -> Stats:
        return await self._ask(messages.GetStats())

    async def prepare(self, tokenizer: str, vocab: int) -> None:
        """Load a tokenizer for grammars now, which else holds up the step that first needs it."""
        self._send(messages.Prepare(tokenizer, vocab))
        await self.stats()  # which is answered after it

    def flush(self) -> None:
        """Drop the cached prefixes that no request uses, before any later request starts."""
        self._send(messages.Flush())

    async def close(self) -> None:
        """End the process, which frees its device. Open requests fail."""
        self._end("the engine was closed.")
        for task in self._tasks:
            task.cancel()
        for process in self._processes:
            with process:  # closes its stdin, and waits
                pass
        for socket in (self._commands, self._adapters, self._events):
            socket.close()
        self._context.term()
        shutil.rmtree(self._sockets, ignore_errors=True)

    def _send(self, message: messages.ToEngine) -> None:
        self.check()
        self._commands.send(msgspec.msgpack.encode(message))

    async def _ask(self, question: messages.ToEngine) -> Any:
        self._send(question)
        self._replies.append(reply := self._ready.get_loop().create_future())
        return await self._wait(reply)

    async def _wait(self, reply: asyncio.Future[Any]) -> Any:
        await asyncio.wait([reply, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            self.check()
        return reply.result()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _receive(self) -> None:
        decoder = msgspec.msgpack.Decoder(messages.FromEngine)
        try:
            while not self.ended.done():
                if await self._events.poll(_POLL_SECONDS * 1000):
                    self._handle(decoder.decode(await self._events.recv()))
                    self.silent = 0
                elif statuses := [s for p in self._processes if (s := p.poll()) is not None]:
                    self._end(f"the engine died with exit status {min(statuses)}; see its log.")
                elif self.silent > SILENCE_SECONDS:
                    self._end(f"the engine has been frozen for {SILENCE_SECONDS} seconds.")
                elif self._ready.done():
                    self.silent += _POLL_SECONDS
        except Exception as error:
            logger.exception("cannot follow the engine")
            self._end(f"the line to the engine broke: {error!r}")

    def _handle(self, message: messages.FromEngine) -> None:
        match message:
            case messages.Outputs(outputs):
                for output in outputs:
                    self._deliver(output)
            case messages.Staged(digest, refusal):
                self._staging.pop(digest).set_result(refusal)
            case messages.Fetch(digest):
                self._spawn(self.restage(digest))
            case messages.Log(level, text):
                logger.log(level, "%s%s", self._label, text)
            case messages.Evicted(digests):
                self.on_eviction(digests)
            case messages.Ended(reason):
                self._end(f"the engine has ended: {reason}")
            case messages.Refused(text) if not self._ready.done():  # each rank may say so
                self._ready.set_exception(ModelError(text))
            case Stats() | messages.Places() | messages.Pinned():
                self._replies.popleft().set_result(message)
            case EngineInfo():
                self._ready.set_result(message)

    def _deliver(self, output: Output) -> None:
        if (listener := self._listeners.get(output.id)) is not None:
            if output.finish or output.failure:
                del self._listeners[output.id]
            listener(output)

    async def _transfer(self, adapter: Adapter) -> None:
        async with self._transfers:
            frames = await asyncio.to_thread(encode, adapter)
            self.check()
            if (staged := self._staging.get(adapter.digest)) is None:
                staged = self._staging[adapter.digest] = self._ready.get_loop().create_future()
                self._adapters.send_multipart(frames, copy=False)
            if refusal := await self._wait(staged):
                raise AdapterError(refusal)

    async def restage(self, digest: str) -> None:
        """Read an adapter again and stage it. If that fails, so do the requests for it."""
        try:
            await self._transfer(await self._fetch(digest))
            if digest not in self.kept:  # its `Forget` may have overtaken the weights
                self.forget(digest)
        except Exception as error:
            if not isinstance(error, ManyloraError):
                logger.exception("cannot read adapter %s again", digest)
            if not self.ended.done():
                self._send(messages.Unavailable(digest, str(error)))

    def _end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)
            for process in self._processes:
                process.kill()  # it holds nothing that needs saving
            listeners, self._listeners = self._listeners, {}
            for request_id, listener in listeners.items():
                listener(Output(request_id, failure=Failure("engine", reason)))


def _start(launch: Launch) -> subprocess.Popen[bytes]:
    # A fresh interpreter imports nothing of the caller's, so scripts need no `__main__` guard.
    # It has its own session so that Ctrl-C reaches only the front, and ends with its stdin.
    return start_child(
        [sys.executable, "-P", "-m", "manylora.engine", msgspec.json.encode(launch)],
        stdin=subprocess.PIPE,
        stdout=2,
        start_new_session=True,
        env={**_ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
