"""The HTTP server: its table of routes, and its life from opening the port to draining."""

import asyncio
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from aiohttp import web

from manylora.frontend.frontend import Frontend
from manylora.server import middleware, openapi, page
from manylora.server.acceptor import Acceptor
from manylora.server.api import adapters, generate, tenants, tokens, usage, vllm
from manylora.server.api.anthropic import routes as anthropic
from manylora.server.api.lorax import routes as lorax
from manylora.server.api.lorax.selection import FETCHED
from manylora.server.api.openai import routes as openai
from manylora.server.api.pooling import routes as pooling
from manylora.server.api.responses import routes as responses
from manylora.server.api.responses.store import RESPONSE_STORE, ResponseStore
from manylora.server.api.sglang import routes as sglang
from manylora.server.api.trainers import routes as trainers
from manylora.server.auth.access import LOOPBACK_ONLY, is_loopback
from manylora.server.auth.cors import add_cors_headers
from manylora.server.auth.lora_roots import LoraRoots
from manylora.server.auth.tls import tls_context
from manylora.server.hosting.ledger import LEDGER, UsageLedger
from manylora.server.hosting.rates import RATE_LIMITER, RateLimiter, add_rate_headers
from manylora.server.hosting.upkeep import upkeep
from manylora.server.http import (
    LARGE_BODY_LOCK,
    LONG_REPLY_LOCK,
    OPTIONS,
    STARTED,
    WHOLE_FRONTEND,
    json_response,
)
from manylora.server.metrics import prometheus as metrics
from manylora.server.metrics.counters import COUNTERS, ServerCounters
from manylora.server.relayed import IN_CLUSTER, REPLICA_VARIABLE
from manylora.server.routes import Route
from manylora.server.serving import LORA_ROOTS
from manylora.server.suspension import SUSPENSION, Suspension
from manylora.server.tracking.open_requests import OPEN_REQUESTS, OpenRequests
from manylora.spec.errors import EngineError, ManyloraError
from manylora.spec.options import ServerOptions


async def _openapi(request: web.Request) -> web.Response:
    root_path = request.app[OPTIONS].root_path
    return json_response(await asyncio.to_thread(openapi.document, ROUTES, root_path))


ROUTES = [
    *openai.ROUTES,
    *responses.ROUTES,
    *anthropic.ROUTES,
    *adapters.ROUTES,
    *tenants.ROUTES,
    *usage.ROUTES,
    *vllm.ROUTES,
    *sglang.ROUTES,
    *lorax.ROUTES,
    *generate.ROUTES,
    *tokens.ROUTES,
    *pooling.ROUTES,
    *trainers.ROUTES,
    *metrics.ROUTES,
    *page.ROUTES,
    Route("GET", "/openapi.json", _openapi, "api", "This document"),
]
logger = logging.getLogger("manylora")
_SHUTDOWN_SECONDS = 2  # for open requests to tell their clients that the engine has ended


def make_app(frontend: Frontend, options: ServerOptions, loopback_only: bool) -> web.Application:
    """Build the application. `loopback_only` says that only this machine can reach its port."""
    app = web.Application(middlewares=[middleware.record])
    app[WHOLE_FRONTEND] = frontend
    app[OPTIONS] = options
    app[STARTED] = int(time.time())
    app[OPEN_REQUESTS] = OpenRequests()
    app[SUSPENSION] = Suspension(frontend, app[OPEN_REQUESTS])
    app[COUNTERS] = ServerCounters()
    app[LEDGER] = UsageLedger()
    app[RATE_LIMITER] = RateLimiter()
    app[metrics.ADAPTER_SERIES] = {}
    app[LARGE_BODY_LOCK] = asyncio.Lock()
    app[LONG_REPLY_LOCK] = asyncio.Lock()
    app[FETCHED] = {}
    app[RESPONSE_STORE] = ResponseStore(options.max_stored_responses, options.max_stored_size)
    app[IN_CLUSTER] = REPLICA_VARIABLE in os.environ
    # Under Ray the port is on loopback, but remote clients' requests are relayed to it.
    app[LOOPBACK_ONLY] = loopback_only and not app[IN_CLUSTER]
    exposure = None if app[LOOPBACK_ONLY] else "this server listens beyond loopback"
    app[LORA_ROOTS] = LoraRoots(options.lora_roots, required_because=exposure)
    if app[IN_CLUSTER] and (options.ssl_certfile or options.root_path):
        raise ManyloraError(
            "a replica's server speaks only to the cluster. Remove the --ssl- flags and "
            "--root-path from `serve`, and put a proxy in front of the cluster."
        )
    app.on_response_prepare.append(middleware.add_request_id)
    app.on_response_prepare.append(add_rate_headers)
    if options.allowed_origins:
        app.on_response_prepare.append(add_cors_headers)
    _add_routes(app, prefix="")
    if options.root_path:  # a proxy may take it off a path, or leave it on
        _add_routes(app, options.root_path)
        app.router.add_route("*", options.root_path, _redirect_to_root)
    return app


