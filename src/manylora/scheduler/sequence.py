"""One request's progress through the engine."""

import time
from bisect import bisect_right

from manylora.scheduler.cache.block_hashes import BlockHashes
from manylora.scheduler.cache.block_table import BlockTable
from manylora.scheduler.cache.pool import Block
from manylora.scheduler.cache.recurrent_state import RecurrentState
from manylora.spec.messages import Logprob, Request
from manylora.spec.plan import Resident
from manylora.spec.sampling import MAX_MASK_IDS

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

        #: The positions of each image that attends in both directions. Its first token needs the
        #: keys of its last, so neither a chunk nor a cached prefix ends inside it.
        self.whole_images = [
            range(image.start, image.start + image.tokens)
            for image in request.images
            if image.bidirectional
        ]
        #: The tokens that a step must be able to hold for it: its largest such image's, or 1.
        self.needed_step_tokens = max(map(len, self.whole_images), default=1)

        self.steps_in_flight = 0
        self.ended = False
        self.preempted = False  # it gives up its pages once it has no step in flight
        self.may_pause = request.grammar is not None
        self.paused = False  # it waits for its grammar's mask
        self.takes_drafts = True  # whether a step may check guessed tokens after its own
        #: A position, and some runs of tokens from there on. Each ends in tokens that its grammar
        #: forces after the earlier ones. Speculative decoding takes its guesses from them.
        self.forced: tuple[int, list[list[int]]] = (0, [])
        self.long_rope = False  # it has grown long enough for LongRoPE's second frequencies

        #: While it waits: a running sequence that computes its prefix, and how far it has to get.
        self.prefix_source: tuple[Sequence, int] | None = None

        # What its first output reports.
        self.arrival_time = time.monotonic()
        self.queue_seconds: float | None = None
        self.cached_tokens: int | None = None
        #: The log-probabilities so far, while the prompt is being scored. Otherwise None.
        self.prompt_logprobs: list[Logprob] | None = None
        if sampling.prompt_logprobs is not None:
            self.prompt_logprobs = []
        self.pooled: list[bytes] = []  # from each chunk, if the request has `pooling`
        #: If the request asks for its tokens' experts, the first position that lacks them so far.
        self.routed_until: int | None = None
        self._routes: list[bytes] = []  # those that no output has had yet
        if sampling.return_routed_experts:
            self.routed_until = sampling.routed_experts_prompt_start
            self.takes_drafts = False

        self._mask_ids = 0  # in its sampling masks so far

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
    def skippable_tokens(self) -> int:
        """How many of its first tokens may come from the prefix cache.

        That holds no hidden states, so a token is computed if its logits or its state are needed.
        """
        if self.prompt_logprobs is not None:
            return 0
        if self.request.pooling is not None:
            return self.request.pooling.start
        if self.routed_until is not None:
            return min(self.routed_until, self.num_tokens - 1)
        return self.num_tokens - 1

    @property
    def largest_chunk(self) -> int:
        """How many of the pending tokens one step can compute together, as a *chunk*."""
        # All tokens of a chunk have the same adapters, so one ends at an activated LoRA's start.
        ends = [self.num_tokens, self.request.adapters_from]
        if self.state is not None:
            ends += self.state.wanted_snapshots  # where the recurrent state is to be cached
            # After a pause for a late grammar mask, the last token is computed again. A recurrent
            # state can only be rolled back by a whole chunk, so that token gets its own.
            if self.may_pause:
                ends.append(self.num_tokens - 1)
        return min(end for end in ends if end > self.num_computed) - self.num_computed

    @property
    def smallest_chunk(self) -> int:
        """How many tokens it must compute together to advance: 1, or all of a whole image."""
        image = self._whole_image_at(self.num_computed) if self.whole_images else None
        return 1 if image is None else image.stop - self.num_computed

    @property
    def has_next_blocks(self) -> bool:
        """Whether its block tables reach far enough for its smallest chunk."""
        return self.num_computed + self.smallest_chunk <= self.num_allocated

    def cut_at_or_before(self, position: int) -> int:
        """The nearest place to end a chunk or a prefix: here, or where the whole image starts."""
        image = self._whole_image_at(position)
        return position if image is None else image.start

    def _whole_image_at(self, position: int) -> range | None:
        started = bisect_right(self.whole_images, position, key=lambda image: image.start)
        if started > 0 and position in self.whole_images[started - 1]:
            return self.whole_images[started - 1]
        return None

    def count_mask(self, sampling_mask: bytes | None) -> bool:
        """Add a token's sampling mask to the total, and return whether that is within the limit.

        The mask lists, as int32, the ids that top-k, top-p and min-p have kept. The limit is for
        all `n` answers to a prompt, so each sequence gets an equal part of it.
        """
        if sampling_mask is None:
            return True
        self._mask_ids += len(sampling_mask) // 4
        return self._mask_ids * self.request.sampling.n <= MAX_MASK_IDS

    def switch_to_long_rope(self) -> None:
        """Use LongRoPE's second frequencies, at all positions. No earlier KV is valid for those.

        The scheduler calls it on starting a sequence that is too long for the first frequencies.
        One that grows so long while it runs is preempted, and so starts again.
        """
        self.long_rope = True
        self.block_hashes = BlockHashes(self.request, self.tokens, long_rope=True)

    def add_routes(self, start: int, count: int, routes: bytes) -> None:
        """Keep the *routes* of `count` tokens from `start` on: the experts that each was sent to.

        Tokens that were computed once before are skipped.
        """
        assert self.routed_until is not None
        known = self.routed_until - start
        if known < count:
            self._routes.append(routes[known * len(routes) // count :])
            self.routed_until = start + count

    def take_routes(self) -> bytes:
        """Return the routes added since the last call, for the request's next output."""
        routes = b"".join(self._routes)
        self._routes = []
        return routes
