"""Loads and unloads, by any dialect's route, for the whole cluster.

The child first gets the caller's own request, but under a name that nobody uses. So it checks the
key, the path and the adapter as ever, and words the reply, while no name in service is touched.
"""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

import msgspec
from aiohttp import web

from manylora.adapters.registry.names import check_name
from manylora.adapters.storage.blobs import checksum
from manylora.cluster.calls import ADAPTERS, Call, Reply, failure, field, fields, json_reply
from manylora.cluster.child import Child
from manylora.cluster.mirror import Mirror
from manylora.cluster.names import Authority
from manylora.cluster.store import Store
from manylora.cluster.table import Record, new_id
from manylora.server.auth.lora_roots import LoraRoots
from manylora.server.errors import ErrorInfo
from manylora.spec.errors import AdapterError, RequestError

logger = logging.getLogger("ray.serve")
#: What the names start with that adapters have while they are checked.
TRIAL = f"trial-{uuid4().hex}-"
SPOOLED = "body"


class Manager:
    def __init__(self, child: Child, mirror: Mirror, names: Authority, store: Store) -> None:
        self._child, self._mirror, self._names, self._store = child, mirror, names, store

    async def change(self, call: Call) -> Reply:
        if call.spooled is None:
            return await self._change(call, None)
        with tempfile.TemporaryDirectory(dir=self._child.folder) as folder:
            await asyncio.to_thread(self._store.fetch, call.spooled, Path(folder, "blob"))
            with Path(folder, "blob", SPOOLED).open("rb") as file:
                if call.path.startswith(ADAPTERS):
                    return await self._change(call, file)
                body = await asyncio.to_thread(file.read)
        return await self._change(msgspec.structs.replace(call, body=body), None)

    async def fetch(self, name: str) -> None:
        """Load a name that is also its source, for `--fetch-adapters`."""
        roots = LoraRoots(self._child.settings["lora_roots"], required=True)
        # After a failure the child tries too, and tells the caller what is wrong.
        with suppress(RequestError, web.HTTPForbidden):
            body = {"source": await asyncio.to_thread(roots.confine, name)}
            async with self._trial() as trial:
                if (await self._child.order("PUT", ADAPTERS + trial, body)).status == 200:
                    await self._load(name, trial, replace=False, fetched=True)

    def is_valid(self, name: str) -> bool:
        try:
            check_name(name, self._child.bases)
        except AdapterError:
            return False
        return True

    async def _change(self, call: Call, file: IO[bytes] | None) -> Reply:
        async with self._trial() as trial:
            name, replace, renamed = await asyncio.to_thread(_rename, call, trial)
            if name is None or not self.is_valid(name):
                return await self._child.ask(call, file)  # which refuses it
            tried = await self._child.ask(renamed, file)
            reply = _restore(tried, trial, name)
            if not call.loads:  # only a caller who may unload hears that the name is unknown
                heard = trial.encode() in tried.body
                return (await self._unload(call, name) if heard else None) or reply
            if tried.status == 200 and not await self._load(name, trial, replace):
                message = (
                    f'adapter "{name}": this name has already been loaded. '
                    "Unload it first, or set load_inplace on /v1/load_lora_adapter."
                )
                return failure(call, ErrorInfo(400, "InvalidUserInput", message))
            return reply

    async def _load(self, name: str, trial: str, replace: bool, fetched: bool = False) -> bool:
        await self._mirror.settle(pins=False)
        if not replace and (self._mirror.table.live(name) or await self._child.has(name)):
            return False
        card, blob = (await self._child.order("GET", ADAPTERS + trial)).json(), new_id()
        try:
            folder, files = await asyncio.to_thread(self._child.files, trial)
            copied = await asyncio.to_thread(self._store.publish, blob, folder, files)
            if copied != checksum(files):
                raise AdapterError("its files changed while they were read. Try again.")
        except AdapterError as error:
            await asyncio.to_thread(self._store.discard, blob)
            raise type(error)(f'adapter "{name}": {error}') from error
        facts = {key: card[key] for key in ("source", "created", "pinned", "digest", "rank")}
        record = Record(name, blob, copied, fetched=fetched, **facts)
        if loaded := await self._names.commit(record, None if replace else False):
            logger.info("Loaded adapter %r from %r", name, record.source)
        return loaded

    async def _unload(self, call: Call, name: str) -> Reply | None:
        """None if there is no such name."""
        await self._mirror.settle(pins=False)
        own = await self._child.has(name) and not self._mirror.table.live(name)
        record = Record(name, new_id(), masks=own or name in self._child.launched)
        if not await self._names.commit(record, None if own else True):
            return None
        logger.info("Unloaded adapter %r", name)
        await self._mirror.settle(pins=False)
        if call.sglang_change:
            return json_reply({"success": True, "error_message": "", "loaded_adapters": {}})
        if call.path.startswith(ADAPTERS):
            deleted = not await self._child.has(name)
            return json_reply({"id": name, "object": "adapter", "deleted": deleted})
        text = f"Success: LoRA adapter '{name}' removed successfully."
        return Reply(200, [("Content-Type", "text/plain; charset=utf-8")], text.encode())

    @asynccontextmanager
    async def _trial(self) -> AsyncIterator[str]:
        name = TRIAL + uuid4().hex
        try:
            yield name
        finally:
            await self._child.order("DELETE", ADAPTERS + name)


def _rename(call: Call, trial: str) -> tuple[str | None, bool, Call]:
    """The name that a call is about, whether it may replace, and the call about `trial`."""
    if call.path.startswith(ADAPTERS):
        name = call.path.removeprefix(ADAPTERS)
        return name, True, msgspec.structs.replace(call, path=ADAPTERS + trial)
    found = fields(call.body)
    name = field(found, "lora_name")
    try:
        replace = msgspec.convert(field(found, "load_inplace"), bool, strict=False)
    except msgspec.ValidationError:
        replace = False
    renamed = msgspec.structs.replace(call, body=msgspec.json.encode(found | {"lora_name": trial}))
    return name if isinstance(name, str) else None, replace and not call.sglang_change, renamed


def _restore(reply: Reply, trial: str, name: str) -> Reply:
    written = msgspec.json.encode(name)[1:-1] if reply.body.startswith(b"{") else name.encode()
    return reply.holding(reply.body.replace(trial.encode(), written))
