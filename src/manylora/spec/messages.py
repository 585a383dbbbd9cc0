"""The messages between the *front* (the HTTP server's or `LLM`'s process) and an engine process.

They travel as msgpack. `ToEngine` and `FromEngine`, at the end, list which go in each direction.

The engine knows an adapter only by its *digest*, the hash of its content. An adapter is *staged*
once the front has sent its weights and the engine has put them in its host cache. From there they
are copied into the *pool*, the device's pages, which adapters share with the KV cache.
"""

from array import array
from itertools import pairwise
from typing import Any, Literal

import msgspec

from manylora.spec.pooling import Pooling
from manylora.spec.sampling import Sampling

MAX_MIX = 8  # the most adapters that one request may apply together


class Grammar(msgspec.Struct, frozen=True):
    """What a structured answer must follow. The front has seen it compile in bounded time."""

    text: str  # as llguidance's matcher takes it
    tokenizer: str  # the path of a tokenizer.json, whose content never changes
    vocab: int  # the number of tokens that a mask covers
    slow: bool = False  # whether it takes long to compile; quick ones do not queue behind those


class Image(msgspec.Struct, frozen=True):
    """What the vision tower turns into consecutive tokens: a picture, a tile or video frames."""

    digest: str  # of the other fields but `start`
    start: int  # the position of its first token in the prompt
    tokens: int  # how many it takes there
    shape: tuple[int, int, int]  # frames, height and width
    pixels: bytes  # RGB, resized already
    # Whether its tokens also attend to the later ones among them. One step then computes them all.
    bidirectional: bool = False


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """One sequence to generate. The front has checked its ids and its length.

    The engine makes one sequence whatever `sampling.n` is, and ignores the options about text.
    """

    id: int
    prompt: list[int]
    sampling: Sampling
    # At most MAX_MIX digests in ascending order, with their weights. There are several, or a weight
    # other than 1, only if all are plain LoRA: without DoRA, biases, norms or replaced rows.
    adapters: tuple[tuple[str, float], ...] = ()
    adapters_from: int = 0  # activated LoRA: earlier positions get the base model alone
    sample: int = 0  # its index among the `n` samples; with the seed, it decides the random numbers
    end_tokens: tuple[int, ...] = ()  # all ids that end it, `stop_token_ids` included
    banned: tuple[tuple[int, ...], ...] = ()  # runs of tokens that its output may not have
    salt: str | None = None  # only requests with the same salt share cached prefixes
    priority: int = 0  # among one tenant's requests, lower values are admitted first
    tenant: str = ""  # the customer, if any; a busy engine serves them in proportion to weights
    tenant_weight: float = 1.0
    grammar: Grammar | None = None  # with one, `end_tokens` are allowed only where it is complete
    images: tuple[Image, ...] = ()  # in the order of the prompt
    # For M-RoPE, the prompt's positions as int32 [axis, token]. The axes are time, row and column.
    # Generated tokens count on from the highest position.
    positions: bytes = b""
    pooling: Pooling | None = None  # with `max_tokens` 0: the hidden states that it asks for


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
    """Why a request failed. `kind` names the class in `errors.py` that the user gets."""

    kind: Literal["request", "adapter", "generation", "engine"]
    message: str


