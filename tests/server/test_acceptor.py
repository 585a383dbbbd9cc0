"""Accepting connections on the event loop that the server uses."""

import asyncio
import errno
import socket
from contextlib import ExitStack

import pytest
import uvloop

from manylora.server.acceptor import ACCEPTS_PER_ROUND, Acceptor
from tests.support.deadlines import TIMEOUT


class Listener(socket.socket):
    """A socket on loopback, whose first `failures` accepts find no free file descriptor."""

    def __init__(self, failures=0):
        super().__init__()
        self.failures = failures
        self.bind(("127.0.0.1", 0))

    def accept(self):
        if self.failures:
            self.failures -= 1
            raise OSError(errno.EMFILE, "Too many open files")
        return super().accept()


async def rounds_to_accept(listener, count):
    transports = []

    class Protocol(asyncio.Protocol):
        def connection_made(self, transport):
            transports.append(transport)

    with ExitStack() as stack:
        stack.callback(Acceptor(listener, Protocol, None).close)
        for _ in range(count):
            stack.enter_context(socket.create_connection(listener.getsockname(), TIMEOUT))
        rounds = 0
        async with asyncio.timeout(TIMEOUT):
            while len(transports) < count:
                await asyncio.sleep(0)
                rounds += 1
        for transport in transports:
            transport.close()
        await asyncio.sleep(0)
    return rounds


def test_a_burst_is_accepted_in_a_few_rounds():
    assert 3 <= uvloop.run(rounds_to_accept(Listener(), 3 * ACCEPTS_PER_ROUND)) < 10


def test_connections_wait_while_file_descriptors_run_out(caplog):
    uvloop.run(rounds_to_accept(Listener(failures=2), 3))
    assert caplog.text.count("Too many open files") == 1


def test_closing_closes_the_port():
    listener = Listener()
    uvloop.run(rounds_to_accept(listener, 1))
    with pytest.raises(OSError, match="Bad file descriptor"):
        listener.getsockname()
