"""The calls that a server makes to its replica, over a Unix socket in their private folder.

The server's process is not a Ray worker, so its replica reaches the coordinator and the shared
storage for it. A connection carries one call and one reply, both as msgpack.

The *coordinator* numbers all changes to the cluster's adapter names. A *blob* is the folder in the
shared storage that has one load's files.
"""

import asyncio
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from manylora.adapters.storage.blobs import StorageError
from manylora.adapters.storage.records import UsageFilter, UsageRow
from manylora.cluster.names.table import NameChange
from manylora.spec.errors import AdapterError, EngineError, ManyloraError

SOCKET = "names.sock"
#: The errors that keep their class, and so their HTTP status, on the way. Subclasses come first.
_ERRORS = (StorageError, AdapterError, EngineError, ManyloraError)


class ReplicaSettings(msgspec.Struct, frozen=True):
    """What a replica tells its server at the start, as JSON in an environment variable."""

    folder: str  # has the socket, and the server's copies of adapters' files
    cache_size: int  # bytes of those copies


class GetChanges(msgspec.Struct, tag=True):
    """Returns a list of `ChangeBatch` with everything after the change numbered `since`."""

    since: int


class CommitChange(msgspec.Struct, tag=True):
    """Calls `NameCoordinator.commit`, and returns its result."""

    change: NameChange
    head: int  # the number of the last change that the server knew when it decided on this one


class PublishBlob(msgspec.Struct, tag=True):
    """Copies files to a new blob in the shared storage, and returns its checksum."""

    blob: str
    folder: bytes  # a path need not be UTF-8
    names: list[str]
    checksum: str | None  # what the files must have, if anyone else could have changed them


class FetchBlob(msgspec.Struct, tag=True):
    """Copies a blob from the shared storage into a folder, and returns its checksum."""

    blob: str
    folder: bytes


class DiscardBlob(msgspec.Struct, tag=True):
    """Deletes a published blob whose load has failed before any change named it."""

    blob: str


class WriteUsage(msgspec.Struct, tag=True):
    """Replaces all that one server has counted in one hour."""

    server: str
    hour: int
    rows: list[UsageRow]


class ReadUsage(msgspec.Struct, tag=True):
    """Returns a list of `UsageRow` with the sums over all servers."""

    wanted: UsageFilter
    limit: int


class ExchangeRates(msgspec.Struct, tag=True):
    """Calls `NameCoordinator.exchange_rates`, and returns its result."""

    server: str
    report: bytes


NameCall = (
    GetChanges
    | CommitChange
    | PublishBlob
    | FetchBlob
    | DiscardBlob
    | WriteUsage
    | ReadUsage
    | ExchangeRates
)


class _NameReply(msgspec.Struct):
    result: msgspec.Raw  # or an error's message
    error: int | None = None  # an index into `_ERRORS`


def encode_result(result: Any) -> bytes:
    """The reply that the replica writes when a call succeeds. `call_replica` reads it."""
    return msgspec.msgpack.encode({"result": result})


def encode_error(error: ManyloraError) -> bytes:
    """The reply that the replica writes when a call fails. `call_replica` raises it again."""
    index = next(index for index, kind in enumerate(_ERRORS) if isinstance(error, kind))
    message = str(error).encode(errors="backslashreplace").decode()
    return msgspec.msgpack.encode({"result": message, "error": index})


async def call_replica(folder: Path, call: NameCall, result_type: Any) -> Any:
    """Make one call, and return its result or raise its error."""
    try:
        reader, writer = await asyncio.open_unix_connection(str(folder / SOCKET))
        with closing(writer):
            writer.write(msgspec.msgpack.encode(call))
            writer.write_eof()
            reply = msgspec.msgpack.decode(await reader.read(), type=_NameReply)
    except (OSError, msgspec.DecodeError) as error:
        raise EngineError(f"this server's replica does not answer: {error!r}") from error
    if reply.error is not None:
        raise _ERRORS[reply.error](msgspec.msgpack.decode(reply.result))
    return msgspec.msgpack.decode(reply.result, type=result_type)
