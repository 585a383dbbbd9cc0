"""What went wrong with a request, and how each *dialect* (OpenAI, SGLang, LoRAX) reports it."""

from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

from manylora.adapters.names.tenants import UnknownTenantError
from manylora.adapters.storage.blobs import StorageError
from manylora.spec.errors import (
    AdapterNotFoundError,
    ConflictError,
    EngineError,
    GenerationError,
    ManyloraError,
    NotAllowedError,
    RequestError,
    WakeError,
)

_LORAX_ERROR_TYPES = {404: "not_found", 424: "generation", 429: "overloaded"}


class NotStoredError(ManyloraError):
    """A request names a stored response that its client does not have here."""


class ErrorInfo(msgspec.Struct, frozen=True):
    """An error as a client is told it, in no dialect yet."""

    status: int  # as OpenAI's routes give it
    kind: str  # OpenAI's `type`
    message: str
    param: str | None = None  # the request's field that is at fault


#: Gives the HTTP status and the JSON body with which one dialect reports an error.
ErrorFormatter = Callable[[ErrorInfo], tuple[int, dict[str, Any]]]


def error_info(error: ManyloraError | web.HTTPError) -> ErrorInfo:
    """What to tell the client whose request raised `error`."""
    if isinstance(error, web.HTTPError):
        kind = error.reason.replace(" ", "") + "Error"
        return ErrorInfo(error.status, kind, error.text or "")
    # The message may hold a path, whose bytes need not be UTF-8.
    message = str(error).encode(errors="backslashreplace").decode()
    match error:
        case AdapterNotFoundError():
            return ErrorInfo(404, "NotFoundError", message, "model")
        case NotStoredError() | UnknownTenantError():
            return ErrorInfo(404, "NotFoundError", message)
        case NotAllowedError():
            return ErrorInfo(403, "ForbiddenError", message)
        case ConflictError():
            return ErrorInfo(409, "ConflictError", message)
        case GenerationError():  # not a 5xx: clients would try again, and fail again
            return ErrorInfo(424, "GenerationError", message)
        case StorageError():
            return ErrorInfo(507, "InsufficientStorageError", message)
        case EngineError() | WakeError():
            return ErrorInfo(503, "ServiceUnavailableError", message)
        case RequestError():
            return ErrorInfo(400, "BadRequestError", message, error.param)
    return ErrorInfo(400, "BadRequestError", message)


def openai_error(info: ErrorInfo) -> tuple[int, dict[str, Any]]:
    """Both forms at once: vLLM nests the fields under `error`, and SGLang has them at the top."""
    fields = {"message": info.message, "type": info.kind, "param": info.param, "code": info.status}
    return info.status, {"error": fields, "object": "error", **fields}


def sglang_error(info: ErrorInfo) -> tuple[int, dict[str, Any]]:
    """The form of SGLang's native routes."""
    fields = {
        "message": info.message,
        "type": info.kind,
        "code": info.status,
        "retryable": info.status in (429, 503),
    }
    return info.status, {"error": fields}


def lorax_error(info: ErrorInfo) -> tuple[int, dict[str, Any]]:
    """The form of LoRAX's routes, where a bad request is a 422."""
    status = 422 if info.status == 400 else info.status
    otherwise = "validation" if status < 500 else "incomplete_generation"
    return status, {"error": info.message, "error_type": _LORAX_ERROR_TYPES.get(status, otherwise)}
