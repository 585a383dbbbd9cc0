"""An HTTP request and its response as they cross Ray, between the ingress and a replica."""

from collections.abc import Iterable

import msgspec

from manylora.server.relayed import ACCESS_CHECK_HEADER, LAST_EVENTS_HEADER

Headers = list[tuple[str, str]]
#: The one file of a blob that holds a request's body.
BODY_FILE = "body"
_NOT_RELAYED = {
    # These describe one connection, and each hop writes them anew.
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("content-length", "content-encoding", "accept-encoding", "date", "server"),
    # These are between the cluster and its servers.
    ACCESS_CHECK_HEADER.lower(),
    LAST_EVENTS_HEADER.lower(),
}


class RelayedRequest(msgspec.Struct, frozen=True):
    method: str
    path: str  # decoded, so that the server cannot take it for another route than the ingress did
    query: str = ""
    headers: Headers = []
    body: bytes = b""
    #: For a body that is too large to pass through Ray: the blob in the shared storage that has it.
    body_blob: str | None = None
    #: For an admin request, such as a load: it goes on even if its client leaves, and its response
    #: comes in one piece.
    uninterrupted: bool = False


class RelayedResponse(msgspec.Struct, frozen=True):
    status: int
    headers: Headers
    body: bytes = b""
    streams: bool = False  # server-sent events follow, in place of a body
    last_events: bytes = b""  # what ends those events with an error, should the replica die


def relayed_headers(headers: Iterable[tuple[str, str]]) -> Headers:
    """The headers that pass between a client and a server, in either direction."""
    return [(name, value) for name, value in headers if name.lower() not in _NOT_RELAYED]
