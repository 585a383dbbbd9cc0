"""Starts an engine's processes and talks to them, from the front's event loop.

To *stage* an adapter is to send its weights to the engine's host cache, from where the engine
copies them to the device when a request needs them. The engine knows an adapter only by its
*digest*, a hash of its content. The *front* is this process, that of the HTTP server or of `LLM`.
The *pool* is the device memory that the KV cache and adapters share.
"""

import asyncio
import logging
import os
import shutil
import socket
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
from manylora.engine.flow_control import ReceiptSender
from manylora.engine.front.child_process import start_child
from manylora.engine.front.output_queue import Listener, OutputQueue
from manylora.engine.wire import SILENCE_SECONDS, EngineLaunch, open_socket, send_adapter
from manylora.spec import messages
from manylora.spec.errors import AdapterError, EngineError, ManyloraError, ModelError, WakeError
from manylora.spec.messages import EngineInfo, Failure, Request, Stats
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")
_POLL_SECONDS = 0.2  # how often a silent engine's processes are looked at
_MAX_TRANSFERS = 4  # adapters on their way to the engine at once, which bounds their memory
#: The engine's environment variables, where the user has not set them.
_ENVIRONMENT = {
    # An adapter that is sent needs a new buffer, which is slow to touch in small pages.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # Idle threads that spin for long make a CPU that has other work several times slower.
    "GOMP_SPINCOUNT": "3000",
}

#: Reads the adapter with this digest from its source again.
FetchAdapter = Callable[[str], Awaitable[Adapter]]


