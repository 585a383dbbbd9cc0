"""What the front and the engine say to each other."""

from array import array
from itertools import pairwise
from typing import Any, Literal

import msgspec

from manylora.spec.sampling import Sampling

MAX_MIX = 8


class Grammar(msgspec.Struct, frozen=True):
    """What an answer must follow. The front has seen it compile in bounded time."""

    text: str  # as llguidance's matcher takes it
    tokenizer: str  # the path of a tokenizer.json, whose content never changes
    vocab: int
    slow: bool = False  # to compile, so that quick ones must not queue behind it


class Image(msgspec.Struct, frozen=True):
    """What the vision tower turns into one run of tokens: a picture, a tile or frames."""

    digest: str  # of the other fields but `start`
    start: int
    tokens: int
    shape: tuple[int, int, int]  # frames, height and width
    pixels: bytes  # RGB, resized already


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """One sequence to generate. The front has checked its ids and its length.

    The engine reads neither `sampling.n` nor the options that concern text.
    """

    id: int
    prompt: list[int]
    sampling: Sampling
    # Digests in ascending order, with their weights. Several, or a weight other than 1, only if
    # none is `special`. At most MAX_MIX.
    adapters: tuple[tuple[str, float], ...] = ()
    adapters_from: int = 0  # the tokens before this one get the base model alone
    sample: int = 0  # which of the `n`; with the seed it names the random stream
    end_tokens: tuple[int, ...] = ()  # all ids that end it, `stop_token_ids` included
    salt: str | None = None
    priority: int = 0  # lower values are admitted first
    grammar: Grammar | None = None  # `end_tokens` are allowed only where it may end
    images: tuple[Image, ...] = ()  # in order
    # With rotary axes: int32 [time, row or column, token]. New tokens follow the highest.
    positions: bytes = b""


class Logprob(msgspec.Struct, array_like=True, gc=False):
    """One position: its token's log-probability, and the likeliest tokens with theirs.

    A scored prompt has millions of these numbers. They stay packed as int32 and float32 until a
    reply needs them, since making a Python object of each would pause the engine and the server.
    """

    value: float
    packed_top_ids: bytes = b""
    packed_top_values: bytes = b""
    rank: int = 1  # of its token; the likeliest has 1
    packed_listed: bytes = b""

    @property
    def top_ids(self) -> list[int]:
        """The likeliest tokens, best first."""
        return array("i", self.packed_top_ids).tolist()

    @property
    def top_values(self) -> list[float]:
        return array("f", self.packed_top_values).tolist()

    @property
    def listed(self) -> list[float]:
        """The log-probabilities of `Sampling.logprob_token_ids`."""
        return array("f", self.packed_listed).tolist()


class Failure(msgspec.Struct, array_like=True):
    """Why a request failed, and which of `errors`' classes tells the user."""

    kind: Literal["request", "adapter", "generation", "engine"]
    message: str


