"""Accepts a listening socket's connections, many in each round of the event loop.

uvloop's own server accepts one in each round. While rounds are busy with streams, a burst would
then wait in the kernel's queue, where another client's request cannot pass it.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

logger = logging.getLogger("manylora")
ACCEPTS_PER_ROUND = 32  # reading so many requests holds up the streams for about 10 ms
_BACKLOG = 2048  # load generators connect all at once
_RETRY_SECONDS = 0.1  # after running out of file descriptors or memory


class Acceptor:
    """Gives each connection to a new protocol, from now until `close`."""

    def __init__(
        self,
        listener: socket.socket,
        make_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._make_protocol = make_protocol
        self._tls = tls
        self._connecting: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None  # set from a failure to the next success
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._watch()

    def close(self) -> None:
        """Refuse new connections. Those that have their protocol stay open."""
        if self._retry is not None:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for task in self._connecting:
            task.cancel()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_PER_ROUND):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._retry_later(error)
                return
            self._retry = None
            task = self._loop.create_task(self._connect(connection))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)

    def _retry_later(self, error: OSError) -> None:
        """The socket stays readable after such an error, so watching it would spin."""
        if self._retry is None:
            logger.warning("New connections have to wait: %s", error)
        self._loop.remove_reader(self._listener.fileno())
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._watch)

    async def _connect(self, connection: socket.socket) -> None:
        with suppress(OSError):  # the client has left, or its TLS handshake has failed
            await self._loop.connect_accepted_socket(self._make_protocol, connection, ssl=self._tls)
