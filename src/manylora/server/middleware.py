"""What every request passes: the key check, errors in its dialect, and its line in the log."""

import logging
import time

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from manylora.server.auth.access import require
from manylora.server.errors import ErrorInfo, error_info, openai_error
from manylora.server.http import FRONTEND, OPTIONS, json_response
from manylora.server.metrics.traffic import FLIGHT, TRAFFIC
from manylora.server.relayed import ACCESS_CHECK_HEADER, IN_CLUSTER
from manylora.server.routes import ERROR_FORMATTER, Route
from manylora.spec.errors import EngineError, ManyloraError

logger = logging.getLogger("manylora")
_ROUTE = web.RequestKey("route", Route)
_CLIENT_LEFT = 499  # as nginx logs it


async def enter(route: Route, request: web.Request) -> web.StreamResponse:
    request[_ROUTE], request[ERROR_FORMATTER] = route, route.format_error
    require(request, route.access)
    if request.app[IN_CLUSTER] and ACCESS_CHECK_HEADER in request.headers:
        return web.Response(status=204)
    if not route.always:
        request.app[FRONTEND].check_health()
        if request.app[TRAFFIC].draining:
            raise EngineError("the server is shutting down.")
        if route.access != "open":  # in a cluster, the handler must see other replicas' loads
            await request.app[FRONTEND].registry.refresh()
    return await route.handler(request)


@web.middleware
async def record(request: web.Request, handler: Handler) -> web.StreamResponse:
    traffic, start, status = request.app[TRAFFIC], time.monotonic(), _CLIENT_LEFT
    traffic.handlers += 1
    try:
        response = await _answer(request, handler)
        status = response.status
        # So that the client's next request finds another server, or a connection that works.
        if traffic.draining or request.content.exception():
            response.force_close()
        return response
    finally:
        traffic.handlers -= 1
        route, flight = request.get(_ROUTE), request.get(FLIGHT)
        traffic.replies[f"{route.method} {route.path}" if route else "other", status] += 1
        if request.app[OPTIONS].log_requests:
            logger.log(
                logging.DEBUG if route and route.access == "open" else logging.INFO,
                "%s %s %.300r %d %.3fs%s",
                *(request.remote, request.method, request.path, status),
                *(time.monotonic() - start, flight.summary if flight else ""),
            )


def hide_malformed(record: logging.LogRecord) -> bool:
    """A filter for aiohttp's log, whose tracebacks quote bad HTTP with its keys and prompts."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError):
        logger.warning("Refused a request that is not valid HTTP (%s)", type(error).__name__)
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except ManyloraError as error:
        info = error_info(error)
    except web.HTTPError as error:
        info = error_info(error)
        headers = {name: value for name, value in error.headers.items() if name != "Content-Type"}
        if request.method == "OPTIONS" and "Allow" in headers:  # it grants other origins nothing
            return web.Response(status=204, headers=headers)
    except web.RequestPayloadError as error:
        info = ErrorInfo(400, "BadRequestError", f"cannot read the request's body: {error}")
    except Exception:
        if request.writer.output_size:  # a reply has begun, and aiohttp can only break it off
            raise
        logger.exception("Cannot answer %s %r", request.method, request.path)
        info = ErrorInfo(500, "InternalServerError", "the server failed; see its log.")
    status, body = request.get(ERROR_FORMATTER, openai_error)(info)
    response = json_response(body, status)
    response.headers.update(headers)
    return response
