"""What the scheduler asks of the runner, and what it gets back."""

import msgspec

from manylora.spec.messages import Logprob, Request


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """The most that one step holds."""

    tokens: int
    sequences: int
    rank_tokens: int  # the sum of each token's adapter's rank, which sizes the kernels' scratch
    length: int  # of one sequence
    # The sum, over all prompt tokens and layers, of the keys that each attends to. A token deep in
    # a long prompt costs many times more than a first one, and this keeps such steps short.
    attended_keys: int = 2**62


class Footprint(msgspec.Struct, frozen=True):
    """What an adapter costs."""

    pages: int
    rank: int  # its largest, filled up to RANK_STEP
    head: bool  # whether it changes the head
    special: bool = False  # whether it has more than A and B
    vocab: int = 0  # how many tokens it has, if not the base's
    tower: bool = False  # whether it changes the vision tower or its projector


class Resident(msgspec.Struct, frozen=True, gc=False):
    """An adapter in the pool, as one sequence uses it."""

    page: int  # its first, which holds its directory
    footprint: Footprint
    weight: float = 1.0


class Chunk(msgspec.Struct, gc=False):
    """A run of one sequence's tokens."""

    slot: int  # the sequence's place in the sampler's state
    start: int
    count: int
    tokens: list[int]  # empty: the token that this slot sampled last, still on the device
    # For each cache group, int32 [block, page of the block]. A table starts at the first block
    # that this chunk reads, and reaches at least to the last one that it writes.
    block_tables: tuple[bytes, ...]
    adapters: tuple[Resident, ...]
    long: bool  # LongRoPE's second set of frequencies
    sample: bool  # whether a new token follows the last one
    targets: list[int]  # prompt tokens to score, one for each row from the first
    group: int = 0  # of ranks, whose pool the block tables point into


class Start(msgspec.Struct):
    """A sequence takes a slot, for the first time or after a preemption."""

    slot: int
    request: Request
    seed: int
    output: list[int]  # what it has generated already


class Load(msgspec.Struct):
    """Copy an adapter from the host cache to the pool."""

    digest: str
    source: list[int]
    pages: list[int]  # as many for each group of ranks. A `Resident` has the first group's


class StepPlan(msgspec.Struct):
    chunks: list[Chunk] = []
    starts: list[Start] = []
    loads: list[Load] = []


class StepResult(msgspec.Struct):
    """Each field is keyed by slot."""

    tokens: dict[int, int] = {}
    logprobs: dict[int, Logprob] = {}
    scores: dict[int, list[Logprob]] = {}  # of the chunk's targets
    broken: set[int] = set()  # their logits were not finite
