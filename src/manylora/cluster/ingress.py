"""The cluster's HTTP entry. It passes each request to a replica, and the response back.

It knows no API's fields itself. What it needs to know of a request comes from the server's route
table, as a `Dispatch`. The *storage* is the folder or bucket that all machines share, and a *blob*
is a folder of files in it.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from manylora.adapters.storage.blobs import StorageError, writing
from manylora.cluster.config import ClusterConfig
from manylora.cluster.messages import BODY_FILE, RelayedRequest, RelayedResponse, relayed_headers
from manylora.cluster.names.storage import SharedStorage
from manylora.cluster.names.table import new_id
from manylora.server.app import ROUTES
from manylora.server.dispatch import Dispatch, Dispatcher
from manylora.server.errors import ErrorInfo, error_info
from manylora.server.relayed import ACCESS_CHECK_HEADER, REPLICA_ENDED
from manylora.spec.settings import format_size

_PROBE_SECONDS = 5  # that a health probe waits for a replica
_LARGE_BODY = 2**18  # reading more bytes than this on the event loop would delay the streams
_NO_REPLICA = ErrorInfo(503, "ServiceUnavailableError", "no replica answers.")
_ALL_FULL = ErrorInfo(429, "TooManyRequestsError", "every replica is full. Try again later.")
_COMPRESSED = ErrorInfo(415, "UnsupportedMediaTypeError", "a cluster takes no compressed bodies.")


class Ingress:
    def __init__(self, config: ClusterConfig, replicas: DeploymentHandle) -> None:
        self._config = config
        self._replicas = replicas
        self._storage = SharedStorage(config.store)
        self._dispatcher = Dispatcher(ROUTES)

    async def __call__(self, incoming: Request) -> Response:
        request = _without_body(incoming)
        dispatch = self._dispatcher.dispatch(request.method, request.path)
        # An admin request, such as a load, goes on even if its client leaves.
        request = replace(request, uninterrupted=dispatch.is_admin)
        if incoming.headers.get("Content-Encoding", "identity") != "identity":
            return _error(dispatch, _COMPRESSED)
        try:
            body = bytearray()
            chunks = incoming.stream()
            async for chunk in chunks:
                body += chunk
                if len(body) > self._config.max_body_size:
                    return await self._send_by_storage(request, dispatch, body, chunks)
            request = replace(request, body=bytes(body))
            dispatch = await self._dispatch_with_body(request, incoming.headers)
            async with asyncio.timeout(_PROBE_SECONDS if dispatch.is_probe else None):
                if dispatch.broadcast:
                    return await self._send_to_all(request, dispatch)
                return await self._send_to_one(request, dispatch)
        except BackPressureError:
            response = _error(dispatch, _ALL_FULL)
            response.headers["Retry-After"] = "1"
            return response
        except RayActorError:
            return _error(dispatch, REPLICA_ENDED)
        except (DeploymentUnavailableError, TimeoutError):
            return _error(dispatch, _NO_REPLICA)
        except StorageError as error:
            return _error(dispatch, error_info(error))

    async def _dispatch_with_body(
        self, request: RelayedRequest, headers: Mapping[str, str]
    ) -> Dispatch:
        """Look the route up again with the body, which names the adapter and the API's dialect."""
        arguments = (request.method, request.path, request.body, headers)
        if len(request.body) > _LARGE_BODY:
            return await asyncio.to_thread(self._dispatcher.dispatch, *arguments)
        return self._dispatcher.dispatch(*arguments)

    async def _send_to_one(self, request: RelayedRequest, dispatch: Dispatch) -> Response:
        # Ray hands `multiplexed_model_id` to our `AdapterRouter`, which chooses the replica.
        handle = self._replicas.options(stream=True, multiplexed_model_id=dispatch.adapter)
        parts = handle.relay.remote(request)
        try:
            first = await anext(parts)
        except asyncio.CancelledError:
            parts.cancel()
            raise
        if isinstance(first, ErrorInfo):
            return _error(dispatch, first)
        if first.streams:
            events = _events(parts, first.last_events)
            return StreamingResponse(events, first.status, dict(first.headers))
        return _to_client(first)

    async def _send_to_all(self, request: RelayedRequest, dispatch: Dispatch) -> Response:
        """Send a request that concerns every replica, such as a pause or a read of the metrics.

        The answer has the highest status of the replicas that are alive. If that is 200 and the
        route has a `join_replies`, this makes one body of all theirs.
        """
        broadcast = self._replicas.broadcast("send_whole", request)
        results = await broadcast.results_async(return_exceptions=True)
        responses: dict[str, RelayedResponse] = dict(  # by replica
            result for result in results if not isinstance(result, BaseException)
        )
        if not responses:
            return _error(dispatch, REPLICA_ENDED)
        worst = max(responses.values(), key=lambda response: response.status)
        if dispatch.join_replies is None or worst.status != 200:
            return _to_client(worst)
        bodies = {replica: response.body for replica, response in responses.items()}
        joined = await asyncio.to_thread(dispatch.join_replies, bodies)
        return _to_client(replace(worst, body=joined))

    async def _send_by_storage(
        self,
        request: RelayedRequest,
        dispatch: Dispatch,
        start: bytearray,
        rest: AsyncIterator[bytes],
    ) -> Response:
        """Send a large upload as a blob, since Ray would hold an argument whole in memory.

        `start` is the part of the body that has been read already, and `rest` is still to come.
        """
        if not dispatch.is_admin or dispatch.broadcast:
            return _too_large(dispatch, self._config.max_body_size)
        # A caller without the key must not get to fill the disk and the storage. With this
        # header, the server only checks the key, and answers 204 if it is right.
        check = replace(request, headers=[*request.headers, (ACCESS_CHECK_HEADER, "1")])
        verdict = await self._send_to_one(check, dispatch)
        if verdict.status_code != 204:
            return verdict
        blob = new_id()
        try:
            with writing(), tempfile.TemporaryDirectory() as folder:
                if not await self._write_body(Path(folder, BODY_FILE), start, rest):
                    return _too_large(dispatch, self._config.max_upload_size)
                await asyncio.to_thread(self._storage.publish, blob, Path(folder), [BODY_FILE])
            return await self._send_to_one(replace(request, body_blob=blob), dispatch)
        finally:
            await asyncio.to_thread(self._storage.discard, blob)

    async def _write_body(self, path: Path, start: bytearray, rest: AsyncIterator[bytes]) -> bool:
        """Write a body to a file. False if it turns out larger than `max_upload_size`."""
        size = len(start)
        with path.open("wb") as file:
            await asyncio.to_thread(file.write, start)
            async for chunk in rest:
                size += len(chunk)
                if size > self._config.max_upload_size:
                    return False
                await asyncio.to_thread(file.write, chunk)
        return size <= self._config.max_upload_size


