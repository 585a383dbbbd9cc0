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


class Fault(msgspec.Struct, frozen=True):
    status: int  # as OpenAI's routes give it
    kind: str
    message: str
    param: str | None = None


#: A dialect's status and body for a fault.
Render = Callable[[Fault], tuple[int, dict[str, Any]]]


def fault_of(error: ManyloraError | web.HTTPError) -> Fault:
    if isinstance(error, web.HTTPError):
        return Fault(error.status, error.reason.replace(" ", "") + "Error", error.text or "")
    message = str(error).encode(errors="backslashreplace").decode()  # a path may be any bytes
    match error:
        case AdapterNotFoundError():
            return Fault(404, "NotFoundError", message, "model")
        case GenerationError():  # not a 5xx: clients would try again, and fail again
            return Fault(424, "GenerationError", message)
        case StorageError():
            return Fault(507, "InsufficientStorageError", message)
        case EngineError():
            return Fault(503, "ServiceUnavailableError", message)
    param = error.param if isinstance(error, RequestError) else None
    return Fault(400, "BadRequestError", message, param)


def openai_error(fault: Fault) -> tuple[int, dict[str, Any]]:
    """vLLM's nested form, with SGLang's flat one beside it."""
    status = fault.status
    error = {"message": fault.message, "type": fault.kind, "param": fault.param, "code": status}
    return status, {"error": error, "object": "error", **error}


def sglang_error(fault: Fault) -> tuple[int, dict[str, Any]]:
    error = {"message": fault.message, "type": fault.kind, "code": fault.status}
    return fault.status, {"error": error | {"retryable": fault.status in (429, 503)}}


def lorax_error(fault: Fault) -> tuple[int, dict[str, Any]]:
    status = 422 if fault.status == 400 else fault.status
    kind = _LORAX_KINDS.get(status, "validation" if status < 500 else "incomplete_generation")
    return status, {"error": fault.message, "error_type": kind}
