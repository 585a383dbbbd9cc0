"""What the scheduler asks of the runner in one step, and what it gets back.

A *slot* is a running sequence's row in the sampler's state. With data-parallel attention the ranks
form several *DP groups*, each with a pool and sequences of its own; otherwise there is one.

A *pool* is the device's pages, which the KV cache and adapters share. An adapter's *digest* is the
hash of its content, and a *mix* is the weighted adapters that one sequence uses.
"""

import msgspec

from manylora.spec.messages import Logprob, Request, Sleep, Wake
from manylora.spec.pooling import Pooling

#: The most guessed tokens, or *drafts*, that follow one sequence's token in a step. Up to eight
#: rows, the kernels add up in the same order as for one, so a lone request's bits do not change.
MAX_DRAFTS = 7


class DraftCosts(msgspec.Struct, frozen=True, kw_only=True):
    """Estimated seconds in a decode step, by which the scheduler judges whether a draft pays."""

    most_rows: int  # in a step with drafts
    fewest_rows: int = 1  # to which a GPU pads every decode step
    step: float  # whatever its rows
    wait: float  # more, if its tokens are read before the next step is planned
    row: float
    key: float  # for each earlier token that a row attends to


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """The most that one step holds."""

    tokens: int  # in each DP group
    sequences: int
    rank_tokens: int  # the sum of all tokens' LoRA ranks, which sizes the kernels' scratch
    length: int  # of one sequence
    # The sum, over all prompt tokens and layers, of the keys that each attends to. A token deep in
    # a long prompt costs many times more than a first one, and this keeps such steps short.
    attended_keys: int = 2**62
    drafts: DraftCosts | None = None  # None without speculation

    @property
    def chunks(self) -> int:
        """The most chunks that the runner makes of a step, where each draft is one of its own."""
        return max(self.sequences, self.drafts.most_rows if self.drafts else 0)


class Footprint(msgspec.Struct, frozen=True):
    """What the scheduler and the runner must know of an adapter, once it is packed."""

    pages: int
    rank: int  # its largest in any linear layer, rounded up to RANK_STEP
    head: bool  # whether it changes the LM head
    has_extras: bool = False  # whether it has more than A and B, such as DoRA's gains or biases
    vocab: int = 0  # how many tokens it has, or 0 for as many as the base model
    tower: bool = False  # whether it changes the vision tower or its projector
    task_outputs: int = 0  # the rows of its classifier's or embedding's own linear layer
    experts: bool = False  # whether it changes a router or a routed expert


class Resident(msgspec.Struct, frozen=True, gc=False):
    """An adapter in the pool, as one sequence uses it."""

    # Its first page, which holds its table of contents. This is the number in DP group 0's pool,
    # which the ranks of the other groups translate to their own.
    page: int
    footprint: Footprint
    weight: float = 1.0  # in the sequence's mix


class Chunk(msgspec.Struct, gc=False):
    """The tokens of one sequence that a step computes."""

    slot: int
    start: int  # the first one's position
    count: int
    tokens: list[int]  # empty for the token that this slot sampled last, which is on the device
    # For each cache group, int32 [block, page of the block]. A table starts at the first block
    # that this chunk reads, and reaches at least to the last one that it writes.
    block_tables: tuple[bytes, ...]
    adapters: tuple[Resident, ...] = ()
    long_rope: bool = False  # whether it uses LongRoPE's second set of frequencies
    sample: bool = True  # whether a new token is sampled after the last one
    targets: list[int] = []  # for prompt logprobs: the token that follows each one, from the first
    dp_group: int = 0  # whose pool the block tables point into
    # For a model with recurrent layers, int32 [source or destination, `PageLayout.state_pages`].
    # The chunk continues from the state in the source's pages, which are all -1 at position 0, and
    # leaves the state after its last token in the destination's. The two may be the same pages.
    # If they are not, the source stays as it is.
    state_pages: bytes = b""
    # Tokens that are guessed to follow a chunk of one token. `count` does not include them, but the
    # block tables reach them. Each has its own `state_pages`, which go on from those before it.
    drafts: tuple[int, ...] = ()
    draft_state_pages: tuple[bytes, ...] = ()
    # Only in the chunk that the runner makes of a draft: the drafts up to and including that one.
    assumed: tuple[int, ...] = ()
    pooling: Pooling | None = None  # the hidden states that its request asks for
    reports_routes: bool = False  # whether its request asks for the experts of each token


class Start(msgspec.Struct):
    """A sequence takes a slot, for the first time or after a preemption."""

    slot: int
    request: Request
    seed: int
    output: list[int]  # what it has generated already


class Load(msgspec.Struct):
    """Copy an adapter from the host cache to the pool."""

    digest: str
    source: list[int]  # its pages in the host cache
    pages: list[int]  # as many in the pool of each DP group, one group after the other


class PrefixCopy(msgspec.Struct):
    """Copy cached KV or recurrent states from one DP group's pool to the host cache, or back."""

    name: str  # by which its end is reported
    to_host: bool
    dp_group: int
    pool_pages: list[int]
    host_pages: list[int]


class StepPlan(msgspec.Struct):
    chunks: list[Chunk] = []
    starts: list[Start] = []
    loads: list[Load] = []
    prefix_copies: list[PrefixCopy] = []
    sleep_or_wake: Sleep | Wake | None = None  # a plan with this has nothing else


class Sample(msgspec.Struct, gc=False):
    """A new token, with what its request wants to know about it."""

    token: int
    logprob: Logprob | None = None
    sampling_mask: bytes | None = None


class StepResult(msgspec.Struct):
    """Each field is keyed by slot."""

    samples: dict[int, list[Sample]] = {}  # a chunk's new token, and one for each accepted draft
    scores: dict[int, list[Logprob]] = {}  # the log-probabilities of the chunk's targets
    pooled: dict[int, bytes] = {}  # float32, the vectors that a chunk with `pooling` has finished
    routes: dict[int, bytes] = {}  # int16 [tokens, layers, experts of a token], if asked for
    broken: set[int] = set()  # the slots whose logits or hidden states were not finite