def _without_body(incoming: Request) -> RelayedRequest:
    headers = [
        (name.decode(), value.decode(errors="replace")) for name, value in incoming.headers.raw
    ]
    query = incoming.scope["query_string"].decode(errors="replace")
    return RelayedRequest(incoming.method, incoming.scope["path"], query, relayed_headers(headers))


async def _events(parts: Any, last_events: bytes) -> AsyncIterator[bytes]:
    """Yield a stream's server-sent events, which `Replica.relay` sends after the response's head.

    If the server or its replica dies, `last_events` end the stream with an error.
    """
    try:
        async for part in parts:
            yield last_events if isinstance(part, ErrorInfo) else part
    except RayActorError:
        yield last_events
    finally:
        parts.cancel()  # which aborts the request if the client has left


def _to_client(response: RelayedResponse) -> Response:
    return Response(response.body, response.status, dict(response.headers))


def _error(dispatch: Dispatch, info: ErrorInfo) -> Response:
    """An error that the cluster itself reports, in the format of the request's route."""
    status, body = dispatch.format_error(info)
    return Response(msgspec.json.encode(body), status, media_type="application/json; charset=utf-8")


def _too_large(dispatch: Dispatch, limit: int) -> Response:
    message = f"the body is larger than the cluster's limit of {format_size(limit)}."
    return _error(dispatch, ErrorInfo(413, "RequestEntityTooLargeError", message))
