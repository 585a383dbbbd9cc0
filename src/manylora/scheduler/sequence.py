"""One request's progress through the engine."""

import time

from manylora.scheduler.cache.block_hashes import BlockHashes
from manylora.scheduler.cache.block_table import BlockTable
from manylora.scheduler.cache.pool import Block
from manylora.scheduler.cache.recurrent_state import RecurrentState
from manylora.spec.messages import Logprob, Request
from manylora.spec.plan import Resident

NO_SLOT = -1


class Sequence:
    """A prompt and the tokens generated for it so far.

    There are no prefill and decode modes: each step computes some of the tokens between
    `num_computed` and `num_tokens`. Both counts advance when a step is planned, which is before
    its result is known. So `num_tokens` may count a token that is not in `tokens` yet.
    """

    def __init__(self, request: Request, max_model_len: int, random_seed: int) -> None:
        """`random_seed` is used if the request names no seed."""
        sampling = request.sampling
        self.request = request
        self.digests = tuple(digest for digest, _ in request.adapters)  # its adapters' hashes
        self.seed = random_seed if sampling.seed is None else sampling.seed
        self.tokens = list(request.prompt)
        self.block_hashes = BlockHashes(request, self.tokens)
        self.num_tokens = len(request.prompt)
        self.num_computed = 0
        #: The length, prompt included, at which it stops.
        self.max_length = max_model_len
        if sampling.max_tokens is not None:
            self.max_length = min(len(request.prompt) + sampling.max_tokens, max_model_len)

        self.steps_in_flight = 0
        self.ended = False
        self.preempted = False  # it gives up its pages once it has no step in flight
        self.may_pause = request.grammar is not None
        self.paused = False  # it waits for its grammar's mask
        self.long_rope = False  # it has grown long enough for LongRoPE's second frequencies

        #: While it waits: a running sequence that computes its prefix, and that prefix's length.
        self.prefix_source: tuple[Sequence, int] | None = None

        # What its first output reports.
        self.arrival_time = time.monotonic()
        self.queue_seconds: float | None = None
        self.cached_tokens: int | None = None
        #: The log-probabilities so far, while the prompt is being scored. Otherwise None.
        self.prompt_logprobs: list[Logprob] | None = None
        if sampling.prompt_logprobs is not None:
            self.prompt_logprobs = []

        # What it holds while it runs. The `KVCacheManager` keeps the fields about blocks.
        self.slot = NO_SLOT  # its row in the sampler's state
        self.dp_group = 0  # with data-parallel attention, the ranks whose pool has its blocks
        self.block_tables: list[BlockTable] = []  # one for each cache group
        self.num_allocated = 0  # every block table reaches up to this many tokens
        self.num_committed = 0  # the tokens whose KV is final
        self.state: RecurrentState | None = None  # in a model with recurrent layers
        self.adapter_blocks: list[Block] = []
        self.residents: tuple[Resident, ...] = ()  # its adapters, as the runner finds them
        self.rank = 0  # the sum of its adapters' LoRA ranks

    @property
    def is_running(self) -> bool:
        return self.slot != NO_SLOT

    @property
    def num_pending(self) -> int:
        """How many tokens the next step could compute."""
        if self.ended or self.preempted or self.paused:
            return 0
        # The last token that is generated needs no KV, since nothing follows it.
        if self.num_tokens == self.max_length and self.num_tokens > len(self.request.prompt):
            return 0
        return self.num_tokens - self.num_computed

    @property
    def largest_chunk(self) -> int:
        """How many of the pending tokens one step can compute together, as a *chunk*."""
        # All tokens of a chunk have the same adapters, so one ends at an activated LoRA's start.
        ends = [self.num_tokens, self.request.adapters_from]
        if self.state is not None:
            ends += self.state.wanted_snapshots  # where the recurrent state is to be cached
            if self.may_pause:  # a pause takes back one token, and a state only a whole chunk
                ends.append(self.num_tokens - 1)
        return min(end for end in ends if end > self.num_computed) - self.num_computed

    def switch_to_long_rope(self) -> None:
        """Use LongRoPE's second frequencies, at all positions. No earlier KV is valid for those."""
        self.long_rope = True
        self.block_hashes = BlockHashes(self.request, self.tokens, long_rope=True)
