"""The responses that clients can retrieve and continue, in this process's memory.

Each belongs to an *owner*, which is what `auth/access.py` made of its request's key. To any other
owner it does not exist. When the store is full, the owner who holds the most loses the response
that it used longest ago, so a busy client cannot push out a quiet one's conversations.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from functools import cached_property

from aiohttp import web

from manylora.server.auth.access import Owner
from manylora.server.errors import NotStoredError

_BYTES_PER_ITEM = 48  # what Python needs for an item besides its JSON


@dataclass(frozen=True)
class StoredResponse:
    """It is all JSON, which takes little memory and which the garbage collector need not walk."""

    body: bytes  # what retrieving it gives
    #: The items of the whole conversation before its output, so it can be continued without its
    #: predecessors. It shares them with those in memory, but counts them as its own.
    conversation: tuple[bytes, ...]
    output: tuple[bytes, ...]

    @cached_property
    def size(self) -> int:
        items = self.conversation + self.output
        return len(self.body) + sum(map(len, items)) + _BYTES_PER_ITEM * len(items)


class ResponseStore:
    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count = max_count
        self._max_bytes = max_bytes
        # Each owner's responses by id, the least recently used first.
        self._responses: dict[Owner, OrderedDict[str, StoredResponse]] = {}
        self._bytes_by_owner: Counter[Owner] = Counter()
        self.count = 0
        self.bytes = 0

    @property
    def is_on(self) -> bool:
        return self._max_count > 0 and self._max_bytes > 0

    def put(self, owner: Owner, response_id: str, response: StoredResponse) -> bool:
        """Store a response under a new id. Return whether there was space for it."""
        if response.size > self._max_bytes:  # do not empty the store for it
            return False
        self._responses.setdefault(owner, OrderedDict())[response_id] = response
        self._bytes_by_owner[owner] += response.size
        self.count += 1
        self.bytes += response.size
        while self.bytes > self._max_bytes:
            self._drop_oldest(max(self._responses, key=self._bytes_by_owner.__getitem__))
        while self.count > self._max_count:
            self._drop_oldest(max(self._responses, key=lambda each: len(self._responses[each])))
        return response_id in self._responses.get(owner, ())

    def find(self, owner: Owner, response_id: str) -> StoredResponse | None:
        """Return one of the owner's responses, and count that as a use."""
        owned = self._responses.get(owner)
        if owned is None or response_id not in owned:
            return None
        owned.move_to_end(response_id)
        return owned[response_id]

    def delete(self, owner: Owner, response_id: str) -> bool:
        """Return whether the owner had such a response."""
        owned = self._responses.get(owner)
        if owned is None or response_id not in owned:
            return False
        size = owned.pop(response_id).size
        self._bytes_by_owner[owner] -= size
        self.count -= 1
        self.bytes -= size
        if not owned:
            del self._responses[owner]
            del self._bytes_by_owner[owner]
        return True

    def _drop_oldest(self, owner: Owner) -> None:
        self.delete(owner, next(iter(self._responses[owner])))


def not_stored(what: str, unknown_id: str) -> NotStoredError:
    """The same error whether the id never existed, has been dropped or is another owner's."""
    return NotStoredError(
        f"the {what} {unknown_id!r:.100} is not stored for this key. Responses stay in the "
        "memory of the one server that made them, until it needs the space or ends. "
        "Send the whole conversation as input instead."
    )


RESPONSE_STORE = web.AppKey("response_store", ResponseStore)
