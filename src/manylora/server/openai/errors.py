"""An error as a status and a body."""

from typing import Any

from manylora.adapters.blobs import StorageError
from manylora.spec.errors import (
    AdapterNotFoundError,
    EngineError,
    GenerationError,
    ManyloraError,
    RequestError,
)


def error_body(status: int, kind: str, message: str, param: str | None = None) -> dict[str, Any]:
    """vLLM's nested form, with SGLang's flat one beside it. `code` is the status."""
    message = message.encode(errors="backslashreplace").decode()  # a file's name may be any bytes
    error = {"message": message, "type": kind, "param": param, "code": status}
    return {"error": error, "object": "error", **error}


def describe(error: ManyloraError) -> dict[str, Any]:
    match error:
        case AdapterNotFoundError():
            return error_body(404, "NotFoundError", str(error), "model")
        case GenerationError():  # not a 5xx: clients would try again, and fail again
            return error_body(424, "GenerationError", str(error))
        case StorageError():
            return error_body(507, "InsufficientStorageError", str(error))
        case EngineError():
            return error_body(503, "ServiceUnavailableError", str(error))
    param = error.param if isinstance(error, RequestError) else None
    return error_body(400, "BadRequestError", str(error), param)