class Output(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """News of one request. Its last one has `finish` or `failure`."""

    id: int
    token: int | None = None  # None only with a failure, or when max_tokens is 0
    finish: Literal["stop", "length"] | None = None  # "stop": `token` is an end token
    logprob: Logprob | None = None
    cached_tokens: int | None = None  # in the first output only
    prompt_logprobs: list[Logprob] | None = None  # likewise; from the second prompt token on
    failure: Failure | None = None
    queued: float | None = None  # in the first output: seconds from arrival to the first step


class EngineInfo(msgspec.Struct, frozen=True, tag=True):
    """The settings in force, on each replica. The engine sends it when it is ready."""

    device: str
    device_name: str
    dtype: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_bytes: int
    pool_pages: int
    pool_tokens: int  # what those pages hold of the KV of all layers
    host_pages: int
    device_warning: str | None = None  # why the model runs on the CPU of a machine with a GPU


class Activity(msgspec.Struct, array_like=True):
    """Of one adapter. The counts start when it is staged."""

    running: int = 0
    waiting: int = 0
    loads: int = 0
    evictions: int = 0


class Stats(msgspec.Struct, frozen=True, tag=True):
    """Summed over the replicas."""

    pool_pages: int
    running: int
    waiting: int
    free_pages: int
    cached_pages: int  # prefixes that no request uses now
    adapter_pages: int
    resident_adapters: int
    host_adapters: int
    steps: int
    preemptions: int
    adapter_loads: int  # copies from the host cache to the pool
    adapter_evictions: int
    late_compiles: int = 0  # kernels compiled since the engine said that it was ready
    adapters: dict[str, Activity] = {}  # by digest, where any is above 0


#: The fields of `Request` that can be large and that neighbours often share, with their blanks.
_SHAREABLE: dict[str, Any] = {
    "prompt": [],
    "sampling": Sampling(),
    "end_tokens": (),
    "grammar": None,
}


class Add(msgspec.Struct, tag=True):
    """Start requests. What one shares with its predecessor is sent, decoded and checked once."""

    requests: list[Request]
    shared: dict[int, list[str]] = {}  # by request id: the fields that are left blank for this

    @classmethod
    def pack(cls, requests: list[Request]) -> "Add":
        packed = requests[:1]
        shared = {}
        for previous, request in pairwise(requests):
            blanks = {}
            for name, blank in _SHAREABLE.items():
                value = getattr(request, name)
                if value is getattr(previous, name) or value == getattr(previous, name):
                    blanks[name] = blank
            shared[request.id] = list(blanks)
            packed.append(msgspec.structs.replace(request, **blanks))
        return cls(packed, shared)

    def unpack(self) -> list[Request]:
        requests: list[Request] = []
        for request in self.requests:
            values = {name: getattr(requests[-1], name) for name in self.shared.get(request.id, ())}
            requests.append(msgspec.structs.replace(request, **values))
        return requests


class Cancel(msgspec.Struct, tag=True):
    id: int


class Forget(msgspec.Struct, tag=True):
    """Free an adapter's memory once its requests have ended."""

    digest: str


class Unavailable(msgspec.Struct, tag=True):
    """The answer to a `Fetch` that failed."""

    digest: str
    message: str


class GetStats(msgspec.Struct, tag=True):
    pass


class Prepare(msgspec.Struct, tag=True):
    """Grammars will name this tokenizer."""

    tokenizer: str
    vocab: int


class Flush(msgspec.Struct, tag=True):
    """Drop the cached prefixes that no request uses."""


class GetPlaces(msgspec.Struct, tag=True):
    pass


class Place(msgspec.Struct, array_like=True):
    tier: Literal["device", "host", "source"]  # the nearest one that holds the adapter
    bytes: int  # of the pages that it takes there, or would


class Places(msgspec.Struct, tag=True):
    adapters: dict[str, Place]  # by digest


class Pin(msgspec.Struct, tag=True):
    """Keep a staged adapter in the pool from now on, or stop doing so."""

    digest: str
    pinned: bool


class Pinned(msgspec.Struct, tag=True):
    refusal: str | None = None


class Outputs(msgspec.Struct, tag=True):
    outputs: list[Output]


class Staged(msgspec.Struct, tag=True):
    """An adapter is in the host cache now, or was refused."""

    digest: str
    refusal: str | None = None


class Fetch(msgspec.Struct, tag=True):
    """A request needs an adapter that the engine no longer holds."""

    digest: str


class Log(msgspec.Struct, tag=True):
    level: int
    message: str


class Evicted(msgspec.Struct, tag=True):
    """These adapters have had to leave the pool."""

    digests: list[str]


class Beat(msgspec.Struct, tag=True):
    """The process is not frozen."""


class Ended(msgspec.Struct, tag=True):
    """The engine cannot go on."""

    reason: str


class Refused(msgspec.Struct, tag=True):
    """The engine cannot start."""

    message: str


ToEngine = Add | Cancel | Forget | Unavailable | GetStats | Prepare | Flush | GetPlaces | Pin
FromEngine = (
    EngineInfo
    | Refused
    | Ended
    | Beat
    | Log
    | Outputs
    | Staged
    | Fetch
    | Evicted
    | Stats
    | Places
    | Pinned
)
