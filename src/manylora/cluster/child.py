"""The ordinary server as a child process on loopback, and HTTP to it."""

import asyncio
import os
import secrets
import socket
import sqlite3
import sys
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from manylora.adapters.storage.blobs import BLOBS
from manylora.adapters.storage.sources import locate
from manylora.adapters.storage.state import DATABASE
from manylora.cluster.calls import ADAPTERS, RELAY_HEADER, Call, Reply, relayed
from manylora.server.model_names import meanings
from manylora.spec.errors import EngineError

_LAST_WORDS = 2000  # bytes of the log that an error quotes


class Child:
    """It alone checks keys, origins and paths. The relay key makes it treat callers as remote."""

    folder: Path  # removed when the child ends
    ended: asyncio.Task[str]  # with the end of its log
    bases: list[str]
    base_card: dict[str, Any]  # in /v1/models
    launched: frozenset[str]  # the adapters that its flags gave it
    settings: dict[str, Any]  # as it reports them

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments
        self._key = secrets.token_hex(32)

    async def start(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="manylora-replica-"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "manylora.cluster.tether", self.folder),
            *(sys.executable, "-m", "manylora", "serve", *self._arguments),
            *("--host", "127.0.0.1", "--port", str(self._port), "--state-dir", self._state),
            stdin=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=os.environ | {"MANYLORA_RELAY_KEY": self._key},
            start_new_session=True,  # or Ray kills the tether before it has tidied
        )
        self.ended = asyncio.create_task(self._pass_log_on())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Content-Type", "User-Agent"],
        )
        try:
            while not await self.is_healthy():
                if (await asyncio.wait([self.ended], timeout=0.2))[0]:
                    raise EngineError(f"`manylora serve` did not start: {self.ended.result()}")
            cards = (await self.order("GET", "/v1/models")).json()["data"]
            self.bases = [card["id"] for card in cards if card["parent"] is None]
            self.base_card = cards[0]
            self.launched = frozenset(card["id"] for card in cards if card["parent"])
            self.settings = (await self.order("GET", "/server_info")).json()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self._session.close()
        assert self._process.stdin
        self._process.stdin.close()
        await self.ended

    async def is_healthy(self) -> bool:
        with suppress(EngineError):
            return (await self.order("GET", "/health")).status == 200
        return False

    def adapters(self, given: str) -> list[str]:
        """The names that a request's `model` may stand for."""
        return meanings(given, self.bases)

    async def has(self, name: str) -> bool:
        return (await self.order("GET", ADAPTERS + name)).status == 200

    async def order(self, method: str, path: str, body: Any = None) -> Reply:
        """A call of the replica's own, which may do anything."""
        data = b"" if body is None else msgspec.json.encode(body)
        return await self.ask(Call(method, path, "", [(RELAY_HEADER, self._key)], data))

    async def ask(self, call: Call, file: IO[bytes] | None = None) -> Reply:
        async with self._open(call, file) as response:
            return Reply(response.status, relayed(response.headers.items()), await response.read())

    async def stream(self, call: Call) -> AsyncGenerator[Reply | bytes, None]:
        """Closing it closes the connection, which ends the request."""
        async with self._open(call) as response:
            headers = relayed(response.headers.items())
            if response.content_type != "text/event-stream":
                yield Reply(response.status, headers, await response.read())
                return
            yield Reply(response.status, headers, streams=True)
            begun = b""
            async for chunk in response.content.iter_any():
                events, end, begun = (begun + chunk).rpartition(b"\n\n")
                if end:
                    yield events + end

    def files(self, name: str) -> tuple[Path, dict[str, str]]:
        """The folder that a loaded name was read from, and each file's hash then. It blocks."""
        query = "SELECT location, blob, files FROM adapters WHERE name = ?"
        with closing(sqlite3.connect(self._state / DATABASE)) as database:
            [(location, blob, files)] = database.execute(query, [name])
        folder = self._state / BLOBS / blob if blob else locate(os.fsdecode(location)).config.parent
        return folder, {name: value for name, value in msgspec.json.decode(files).items() if value}

    @property
    def _state(self) -> Path:
        return self.folder / "state"

    @asynccontextmanager
    async def _open(
        self, call: Call, file: IO[bytes] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = URL.build(
            scheme="http",
            host="127.0.0.1",
            port=self._port,
            path=quote(call.path),
            query_string=call.query,
            encoded=True,
        )
        data = file or (_pieces(call.body) if call.body else None)
        length = [] if file else [("Content-Length", str(len(call.body)))]
        try:
            async with self._session.request(
                call.method, url, headers=call.headers + length, data=data, allow_redirects=False
            ) as response:
                yield response
        except aiohttp.ClientError as error:
            raise EngineError(f"this replica's server has gone: {error!r}") from error

    async def _pass_log_on(self) -> str:
        assert self._process.stderr
        last = b""
        while chunk := await self._process.stderr.read(2**16):
            os.write(2, chunk)
            last = (last + chunk)[-_LAST_WORDS:]
        await self._process.wait()
        return last.decode(errors="replace").strip()


async def _pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), 2**20):
        yield body[start : start + 2**20]