class Output(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step gave one request. A request's last output has `finish` or `failure`."""

    id: int
    token: int | None = None  # None only with a failure, or when max_tokens is 0
    finish: Literal["stop", "length"] | None = None  # "stop": `token` is an end token
    logprob: Logprob | None = None
    cached_tokens: int | None = None  # in the first output only: the prefix cache's hit
    prompt_logprobs: list[Logprob] | None = None  # in the first output only; from position 1 on
    failure: Failure | None = None
    queued: float | None = None  # in the first output: seconds from arrival to the first step
    sampling_mask: bytes | None = None  # int32: the ids that `token` was drawn from, if asked for
    pooled: bytes | None = None  # float32 [vectors, width], for a request with `pooling`
    # If asked for, int16 [tokens, layers, experts of a token] of those computed since its last one.
    routes: bytes | None = None


class EngineInfo(msgspec.Struct, frozen=True, tag=True):
    """The settings in force on each replica. The engine sends this once, when it is ready."""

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
    """One adapter's requests now, and its moves into and out of the pool since it was staged."""

    running: int = 0
    waiting: int = 0
    loads: int = 0
    evictions: int = 0


class Stats(msgspec.Struct, frozen=True, tag=True):
    """The answer to `GetStats`: gauges and counters, summed over the replicas."""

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
    restored_tokens: int = 0  # of prefixes that came back from the host cache
    draft_chunks: int = 0  # how often a sequence had guessed tokens, or drafts, in a step
    drafts: int = 0
    accepted_drafts: tuple[int, ...] = ()  # of the first drafts, of the second ones, and so on
    adapters: dict[str, Activity] = {}  # by digest, for the adapters with a count above 0


#: The fields of `Request` that can be large and that neighbours often share, with their blanks.
_SHAREABLE: dict[str, Any] = {
    "prompt": [],
    "sampling": Sampling(),
    "end_tokens": (),
    "banned": (),
    "grammar": None,
}


class Add(msgspec.Struct, tag=True):
    """Start requests.

    The samples of one prompt have large fields in common. A field that equals the previous
    request's is left blank, so that it is sent, decoded and checked only once.
    """

    requests: list[Request]
    shared: dict[int, list[str]] = {}  # by request id, the names of the fields left blank

    @classmethod
    def pack(cls, requests: list[Request]) -> "Add":
        """Make the message, with each field blank that equals the previous request's."""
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
        """The requests, with their blank fields filled in again."""
        requests: list[Request] = []
        for request in self.requests:
            values = {name: getattr(requests[-1], name) for name in self.shared.get(request.id, ())}
            requests.append(msgspec.structs.replace(request, **values))
        return requests


class Cancel(msgspec.Struct, tag=True):
    """End a request whose answer nobody wants any more."""

    id: int


class Forget(msgspec.Struct, tag=True):
    """Free an adapter's memory once its requests have ended."""

    digest: str


class Unavailable(msgspec.Struct, tag=True):
    """The answer to a `Fetch` whose adapter the front could not read again."""

    digest: str
    message: str


class GetStats(msgspec.Struct, tag=True):
    """Ask for `Stats`."""


class Prepare(msgspec.Struct, tag=True):
    """Load a tokenizer for structured output now, before the first `Grammar` names it."""

    tokenizer: str
    vocab: int


class Flush(msgspec.Struct, tag=True):
    """Drop the cached prefixes that no request uses."""


class Pause(msgspec.Struct, tag=True):
    """Run no more steps, or run them again. The last step's outputs precede any later reply."""

    paused: bool


class Sleep(msgspec.Struct, tag=True):
    """Stop. Level 1 also gives up the pool and moves the weights to the host; 2 drops those."""

    level: int


class Wake(msgspec.Struct, tag=True):
    """Take back the weights, the pool or both. Steps run again once both are there."""

    weights: bool = True
    pool: bool = True


class SleepState(msgspec.Struct, tag=True):
    """The answer to `Sleep` and `Wake`."""

    is_asleep: bool
    refusal: str | None = None  # why it could not wake


class GetPlaces(msgspec.Struct, tag=True):
    """Ask for `Places`."""


class Place(msgspec.Struct, array_like=True):
    """Where one adapter's weights are."""

    tier: Literal["device", "host", "source"]  # the first of these that holds the adapter
    bytes: int  # the size of its pages; for "source", the size that they would have


class Places(msgspec.Struct, tag=True):
    """The answer to `GetPlaces`."""

    adapters: dict[str, Place]  # by digest


class Pin(msgspec.Struct, tag=True):
    """Keep a staged adapter in the pool from now on, or stop doing so."""

    digest: str
    pinned: bool


class Pinned(msgspec.Struct, tag=True):
    """The answer to `Pin`."""

    refusal: str | None = None  # why the adapter was not pinned


class Outputs(msgspec.Struct, tag=True):
    """The outputs of a step, for all its requests in one message."""

    outputs: list[Output]


class Staged(msgspec.Struct, tag=True):
    """An adapter that the front sent is in the host cache now, or was refused."""

    digest: str
    refusal: str | None = None


class Fetch(msgspec.Struct, tag=True):
    """Ask the front to send an adapter again, which a request needs and the engine has evicted."""

    digest: str


class Log(msgspec.Struct, tag=True):
    """A log record of the engine's process, which the front writes to its own log."""

    level: int
    message: str


class Evicted(msgspec.Struct, tag=True):
    """These adapters have had to leave the pool. The front's choice of a replica goes by that."""

    digests: list[str]


class Beat(msgspec.Struct, tag=True):
    """A heartbeat: the engine's process is not frozen."""


class Ended(msgspec.Struct, tag=True):
    """The engine cannot go on."""

    reason: str


class Refused(msgspec.Struct, tag=True):
    """The engine cannot start."""

    message: str


ToEngine = (
    Add
    | Cancel
    | Forget
    | Unavailable
    | GetStats
    | Prepare
    | Flush
    | Pause
    | GetPlaces
    | Pin
    | Sleep
    | Wake
)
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
    | SleepState
)
