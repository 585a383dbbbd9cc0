"""Errors in the form of the Responses API, which is OpenAI's own and not vLLM's or SGLang's."""

from manylora.server.api.via_chat.request import Json
from manylora.server.errors import ErrorInfo

#: The request is checked as a chat completion, whose names for these fields are the keys.
_PARAMS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "json_schema": "text.format",
}
_CODES = {401: "invalid_api_key", 404: "not_found", 429: "rate_limit_exceeded"}


def responses_error(info: ErrorInfo) -> tuple[int, Json]:
    if info.status == 429:
        kind = "rate_limit_error"
    elif info.status == 424 or info.status >= 500:  # 424: it failed after it was accepted
        kind = "server_error"
    else:
        kind = "invalid_request_error"
    is_unknown_model = info.status == 404 and info.param == "model"
    error = {
        "message": info.message,
        "type": kind,
        "param": _PARAMS.get(info.param or "", info.param),
        "code": "model_not_found" if is_unknown_model else _CODES.get(info.status),
    }
    return info.status, {"error": error}
