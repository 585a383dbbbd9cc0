"""`manylora serve` as a replica's child process on loopback, and HTTP to it.

The *ingress* is the cluster's HTTP entry, which passes clients' requests on to the replicas.
"""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote_to_bytes

import aiohttp
from yarl import URL

from manylora.cluster.messages import RelayedRequest, RelayedResponse, relayed_headers
from manylora.server.relayed import HEALTH_PATH, LAST_EVENTS_HEADER
from manylora.spec.errors import EngineError

_LOG_TAIL_BYTES = 2000  # that an error quotes
_BODY_PIECE_BYTES = 2**20


class ServerProcess:
    """Starts and ends one server, and relays requests to it.

    The server itself checks API keys, origins and paths. This class adds no key to a request, so
    relaying one gives it no rights that its client lacks.
    """

    ended: asyncio.Task[str]  # done when the process has ended, with the tail of its log

    def __init__(self, arguments: Sequence[str]) -> None:
        """`arguments` follow `manylora serve`."""
        self._arguments = arguments

    async def start(self, folder: Path, environment: Mapping[str, str]) -> None:
        """Start the server and wait until it is healthy.

        `folder` is the replica's temporary folder, with its socket and the server's copies of
        adapters' files. It is removed when the server ends.
        """
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self._port = unused.getsockname()[1]
        # The supervisor runs the server, and ends it when its standard input closes.
        supervisor = [sys.executable, "-m", "manylora.cluster.supervisor", str(folder)]
        server = [sys.executable, "-m", "manylora", "serve", *self._arguments]
        address = ["--host", "127.0.0.1", "--port", str(self._port)]
        self._process = await asyncio.create_subprocess_exec(
            *supervisor,
            *server,
            *address,
            stdin=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env={**os.environ, **environment},
            start_new_session=True,  # or Ray would kill the supervisor before it has cleaned up
        )
        self.ended = asyncio.create_task(self._forward_log())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Content-Type", "User-Agent"],
        )
        try:
            while not await self.is_healthy():
                await asyncio.wait([self.ended], timeout=0.2)
                if self.ended.done():
                    raise EngineError(f"`manylora serve` did not start: {self.ended.result()}")
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self._session.close()
        assert self._process.stdin
        self._process.stdin.close()  # the supervisor's signal to end the server
        await self.ended

    async def is_healthy(self) -> bool:
        try:
            response = await self.send(RelayedRequest("GET", HEALTH_PATH))
        except EngineError:
            return False
        return response.status == 200

    async def send(self, request: RelayedRequest, body: IO[bytes] | None = None) -> RelayedResponse:
        """Return the whole response. `body`, if given, is sent in place of the request's.

        That is for a body too large to pass through Ray, which comes as a file in shared storage.
        """
        async with self._open(request, body) as response:
            headers = relayed_headers(response.headers.items())
            return RelayedResponse(response.status, headers, await response.read())

    async def stream(
        self, request: RelayedRequest
    ) -> AsyncGenerator[RelayedResponse | bytes, None]:
        """Yield the response, and then its events if it streams.

        Closing the generator closes the connection, which makes the server abort the request.
        """
        async with self._open(request) as response:
            headers = relayed_headers(response.headers.items())
            if response.content_type != "text/event-stream":
                yield RelayedResponse(response.status, headers, await response.read())
                return
            # The server says in advance which events end this stream with an error, in its API's
            # format. The ingress sends them if the server dies in mid-answer.
            last_events = unquote_to_bytes(response.headers.get(LAST_EVENTS_HEADER, ""))
            yield RelayedResponse(response.status, headers, streams=True, last_events=last_events)
            # Only whole events are passed on, so that an error event can follow any of them.
            partial_event = b""
            async for chunk in response.content.iter_any():
                events, separator, partial_event = (partial_event + chunk).rpartition(b"\n\n")
                if separator:
                    yield events + separator

    @asynccontextmanager
    async def _open(
        self, request: RelayedRequest, body: IO[bytes] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = URL.build(
            scheme="http",
            host="127.0.0.1",
            port=self._port,
            path=quote(request.path),
            query_string=request.query,
            encoded=True,
        )
        headers = list(request.headers)
        data: IO[bytes] | AsyncIterator[bytes] | None = body
        if body is None:
            headers.append(("Content-Length", str(len(request.body))))
            data = _in_pieces(request.body) if request.body else None
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=data, allow_redirects=False
            ) as response:
                yield response
        except aiohttp.ClientError as error:
            raise EngineError(f"this replica's server has gone: {error!r}") from error

    async def _forward_log(self) -> str:
        """Copy the server's log to the replica's until the server ends, and return its tail."""
        assert self._process.stderr
        tail = b""
        while chunk := await self._process.stderr.read(2**16):
            os.write(2, chunk)
            tail = (tail + chunk)[-_LOG_TAIL_BYTES:]
        await self._process.wait()
        return tail.decode(errors="replace").strip()


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    """Sent in one piece, a large body would hold up the event loop and the running streams."""
    for start in range(0, len(body), _BODY_PIECE_BYTES):
        yield body[start : start + _BODY_PIECE_BYTES]
