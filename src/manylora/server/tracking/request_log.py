"""The one line that the log has for each request.

Whatever a client chose is written with `repr` and cut short, so it cannot forge a line. Prompts,
answers, query strings and keys are never written.
"""

import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from manylora.adapters.storage.blobs import StorageError
from manylora.spec.errors import AdapterError, EngineError, RequestError

# The messages of these errors quote names and paths at most, and so are logged in full.
_WITHOUT_PROMPT_TEXT = (AdapterError, EngineError, StorageError, web.HTTPError)
# Where other messages may repeat a part of the request.
_QUOTED = re.compile(
    r"""
    (?<!\w) (?: '[^'\\]{0,30}' | "[^"\\]{0,30}" )  # a short value in quotes
    | (?<!\w) ['"] .*  # a longer one, which may have been cut off before its closing quote
    | (?<=\D:\ ) .*  # what a template or a parser said; "prompt 3: " is no such start
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass
class LogEntry:
    """What is known of a request beyond its method, path and status."""

    id: str | None = None
    model: str | None = None  # as the client named it; logged only if the request failed
    usage: str = ""  # the adapters, the token counts and why the sequences finished
    failure: str = ""

    def text(self) -> str:
        """The end of the request's line. Each field has a space before it."""
        text = ""
        if self.id is not None:
            text += f" id={self.id!r:.100}"
        if self.failure and self.model is not None:
            text += f" model={self.model!r:.300}"
        return text + self.usage + self.failure


LOG_ENTRY = web.RequestKey("log_entry", LogEntry)


def note_fields(request: web.Request, fields: Mapping[str, Any]) -> None:
    """Remember the id and the model that a body names on any route, in case it is refused."""
    entry = request[LOG_ENTRY]
    # Until now `entry.id` is the X-Request-Id header, which wins over the body's `request_id`.
    entry.id = _first_text(fields.get("rid"), entry.id, fields.get("request_id"))
    parameters = fields.get("parameters")
    nested_id = parameters.get("adapter_id") if isinstance(parameters, dict) else None
    names = [fields.get(field) for field in ("lora_name", "lora_path", "adapter_id", "model")]
    entry.model = _first_text(nested_id, *names)


def note_error(request: web.Request, error: Exception) -> None:
    """Remember why a request failed, and give it an id if it has none yet."""
    entry = request[LOG_ENTRY]
    if entry.id is None:
        entry.id = uuid.uuid4().hex
    entry.failure = f" error={type(error).__name__}"
    if isinstance(error, RequestError) and error.param:
        entry.failure += f" param={error.param!r:.100}"
    entry.failure += f" reason={_reason(error)!r:.500}"


def _reason(error: Exception) -> str:
    """The error's message, with "..." in place of anything that may be a client's text."""
    message = (error.text or "") if isinstance(error, web.HTTPError) else str(error)
    if isinstance(error, _WITHOUT_PROMPT_TEXT):
        return message
    return _QUOTED.sub("...", message)


def _first_text(*values: Any) -> str | None:
    """The first value that is a string with something in it, cut to what a line can show."""
    for value in values:
        if isinstance(value, str) and value:
            return value[:300]
    return None
