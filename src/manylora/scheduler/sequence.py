"""One request's progress, and the keys under which its pages are cached."""

import hashlib
import time
from array import array
from dataclasses import dataclass, field

import msgspec

from manylora.scheduler.pool import Block
from manylora.spec.messages import Logprob, Request
from manylora.spec.pages import PAGE_TOKENS
from manylora.spec.plan import Resident


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """A step closes some of the gap between `computed` and `known`.

    Both count steps in flight, so `known` may be ahead of `tokens`.
    """

    request: Request
    tokens: list[int]
    known: int
    limit: int  # the length at which it stops
    seed: int
    computed: int = 0
    in_flight: int = 0
    ended: bool = False
    preempted: bool = False  # it gives up its pages once no step in flight names it
    paused: bool = False  # its next token may not be sampled yet
    long: bool = False
    arrived: float = field(default_factory=time.monotonic)
    queued: float | None = None  # seconds until it first ran
    cached_tokens: int | None = None
    scores: list[Logprob] | None = None  # of the prompt, until they are sent

    # What it holds while it runs.
    slot: int = -1
    group: int = 0
    blocks: list[Block] = field(default_factory=list)
    pages: bytes = b""  # the blocks' page numbers, as int32
    published: int = 0  # how many of the blocks were offered to the prefix cache
    held: list[Block] = field(default_factory=list)  # its adapters
    residents: tuple[Resident, ...] = ()
    rank: int = 0  # theirs, added up

    _keys: list[bytes] = field(default_factory=list)

    @classmethod
    def of(cls, request: Request, max_length: int, seed: int) -> "Sequence":
        sampling, length = request.sampling, len(request.prompt)
        wanted = max_length if sampling.max_tokens is None else length + sampling.max_tokens
        seed = seed if sampling.seed is None else sampling.seed
        scores: list[Logprob] | None = None if sampling.prompt_logprobs is None else []
        limit = min(wanted, max_length)
        return cls(request, list(request.prompt), length, limit, seed, scores=scores)

    @property
    def digests(self) -> list[str]:
        return [digest for digest, _ in self.request.adapters]

    @property
    def gap(self) -> int:
        """The tokens that are left to compute now. The last one generated never is."""
        done = self.known == self.limit > len(self.request.prompt)
        idle = done or self.ended or self.preempted or self.paused
        return 0 if idle else self.known - self.computed

    def extend(self, blocks: list[Block]) -> None:
        self.blocks += blocks
        self.pages += array("i", [block.pages[0] for block in blocks]).tobytes()

    def go_long(self) -> None:
        """Switch to LongRoPE's second frequencies, for which no key so far is right."""
        self.long, self._keys = True, []

    def key(self, page: int) -> bytes:
        """A hash of everything that the KV in a full page depends on, or must be kept apart by."""
        while (index := len(self._keys)) <= page:
            request, end = self.request, (index + 1) * PAGE_TOKENS
            tokens, parent = self.tokens[end - PAGE_TOKENS : end], self._keys[-1] if index else b""
            active = request.adapters and end > request.adapters_from
            adapters = (request.adapters, request.adapters_from) if active else None
            # An image that began earlier is in the parent's key. Its first token's position in
            # time tells the same frames at another rate apart.
            images = [
                (x.digest, x.start, request.positions[4 * x.start : 4 * (x.start + 1)])
                for x in request.images
                if 0 < end - x.start <= PAGE_TOKENS
            ]
            fields = parent, tokens, adapters, request.salt, self.long, images
            self._keys.append(hashlib.sha256(msgspec.msgpack.encode(fields)).digest())
        return self._keys[page]
