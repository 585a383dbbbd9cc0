"""The routes together, and a server's life from its port to its end."""

import asyncio
import gc
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from manylora.frontend.frontend import Frontend
from manylora.server import adapters, vllm
from manylora.server.access import LOOPBACK_ONLY, is_loopback
from manylora.server.bodies import MAX_BODY_BYTES
from manylora.server.http import FRONTEND, json_response
from manylora.server.openai import routes as openai
from manylora.server.openai.errors import describe, error_body
from manylora.spec.errors import EngineError, ManyloraError

logger = logging.getLogger("manylora")
_BACKLOG = 2048  # load generators connect all at once
_FAREWELL_SECONDS = 2  # for open requests to hear that the engine has ended


def make_app(frontend: Frontend, loopback_only: bool) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app[FRONTEND] = frontend
    app[LOOPBACK_ONLY] = loopback_only
    app.router.add_get("/health", _health)
    openai.add_routes(app)
    adapters.add_routes(app)
    vllm.add_routes(app)
    return app


async def serve(frontend: Frontend, host: str, port: int) -> None:
    """Start the frontend and serve until cancelled. Raises `EngineError` if the engine dies."""
    async with listening(frontend, host, port) as url, frontend:
        gc.freeze()  # or each full collection walks all of torch, and streams pause for it
        count = len(await frontend.registry.listing())
        logger.info("Serving %r and %d adapters at %s", frontend.names[0], count, url)
        raise EngineError(await asyncio.shield(frontend.engine.ended))


@asynccontextmanager
async def listening(frontend: Frontend, host: str, port: int) -> AsyncIterator[str]:
    """It comes before the model, so that a port in use shows at once and probes get a 503."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(host, port))
        address, port = listener.getsockname()[:2]
        runner = web.AppRunner(
            make_app(frontend, is_loopback(address)),
            handler_cancellation=True,  # a client that leaves ends its request
            access_log=None,
            shutdown_timeout=_FAREWELL_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        reason = str(error).partition(" (while")[0]
        raise ManyloraError(
            f"cannot listen on {host!r}, port {port}: {reason}. Choose another --host or --port."
        ) from error


async def _health(request: web.Request) -> web.Response:
    return web.Response()


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    """While the model loads, and once the engine has ended, every route gives a 503."""
    try:
        request.app[FRONTEND].check_health()
        return await handler(request)
    except ManyloraError as error:
        body = describe(error)
    except web.HTTPError as error:
        kind = error.reason.replace(" ", "") + "Error"
        response = json_response(error_body(error.status, kind, error.text or ""), error.status)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    except web.RequestPayloadError as error:
        body = error_body(400, "BadRequestError", f"cannot read the request's body: {error}")
    except Exception:
        if request.writer.output_size:  # a reply has begun, and aiohttp can only break it off
            raise
        logger.exception("Cannot answer %s %r", request.method, request.path)
        body = error_body(500, "InternalServerError", "the server failed; see its log.")
    return json_response(body, body["code"])
