"""What went wrong with a request, and how each dialect says it."""

from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

from manylora.adapters.storage.blobs import StorageError
from manylora.spec.errors import (
    AdapterNotFoundError,
    EngineError,
    GenerationError,
    ManyloraError,
    RequestError,
)

_LORAX_KINDS = {404: "not_found", 424: "generation", 429: "overloaded"}


class ErrorInfo(msgspec.Struct, frozen=True):
    status: int  # as OpenAI's routes give it
    kind: str
    message: str
    param: str | None = None


#: A dialect's status and body for an error.
ErrorFormatter = Callable[[ErrorInfo], tuple[int, dict[str, Any]]]


def error_info(error: ManyloraError | web.HTTPError) -> ErrorInfo:
    if isinstance(error, web.HTTPError):
        return ErrorInfo(error.status, error.reason.replace(" ", "") + "Error", error.text or "")
    message = str(error).encode(errors="backslashreplace").decode()  # a path may be any bytes
    match error:
        case AdapterNotFoundError():
            return ErrorInfo(404, "NotFoundError", message, "model")
        case GenerationError():  # not a 5xx: clients would try again, and fail again
            return ErrorInfo(424, "GenerationError", message)
        case StorageError():
            return ErrorInfo(507, "InsufficientStorageError", message)
        case EngineError():
            return ErrorInfo(503, "ServiceUnavailableError", message)
    param = error.param if isinstance(error, RequestError) else None
    return ErrorInfo(400, "BadRequestError", message, param)


def openai_error(info: ErrorInfo) -> tuple[int, dict[str, Any]]:
    """vLLM's nested form, with SGLang's flat one beside it."""
    status = info.status
    error = {"message": info.message, "type": info.kind, "param": info.param, "code": status}
    return status, {"error": error, "object": "error", **error}


def sglang_error(info: ErrorInfo) -> tuple[int, dict[str, Any]]:
    error = {"message": info.message, "type": info.kind, "code": info.status}
    return info.status, {"error": error | {"retryable": info.status in (429, 503)}}


def lorax_error(info: ErrorInfo) -> tuple[int, dict[str, Any]]:
    status = 422 if info.status == 400 else info.status
    kind = _LORAX_KINDS.get(status, "validation" if status < 500 else "incomplete_generation")
    return status, {"error": info.message, "error_type": kind}
