"""The one line that the log has for each request.

Whatever a client chose is escaped and cut short, so it cannot forge a line. Prompts,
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


@dataclass(frozen=True)
class RequestUsage:
    """What a request that generated has used."""

    adapters: list[str]
    digests: list[str]  # content hashes of the versions that answered; a mix has a single one
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    finish: list[str]  # the reasons for which its sequences ended
    # Of the sequence that started first, if any did.
    queue_seconds: float | None
    first_token_seconds: float | None


@dataclass(frozen=True)
class RequestFailure:
    error: str  # the exception's class
    param: str | None  # the request's field that is at fault
    reason: str


@dataclass
class LogEntry:
    """What is known of a request beyond its method, path and status."""

    id: str | None = None
    tenant: str | None = None
    model: str | None = None  # as the client named it; in a line of text only if the request failed
    usage: RequestUsage | None = None
    failure: RequestFailure | None = None

    def ensure_id(self) -> str:
        """The request's id. It gets a new one if neither its client nor its route gave it one."""
        if self.id is None:
            self.id = uuid.uuid4().hex
        return self.id

    def text(self) -> str:
        """The end of the request's line. Each field has a space before it."""
        text = f" id={self.ensure_id()!r:.100}"
        if self.tenant is not None:
            text += f" tenant={self.tenant}"
        usage = self.usage
        failure = self.failure
        if failure is not None and self.model is not None:
            text += f" model={self.model!r:.300}"
        if usage is not None:
            text += f" adapters={usage.adapters!r:.300} prompt_tokens={usage.prompt_tokens}"
            text += f" generated_tokens={usage.generated_tokens} finish={','.join(usage.finish)}"
        if failure is not None:
            text += f" error={failure.error}"
            if failure.param:
                text += f" param={failure.param!r:.100}"
            text += f" reason={failure.reason!r:.500}"
        return text

    def fields(self) -> dict[str, Any]:
        """The same and more, for a log of JSON lines."""
        fields: dict[str, Any] = {
            "request_id": self.ensure_id()[:300],
            "tenant": self.tenant,
            "model": self.model,
        }
        for part in (self.usage, self.failure):
            if part is not None:
                fields |= vars(part)
        return fields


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
    """Remember why a request failed."""
    param = error.param[:100] if isinstance(error, RequestError) and error.param else None
    request[LOG_ENTRY].failure = RequestFailure(type(error).__name__, param, _reason(error)[:500])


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