def _add_routes(app: web.Application, prefix: str) -> None:
    for route in ROUTES:
        handler = partial(middleware.enter, route)
        app.router.add_route(route.method, prefix + route.path, handler)
        if route.method == "GET":
            app.router.add_head(prefix + route.path, handler)


async def _redirect_to_root(request: web.Request) -> web.Response:
    """The page finds its files and routes by relative URLs, so its own must end with a slash."""
    return web.Response(status=307, headers={"Location": f"{request.app[OPTIONS].root_path}/"})


def _start_traces(app: web.Application, endpoint: str, stack: AsyncExitStack) -> None:
    """Send a span for each request, until `stack` closes."""
    try:
        from manylora.server.tracking.traces import Traces

        traces = Traces(endpoint)
    except ImportError as error:
        raise ManyloraError(
            f"--otlp-traces-endpoint needs OpenTelemetry ({error}): pip install 'manylora[otel]'."
        ) from error
    app[middleware.RECORD_SPAN] = traces.record
    stack.push_async_callback(asyncio.to_thread, traces.close)


async def serve(frontend: Frontend, options: ServerOptions) -> None:
    """Start the frontend and serve until cancelled. Raises `EngineError` if the engine dies.

    A cancellation whose argument is SIGTERM drains the open requests first.
    """
    async with listening(frontend, options) as (url, app), frontend, upkeep(app):
        gc.freeze()  # or each full collection walks all of torch, and streams pause for it
        frontend.registry.on_removed = lambda name: app[COUNTERS].adapters.pop(name, None)
        count = len(await frontend.adapters.listing())
        logger.info("Serving %r and %d adapters at %s", frontend.names[0], count, url)
        try:
            reason = await asyncio.shield(frontend.engine.ended)
        except asyncio.CancelledError as cancelled:
            if signal.SIGTERM in cancelled.args:
                await drain(app)
            raise
        raise EngineError(reason)


async def drain(app: web.Application) -> None:
    """Refuse new requests, and wait for the open ones, for `--drain-seconds` at most."""
    open_requests = app[OPEN_REQUESTS]
    open_requests.draining = True
    app[SUSPENSION].release_held_requests()
    seconds = app[OPTIONS].drain_seconds
    deadline = time.monotonic() + seconds
    logger.info("Draining %d open requests, for up to %g s", open_requests.handlers, seconds)
    while open_requests.handlers and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    if open_requests.handlers:
        logger.warning("Ending %d requests that are still open", open_requests.handlers)


@asynccontextmanager
async def listening(
    frontend: Frontend, options: ServerOptions
) -> AsyncIterator[tuple[str, web.Application]]:
    """Answer on the port while the block runs, and yield the server's URL and its application.

    Enter it before the model loads, so that a port in use shows at once and probes get a 503.
    """
    async with AsyncExitStack() as stack:
        tls = tls_context(options)
        listener = stack.enter_context(_bind(options.host, options.port))
        address, port = listener.getsockname()[:2]
        http_logger = logger.getChild("http")
        http_logger.addFilter(middleware.hide_malformed)
        app = make_app(frontend, options, is_loopback(address))
        if options.otlp_traces_endpoint is not None:
            _start_traces(app, options.otlp_traces_endpoint, stack)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,  # a client that leaves ends its request
            access_log=None,
            logger=http_logger,
            shutdown_timeout=_SHUTDOWN_SECONDS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        assert runner.server is not None
        stack.callback(Acceptor(listener, runner.server, tls).close)
        host = f"[{address}]" if ":" in address else address  # IPv6 takes brackets
        scheme = "http" if tls is None else "https"
        yield f"{scheme}://{host}:{port}{options.root_path}", app


def _bind(host: str, port: int) -> socket.socket:
    """Listen on the host's first IPv4 address, else on its first one. `::` takes IPv4 too."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        dual_stack = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=dual_stack)
    except (OSError, UnicodeError) as error:
        reason = str(error).partition(" (while")[0]  # the rest repeats the address
        raise ManyloraError(
            f"cannot listen on {host!r}, port {port}: {reason}. Choose another --host or --port."
        ) from error