class EngineClient:
    """One engine. Use it from one event loop: `await start()`, the rest, then `await close()`.

    `fetch` is called when a request needs an adapter that the engine has dropped from its host
    cache. If it raises, the requests for that adapter fail with its message.
    """

    info: EngineInfo  # once it has started

    def __init__(
        self, settings: Settings, folder: Path, fetch: FetchAdapter, replica: int = 0
    ) -> None:
        self._loop = asyncio.get_running_loop()
        #: Resolves, with the reason, when the engine has died or was closed.
        self.ended: asyncio.Future[str] = self._loop.create_future()
        #: The digests that were staged and not forgotten since.
        self.staged_digests: set[str] = set()
        #: From a call to `sleep` until both the weights and the pool are back.
        self.is_asleep = False
        #: Seconds since the engine was last heard. Requests avoid a replica that is long silent.
        self.silent = 0.0
        #: Is called with the digests of adapters that had to leave the device's pool, so that the
        #: router between replicas knows which replica has which.
        self.on_eviction: Callable[[list[str]], None] = lambda digests: None

        self._fetch = fetch
        self._log_prefix = f"replica {replica}: " if settings.replicas > 1 else ""
        self._sockets = tempfile.mkdtemp(prefix="manylora-")  # only this user may enter it
        self._launch = EngineLaunch(settings, str(folder), self._sockets, replica)
        self._context = zmq.asyncio.Context()
        plain_context = zmq.Context(self._context)  # sends never block, so they need no `await`
        self._commands = open_socket(plain_context, self._sockets, "commands", front=True)
        self._adapters = open_socket(plain_context, self._sockets, "adapters", front=True)
        # Weights in shared memory are sent as a file descriptor, which ZeroMQ cannot carry.
        self._descriptors, self._engines_descriptors = socket.socketpair()
        self._receipts = open_socket(plain_context, self._sockets, "receipts", front=True)
        self._events = open_socket(self._context, self._sockets, "events", front=True)
        self._plain_events: zmq.Socket[bytes] = zmq.Socket(self._events)  # reads without a future
        self._decoder = msgspec.msgpack.Decoder(messages.FromEngine)
        self._processes: list[subprocess.Popen[bytes]] = []  # by rank
        self._tasks: set[asyncio.Task[None]] = set()
        self._transfers = asyncio.Semaphore(_MAX_TRANSFERS)
        # Those who wait for something from the engine.
        self._ready: asyncio.Future[EngineInfo] = self._loop.create_future()
        self._outputs = OutputQueue(ReceiptSender(self._receipts).confirm)
        self._staging: dict[str, asyncio.Future[str | None]] = {}  # by digest; gives any refusal
        # By digest too. The engine may read these frames in place, until it has answered.
        self._lent: dict[str, list[memoryview]] = {}
        self._replies: deque[asyncio.Future[Any]] = deque()  # they come in the order of asking

    @property
    def pid(self) -> int:
        """The process id of rank 0."""
        return self._processes[0].pid

    async def start(self) -> None:
        """Return once the engine is ready. Raises `ModelError` or `EngineError`."""
        settings = self._launch.settings
        ranks = 1 if settings.torchrun else settings.tp  # torchrun starts the other ranks itself
        for rank in reversed(range(ranks)):  # rank 0 comes last, to be told the others' ids
            launch = msgspec.structs.replace(self._launch, rank=rank)
            if rank == 0:
                launch.peers = [process.pid for process in self._processes]
                launch.descriptors = self._engines_descriptors.fileno()
            self._processes.insert(0, _start_process(launch))
        self._spawn(self._receive())
        try:
            self.info = await self._wait(self._ready)
        except BaseException:
            await self.close()
            raise

    def check(self) -> None:
        """Raise `EngineError` if the engine has ended."""
        if self.ended.done():
            raise EngineError(self.ended.result())

    def submit(self, requests: list[Request], listener: Listener) -> None:
        """Start requests together. `listener` gets each one's outputs, through to the last."""
        self._send(messages.Add.pack(requests))
        for request in requests:
            self._outputs.open(request, listener)

    def cancel(self, request_id: int) -> None:
        """End a request, if it still runs. Its listener hears no more of it."""
        if self._outputs.close(request_id):
            self._send(messages.Cancel(request_id))

    async def stage(self, adapter: Adapter) -> None:
        """Put an adapter in the host cache. Raises `AdapterError` if it can never be served."""
        self.staged_digests.add(adapter.digest)
        await self._transfer(adapter)

    async def restage(self, digest: str) -> None:
        """Read an adapter again and stage it. If that fails, so do the requests for it.

        An engine needs this if it has dropped the adapter, or was started after it was staged.
        """
        try:
            await self._transfer(await self._fetch(digest))
            # If it was forgotten meanwhile, that command may have arrived before the weights.
            if digest not in self.staged_digests:
                self.forget(digest)
        except Exception as error:
            if not isinstance(error, ManyloraError):
                logger.exception("cannot read adapter %s again", digest)
            if not self.ended.done():
                self._send(messages.Unavailable(digest, str(error)))

    def forget(self, digest: str) -> None:
        """Free an adapter's memory once its requests have ended."""
        self.staged_digests.discard(digest)
        if not self.ended.done():
            self._send(messages.Forget(digest))

    async def pin(self, digest: str, pinned: bool) -> None:
        """Keep a staged adapter in the device's pool, until the opposite call or `forget`.

        Raises `AdapterError` if pinned adapters would take more than half of the pool.
        """
        reply: messages.Pinned = await self._ask(messages.Pin(digest, pinned))
        if reply.refusal:
            raise AdapterError(reply.refusal)

    async def places(self) -> dict[str, messages.Place]:
        """Where each adapter that was staged and not forgotten is now, by digest."""
        reply: messages.Places = await self._ask(messages.GetPlaces())
        return reply.adapters

    async def stats(self) -> Stats:
        return await self._ask(messages.GetStats())

    async def prepare(self, tokenizer: str, vocab: int) -> None:
        """Load a tokenizer for grammars now, or it would hold up the step that first needs it.

        `tokenizer` is the path of a tokenizer.json, and `vocab` is the model's vocabulary size.
        """
        self._send(messages.Prepare(tokenizer, vocab))
        await self.stats()  # commands are handled in order, so this waits for the loading

    def flush(self) -> None:
        """Drop the cached prefixes that no request uses, before any later request starts."""
        self._send(messages.Flush())

    def set_paused(self, paused: bool) -> None:
        """Stop computing tokens, or go on. Requests keep their places, and new ones wait."""
        self._send(messages.Pause(paused))

    async def sleep(self, level: int) -> None:
        """Stop computing until `wake`. Requests wait meanwhile.

        Level 0 does no more. Level 1 also preempts the running requests, frees the KV cache and
        moves the weights to host memory. Level 2 drops the weights instead of moving them.
        """
        self.is_asleep = True
        await self._ask(messages.Sleep(level))

    async def wake(self, weights: bool = True, pool: bool = True) -> None:
        """Take back these parts. If that fails with a `WakeError`, it can be called again."""
        state: messages.SleepState = await self._ask(messages.Wake(weights, pool))
        if state.refusal:
            raise WakeError(f"cannot wake up: {state.refusal}")

    async def close(self) -> None:
        """End the processes, which frees their devices. Open requests fail."""
        self._end("the engine was closed.")
        for task in self._tasks:
            task.cancel()
        for process in self._processes:
            with process:  # leaving this block closes its stdin and waits for it
                pass
        for end in (self._commands, self._adapters, self._receipts, self._events):
            end.close()
        self._descriptors.close()
        self._engines_descriptors.close()
        self._lent.clear()
        self._context.term()
        shutil.rmtree(self._sockets, ignore_errors=True)

    # Sending

    def _send(self, message: messages.ToEngine) -> None:
        self.check()
        self._commands.send(msgspec.msgpack.encode(message))

    async def _ask(self, question: messages.ToEngine) -> Any:
        """Send a command that has a reply, and return that reply."""
        self._send(question)
        reply = self._loop.create_future()
        self._replies.append(reply)
        return await self._wait(reply)

    async def _transfer(self, adapter: Adapter) -> None:
        """Send an adapter's weights, unless they are on their way, and wait for the verdict."""
        async with self._transfers:
            frames = await asyncio.to_thread(encode, adapter)
            self.check()
            if adapter.digest not in self._staging:
                send_adapter(self._adapters, self._descriptors, frames)
                self._staging[adapter.digest] = self._loop.create_future()
                self._lent[adapter.digest] = frames
            refusal = await self._wait(self._staging[adapter.digest])
            if refusal:
                raise AdapterError(refusal)

    async def _wait(self, reply: asyncio.Future[Any]) -> Any:
        """The result of `reply`. Raises `EngineError` if the engine ends first."""
        await asyncio.wait([reply, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            self.check()
        return reply.result()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        """Run `work` in the background, until it is done or the client closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # Receiving

    async def _receive(self) -> None:
        """Handle the engine's events, and watch for its death, until it ends."""
        try:
            while not self.ended.done():
                if self._outputs or await self._events.poll(_POLL_SECONDS * 1000):
                    self._read_events()
                    self._outputs.deliver_round()
                    await asyncio.sleep(0)  # the streams that have news write it now
                else:
                    self._check_silent_engine()
        except Exception as error:
            logger.exception("cannot follow the engine")
            self._end(f"the line to the engine broke: {error!r}")

    def _read_events(self) -> None:
        """Handle the events that have queued up. Flow control bounds how many those are."""
        while not self.ended.done():
            try:
                data = self._plain_events.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            self.silent = 0
            self._handle(self._decoder.decode(data))

    def _check_silent_engine(self) -> None:
        """After a poll without events: end the client if the engine has died or is frozen."""
        statuses = [process.poll() for process in self._processes]
        exit_statuses = [status for status in statuses if status is not None]
        if exit_statuses:
            # A signal gives a negative status, so `min` reports a killed rank before any other.
            self._end(f"the engine died with exit status {min(exit_statuses)}; see its log.")
        elif self.silent > SILENCE_SECONDS:
            self._end(f"the engine has been frozen for {SILENCE_SECONDS} seconds.")
        elif self._ready.done():  # heartbeats begin only then
            self.silent += _POLL_SECONDS

    def _handle(self, message: messages.FromEngine) -> None:
        """Act on one event. A heartbeat needs no case, since any event resets `silent`."""
        match message:
            case messages.Outputs(outputs):
                self._outputs.put(outputs)
            case messages.Staged(digest, refusal):
                del self._lent[digest]
                self._staging.pop(digest).set_result(refusal)
            case messages.Fetch(digest):
                self._spawn(self.restage(digest))
            case messages.Log(level, text):
                logger.log(level, "%s%s", self._log_prefix, text)
            case messages.Evicted(digests):
                self.on_eviction(digests)
            case messages.Ended(reason):
                self._outputs.deliver_all()
                self._end(f"the engine has ended: {reason}")
            case messages.Refused(text) if not self._ready.done():  # each rank may say so
                self._ready.set_exception(ModelError(text))
            case Stats() | messages.Places() | messages.Pinned():
                self._reply(message)
            case messages.SleepState(is_asleep):
                self.is_asleep = is_asleep
                self._reply(message)
            case EngineInfo():
                self._ready.set_result(message)

    def _reply(self, message: messages.FromEngine) -> None:
        """Answer the oldest question. Who asked it can rely on having had all earlier outputs."""
        self._outputs.deliver_all()
        self._replies.popleft().set_result(message)

    def _end(self, reason: str) -> None:
        """Kill the processes and fail the open requests, unless that has been done."""
        if self.ended.done():
            return
        self.ended.set_result(reason)
        for process in self._processes:
            process.kill()  # it holds nothing that needs saving
        self._outputs.fail_all(Failure("engine", reason))


def _start_process(launch: EngineLaunch) -> subprocess.Popen[bytes]:
    """Start one rank. It exits when its stdin closes, and so never outlives the front."""
    # A fresh interpreter imports nothing of the caller's, so scripts need no `__main__` guard.
    return start_child(
        [sys.executable, "-P", "-m", "manylora.engine", msgspec.json.encode(launch)],
        stdin=subprocess.PIPE,
        pass_fds=[launch.descriptors] if launch.rank == 0 else [],
        stdout=2,  # to standard error, since the front's output may be data
        start_new_session=True,  # so that Ctrl-C reaches only the front
        env={**_ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
