"""The lines of OpenAI's batch files, in which each request and each reply has an *envelope*.

A request's envelope has its `url`, its `body`, and a `custom_id` by which its reply is found.
"""

import uuid
from collections.abc import Collection, Mapping
from typing import Any

from manylora.server.errors import ErrorInfo
from manylora.spec.errors import RequestError

Json = dict[str, Any]


def is_envelope(fields: Mapping[str, Any]) -> bool:
    """Whether a line is an envelope. A bare body may have a `custom_id` too, which is ignored."""
    has_own_fields = not fields.keys().isdisjoint(("url", "body"))
    return has_own_fields and fields.keys().isdisjoint(("prompt", "messages"))


class BatchFile:
    """Opens the envelopes of one file. Give it the lines in order."""

    def __init__(self, urls: Collection[str]) -> None:
        """`urls` are those that can be answered."""
        self._urls = urls
        self._line_by_id: dict[str | int, int] = {}

    def open(self, envelope: Json, line: int) -> tuple[str, Json]:
        """Check an envelope, and return its url and its body's fields that are not null."""
        custom_id = envelope.get("custom_id")
        # A table's export has whole numbers for ids, and gets them back as they are.
        if not isinstance(custom_id, str | int) or isinstance(custom_id, bool):
            raise RequestError("each line of a batch file needs a string custom_id.", "custom_id")
        first_line = self._line_by_id.setdefault(custom_id, line)
        if first_line != line:
            raise RequestError(f"line {first_line} has the same custom_id.", "custom_id")
        if envelope.get("method", "POST") not in ("POST", "post"):
            raise RequestError("method must be POST.", "method")
        # Azure's batch files leave out the version.
        url = "/v1" + str(envelope.get("url")).removeprefix("/v1")
        if url not in self._urls:
            raise RequestError(f"url must be one of {', '.join(self._urls)}.", "url")
        body = envelope.get("body")
        if not isinstance(body, dict):
            raise RequestError("body must be a JSON object.", "body")
        return url, {name: value for name, value in body.items() if value is not None}


def reply_line(custom_id: Any, body: Json, status: int = 200) -> Json:
    """The line for a request that has reached its route."""
    unique = uuid.uuid4().hex
    response = {"status_code": status, "request_id": f"req_{unique}", "body": body}
    return {
        "id": f"batch_req_{unique}",
        "custom_id": custom_id,
        "response": response,
        "error": None,
    }


def error_line(custom_id: Any, info: ErrorInfo, body: Json, line: int) -> Json:
    """The line for a request that failed. Some readers check its status, and others its `error`."""
    error = {"code": info.kind, "message": info.message, "param": info.param, "line": line}
    return reply_line(custom_id, body, info.status) | {"error": error}
