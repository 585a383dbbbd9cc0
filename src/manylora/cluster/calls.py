"""A request and a reply as they cross Ray, and the little that a cluster reads of them."""

from collections.abc import Iterable
from typing import Any

import msgspec

from manylora.adapters.storage.sources import S3
from manylora.server.errors import ErrorInfo, lorax_error, openai_error
from manylora.spec.messages import MAX_MIX

Headers = list[tuple[str, str]]
ADAPTERS = "/v1/adapters/"
#: The routes that take `lora_name`, and whether each one loads.
BY_LORA_NAME = {
    "/v1/load_lora_adapter": True,
    "/v1/unload_lora_adapter": False,
    "/load_lora_adapter": True,
    "/load_lora_adapter_from_tensors": True,
    "/unload_lora_adapter": False,
}
MAX_NAMED = 8192  # different names in one call
RELAY_HEADER = "X-Manylora-Relay"
_NOT_RELAYED = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("content-length", "content-encoding", "accept-encoding", "date", "server"),
    RELAY_HEADER.lower(),
}


class Call(msgspec.Struct, frozen=True):
    method: str
    path: str  # decoded, so that the server cannot read it otherwise than we do
    query: str = ""
    headers: Headers = []
    body: bytes = b""
    spooled: str | None = None  # a blob whose one file is the body
    named: tuple[str, ...] = ()  # what may be adapters' names, the likeliest first
    lorax: bool = False
    fetchable: tuple[str, ...] = ()  # those that `--fetch-adapters` takes for sources

    @property
    def loads(self) -> bool | None:
        """True for a load, False for an unload, and None for any other call."""
        if self.path.startswith(ADAPTERS) and self.path != ADAPTERS:
            return {"PUT": True, "DELETE": False}.get(self.method)
        return BY_LORA_NAME.get(self.path) if self.method == "POST" else None

    @property
    def sglang_change(self) -> bool:
        return self.path in BY_LORA_NAME and not self.path.startswith("/v1/")


class Reply(msgspec.Struct, frozen=True):
    status: int
    headers: Headers
    body: bytes = b""
    streams: bool = False  # whole events follow

    def json(self) -> Any:
        return msgspec.json.decode(self.body)

    def holding(self, body: Any) -> "Reply":
        data = body if isinstance(body, bytes) else msgspec.json.encode(body)
        return msgspec.structs.replace(self, body=data)


def relayed(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in _NOT_RELAYED]


def json_reply(body: Any, status: int = 200) -> Reply:
    return Reply(status, [("Content-Type", "application/json; charset=utf-8")]).holding(body)


def failure(call: Call, fault: ErrorInfo) -> Reply:
    """An error of the cluster's own, in the call's dialect."""
    status, body = openai_error(fault)
    if call.lorax:  # there, loading an adapter is a part of generating
        fault = msgspec.structs.replace(fault, status=424) if status == 400 else fault
        status, body = lorax_error(fault)
    elif call.sglang_change:
        body = {"success": False, "error_message": fault.message, "loaded_adapters": {}}
    return json_reply(body, status)


def fields(body: bytes) -> dict[str, msgspec.Raw]:
    """A body's fields, unread. The server refuses a body that has none."""
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}


def field(found: dict[str, msgspec.Raw], name: str) -> Any:
    try:
        return msgspec.json.decode(found.get(name, b"null"))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def with_names(call: Call) -> Call:
    """Find every name that any dialect could take for an adapter's."""
    found = fields(call.body)
    parameters = fields(bytes(found.get("parameters", b"")))
    merged = fields(bytes(parameters.get("merged_adapters", b"")))
    ids = _texts(field(parameters, "adapter_id"), field(merged, "ids"))
    named = _texts(field(found, "adapters"), field(found, "lora_path"), ids, field(found, "model"))
    lorax, source = "inputs" in found, field(parameters, "adapter_source")
    may_fetch = lorax and source != "pbase"
    fetchable = tuple(
        id for id in ids[:MAX_MIX] if may_fetch and (source != "s3" or id.startswith(S3))
    )
    return msgspec.structs.replace(
        call, named=named[: MAX_NAMED + 1], lorax=lorax, fetchable=fetchable
    )


def _texts(*values: Any) -> tuple[str, ...]:
    found = (x for each in values for x in (each if type(each) in (dict, list, tuple) else [each]))
    return tuple(dict.fromkeys(text for text in found if text and isinstance(text, str)))
