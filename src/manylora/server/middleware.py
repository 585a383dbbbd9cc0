"""What every request passes through: the key check, rates, errors in its dialect, and the log.

A *dialect* is the API that a route imitates: OpenAI's, Anthropic's, vLLM's, SGLang's or LoRAX's.
"""

import logging
import string
import time
from collections.abc import Callable
from urllib.parse import quote

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from manylora.adapters.registry.view import AdapterView
from manylora.server.auth.access import OWNER, identify
from manylora.server.errors import ErrorInfo, error_info, openai_error
from manylora.server.hosting.rates import RATE_LIMITER
from manylora.server.http import FRONTEND, OPTIONS, WHOLE_FRONTEND, json_response
from manylora.server.metrics.counters import COUNTERS
from manylora.server.relayed import ACCESS_CHECK_HEADER, IN_CLUSTER
from manylora.server.routes import ERROR_FORMATTER, Route
from manylora.server.tracking.open_requests import OPEN_REQUESTS
from manylora.server.tracking.request_log import LOG_ENTRY, LogEntry, note_error
from manylora.spec.errors import EngineError, ManyloraError

logger = logging.getLogger("manylora")
_ROUTE = web.RequestKey("route", Route)
#: Set if traces are on. It takes a request, its route's path, its status and its seconds.
RECORD_SPAN: web.AppKey[Callable[[web.Request, str, int, float], None]] = web.AppKey("record_span")
_CLIENT_LEFT = 499  # the status that nginx logs for it


async def enter(route: Route, request: web.Request) -> web.StreamResponse:
    """Call a route's handler, if the client may use it and the server is ready for it."""
    request[_ROUTE] = route
    request[ERROR_FORMATTER] = route.format_error
    frontend = request.app[WHOLE_FRONTEND]
    if frontend.has_started and route.access != "open" and not route.always:
        # In a cluster, the request must see other replicas' changes to keys and adapters.
        await frontend.registry.refresh()
    caller = identify(request, route.access)
    request[OWNER] = caller.owner  # decides whose stored responses /v1/responses can find
    request[FRONTEND] = frontend
    if frontend.has_started:
        view = AdapterView(frontend.registry, caller.tenant, caller.is_operator)
        request[FRONTEND] = frontend.seen_through(view)
    if request.app[IN_CLUSTER] and ACCESS_CHECK_HEADER in request.headers:
        return web.Response(status=204)  # the cluster only asked whether this client may call it
    if not route.always:  # an `always` route also answers while the server starts or drains
        frontend.check_health()
        if request.app[OPEN_REQUESTS].draining:
            raise EngineError("the server is shutting down.")
    if caller.tenant is not None and (route.method, route.access) == ("POST", "api"):
        # Whatever sends a prompt counts, from before its body is read.
        with request.app[RATE_LIMITER].admit(request, caller.tenant):
            return await route.handler(request)
    return await route.handler(request)


@web.middleware
async def record(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answer a request, also if its handler raises, and then count, log and trace it."""
    open_requests = request.app[OPEN_REQUESTS]
    request[LOG_ENTRY] = LogEntry(id=request.headers.get("X-Request-Id") or None)
    start = time.monotonic()
    status = _CLIENT_LEFT  # aiohttp cancels the handler then, so no other status is set
    open_requests.handlers += 1  # a draining server waits for this count to reach 0
    try:
        response = await _answer(request, handler)
        status = response.status
        # Closing makes the client's next request find another server, or a working connection.
        if open_requests.draining or request.content.exception():
            response.force_close()
        return response
    finally:
        open_requests.handlers -= 1
        route = request.get(_ROUTE)
        label = f"{route.method} {route.path}" if route else "other"
        request.app[COUNTERS].http_requests[label, status] += 1
        seconds = time.monotonic() - start
        if request.app[OPTIONS].log_requests:
            _log(request, status, seconds)
        if RECORD_SPAN in request.app and route and route.access != "open":
            request.app[RECORD_SPAN](request, route.path, status, seconds)


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    """For `on_response_prepare`: tell the client the id under which the log has its request."""
    if LOG_ENTRY in request:  # aiohttp answers some bad HTTP before any middleware runs
        unquoted = request[LOG_ENTRY].ensure_id()[:256]
        request_id = quote(unquoted, string.punctuation, errors="replace")
        response.headers["X-Request-Id"] = request_id
        response.headers["Request-Id"] = request_id  # where Anthropic's clients look for it


def hide_malformed(record: logging.LogRecord) -> bool:
    """A filter for aiohttp's log, whose tracebacks quote bad HTTP with its keys and prompts."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError):
        logger.warning("Refused a request that is not valid HTTP (%s)", type(error).__name__)
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def _log(request: web.Request, status: int, seconds: float) -> None:
    route = request.get(_ROUTE)
    # Probes and scrapers, which need no key, would drown out the other lines.
    level = logging.DEBUG if route and route.access == "open" else logging.INFO
    fields = {
        "client": request.remote,
        "method": request.method,
        "path": request.path[:300],
        "status": status,
        "seconds": round(seconds, 6),
        **request[LOG_ENTRY].fields(),
    }
    logger.log(
        level,
        "%s %s %.300r %d %.3fs%s",
        request.remote,
        request.method,
        request.path,
        status,
        seconds,
        request[LOG_ENTRY].text(),
        extra={"fields": fields},  # for --log-format json
    )


async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The handler's response, or else its error in the format of the request's dialect."""
    try:
        return await handler(request)
    except ManyloraError as error:
        return _error_response(request, error, error_info(error))
    except web.HTTPError as error:
        headers = {name: value for name, value in error.headers.items() if name != "Content-Type"}
        if request.method == "OPTIONS" and "Allow" in headers:
            # Without CORS headers, this answer grants pages of other origins nothing.
            return web.Response(status=204, headers=headers)
        response = _error_response(request, error, error_info(error))
        response.headers.update(headers)
        return response
    except web.RequestPayloadError as error:
        info = ErrorInfo(400, "BadRequestError", f"cannot read the request's body: {error}")
        return _error_response(request, ManyloraError(info.message), info)
    except Exception:
        if request.writer.output_size:  # a reply has begun, and aiohttp can only break it off
            raise
        logger.exception("Cannot answer %s %r", request.method, request.path)
        info = ErrorInfo(500, "InternalServerError", "the server failed; see its log.")
        return _error_response(request, ManyloraError(info.message), info)


def _error_response(request: web.Request, error: Exception, info: ErrorInfo) -> web.Response:
    """The reply that tells the client `info`. The log gets `error`."""
    note_error(request, error)
    format_error = request.get(ERROR_FORMATTER, openai_error)
    status, body = format_error(info)
    return json_response(body, status)
