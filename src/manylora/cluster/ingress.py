"""From HTTP to a `Call` on the right replica, and back."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from manylora.adapters.registry.names import MAX_NAME_CHARS
from manylora.adapters.storage.blobs import StorageError, writing
from manylora.cluster.calls import Call, Reply, failure, relayed, with_names
from manylora.cluster.config import Config
from manylora.cluster.managing import SPOOLED
from manylora.cluster.store import Store
from manylora.cluster.table import new_id
from manylora.server.errors import ErrorInfo, error_info
from manylora.server.metrics.joining import join_pages
from manylora.spec.settings import format_size

_FOR_ALL = {"/metrics", "/flush_cache", "/reset_prefix_cache", "/abort_request"}
_PATIENCE = dict.fromkeys(("/health", "/health_generate", "/ready", "/metrics"), 5)  # seconds
_LARGE_BODY = 2**18  # reading more bytes than this would delay the running streams
_GONE = ErrorInfo(503, "ServiceUnavailableError", "this request's replica has ended. Try again.")
_SILENT = ErrorInfo(503, "ServiceUnavailableError", "no replica answers.")
_FULL = ErrorInfo(429, "TooManyRequestsError", "every replica is full. Try again later.")
_COMPRESSED = ErrorInfo(415, "UnsupportedMediaTypeError", "a cluster takes no compressed bodies.")


class Ingress:
    def __init__(self, config: Config, replicas: DeploymentHandle) -> None:
        self._config, self._replicas, self._store = config, replicas, Store(config.store)

    async def __call__(self, request: Request) -> Response:
        headers = [(n.decode(), value.decode(errors="replace")) for n, value in request.headers.raw]
        query = request.scope["query_string"].decode(errors="replace")
        call = Call(request.method, request.scope["path"], query, relayed(headers))
        if request.headers.get("Content-Encoding", "identity") != "identity":
            return _response(failure(call, _COMPRESSED))
        try:
            body, chunks = bytearray(), request.stream()
            async for chunk in chunks:
                body += chunk
                if len(body) > self._config.max_body_size:
                    return await self._spool(call, body, chunks)
            call = msgspec.structs.replace(call, body=bytes(body))
            large = len(body) > _LARGE_BODY
            call = await asyncio.to_thread(with_names, call) if large else with_names(call)
            async with asyncio.timeout(_PATIENCE.get(call.path)):
                if call.path in _FOR_ALL:
                    return _response(await self._ask_all(call))
                return await self._ask_one(call)
        except BackPressureError:
            response = _response(failure(call, _FULL))
            response.headers["Retry-After"] = "1"
            return response
        except RayActorError:
            return _response(failure(call, _GONE))
        except (DeploymentUnavailableError, TimeoutError):
            return _response(failure(call, _SILENT))
        except StorageError as error:
            return _response(failure(call, error_info(error)))

    async def _ask_one(self, call: Call) -> Response:
        adapter = call.named[0][:MAX_NAME_CHARS] if call.named and call.loads is None else ""
        handle = self._replicas.options(stream=True, multiplexed_model_id=adapter)
        parts = handle.relay.remote(call)
        try:
            reply = await anext(parts)
        except asyncio.CancelledError:
            parts.cancel()
            raise
        if reply.streams:
            return StreamingResponse(_events(call, parts), reply.status, dict(reply.headers))
        return _response(reply)

    async def _ask_all(self, call: Call) -> Reply:
        asked = self._replicas.broadcast("ask", call)
        results = await asked.results_async(return_exceptions=True)
        if not (replies := dict(each for each in results if not isinstance(each, BaseException))):
            return failure(call, _GONE)
        worst: Reply = max(replies.values(), key=lambda reply: reply.status)
        if call.path != "/metrics" or worst.status != 200:
            return worst
        pages = {replica: reply.body for replica, reply in replies.items()}
        return worst.holding(await asyncio.to_thread(join_pages, pages))

    async def _spool(self, call: Call, begun: bytearray, rest: AsyncIterator[bytes]) -> Response:
        """Ray passes arguments whole, so a large upload reaches its replica by the store."""
        if not call.loads:
            return _too_large(call, self._config.max_body_size)
        if (empty := await self._ask_one(call)).status_code in (401, 403):
            return empty
        blob, size = new_id(), len(begun)
        try:
            with writing(), tempfile.TemporaryDirectory() as folder:
                with Path(folder, SPOOLED).open("wb") as file:
                    await asyncio.to_thread(file.write, begun)
                    async for chunk in rest:
                        if (size := size + len(chunk)) > self._config.max_upload_size:
                            return _too_large(call, self._config.max_upload_size)
                        await asyncio.to_thread(file.write, chunk)
                await asyncio.to_thread(self._store.publish, blob, Path(folder), [SPOOLED])
            return await self._ask_one(msgspec.structs.replace(call, spooled=blob))
        finally:
            await asyncio.to_thread(self._store.discard, blob)


async def _events(call: Call, parts: Any) -> AsyncIterator[bytes]:
    def last(reply: Reply) -> bytes:
        return b"data: %b\n\n%b" % (reply.body, b"" if call.lorax else b"data: [DONE]\n\n")

    try:
        async for part in parts:
            yield last(part) if isinstance(part, Reply) else part
    except RayActorError:
        yield last(failure(call, _GONE))
    finally:
        parts.cancel()  # if the client has left


def _too_large(call: Call, limit: int) -> Response:
    message = f"the body is larger than the cluster's limit of {format_size(limit)}."
    return _response(failure(call, ErrorInfo(413, "RequestEntityTooLargeError", message)))


def _response(reply: Reply) -> Response:
    return Response(reply.body, reply.status, dict(reply.headers))
