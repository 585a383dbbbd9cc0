"""The routes together, and a server's life from its port to its end."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from manylora.frontend.frontend import Frontend
from manylora.server import adapters, vllm
from manylora.server.access import LOOPBACK_ONLY, is_loopback, require
from manylora.server.faults import Fault, fault_of, openai_error
from manylora.server.http import FRONTEND, OPTIONS, STARTED, json_response
from manylora.server.openai import routes as openai
from manylora.server.roots import Roots
from manylora.server.routes import RENDER, Route
from manylora.server.serving import ROOTS
from manylora.spec.errors import EngineError, ManyloraError
from manylora.spec.options import ServerOptions

ROUTES = [
    *openai.ROUTES,
    *adapters.ROUTES,
    *vllm.ROUTES,
]
logger = logging.getLogger("manylora")
_BACKLOG = 2048  # load generators connect all at once
_FAREWELL_SECONDS = 2  # for open requests to hear that the engine has ended


def make_app(frontend: Frontend, options: ServerOptions, loopback_only: bool) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json])
    app[FRONTEND], app[OPTIONS], app[STARTED] = frontend, options, int(time.time())
    app[LOOPBACK_ONLY] = loopback_only
    app[ROOTS] = Roots(options.lora_roots, required=not loopback_only)
    for route in ROUTES:
        app.router.add_route(route.method, route.path, partial(_enter, route))
        if route.method == "GET":
            app.router.add_head(route.path, partial(_enter, route))
    return app


async def serve(frontend: Frontend, options: ServerOptions) -> None:
    """Start the frontend and serve until cancelled. Raises `EngineError` if the engine dies."""
    async with listening(frontend, options) as url, frontend:
        gc.freeze()  # or each full collection walks all of torch, and streams pause for it
        count = len(await frontend.registry.listing())
        logger.info("Serving %r and %d adapters at %s", frontend.names[0], count, url)
        raise EngineError(await asyncio.shield(frontend.engine.ended))


@asynccontextmanager
async def listening(frontend: Frontend, options: ServerOptions) -> AsyncIterator[str]:
    """It comes before the model, so that a port in use shows at once and probes get a 503."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(options.host, options.port))
        address, port = listener.getsockname()[:2]
        runner = web.AppRunner(
            make_app(frontend, options, is_loopback(address)),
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


async def _enter(route: Route, request: web.Request) -> web.StreamResponse:
    """While the model loads, and once the engine has ended, every route gives a 503."""
    request[RENDER] = route.render
    require(request, route.access)
    request.app[FRONTEND].check_health()
    return await route.handler(request)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except ManyloraError as error:
        fault = fault_of(error)
    except web.HTTPError as error:
        fault = fault_of(error)
        headers = {name: value for name, value in error.headers.items() if name != "Content-Type"}
    except web.RequestPayloadError as error:
        fault = Fault(400, "BadRequestError", f"cannot read the request's body: {error}")
    except Exception:
        if request.writer.output_size:  # a reply has begun, and aiohttp can only break it off
            raise
        logger.exception("Cannot answer %s %r", request.method, request.path)
        fault = Fault(500, "InternalServerError", "the server failed; see its log.")
    status, body = request.get(RENDER, openai_error)(fault)
    response = json_response(body, status)
    response.headers.update(headers)
    return response
