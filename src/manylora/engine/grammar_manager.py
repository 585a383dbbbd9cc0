"""Which tokens each constrained sequence may emit next. Threads work it out; the loop only asks."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from manylora.scheduler.scheduler import Scheduler
from manylora.scheduler.sequence import Sequence
from manylora.spec.messages import Failure, Request
from manylora.spec.plan import Chunk, StepPlan

_PATIENCE = 0.003  # seconds for which a step waits for masks; the device computes meanwhile
_TOKENIZERS = 8
_END = "<|manylora-end|>"


@dataclass
class _Guide:
    length: int  # of the sequence that the mask continues
    mask: Future[bytes] = field(init=False)  # a bit for each token
    matcher: LLMatcher = field(init=False)  # these two are there once the first mask is
    end: int = field(init=False)


class GrammarManager:
    """A sequence whose mask is late sits out until it is there, and computes its token again."""

    def __init__(self, scheduler: Scheduler, ring: Callable[[], None]) -> None:
        """`ring` wakes the loop."""
        self._scheduler, self._ring = scheduler, ring
        self._compilers = ThreadPoolExecutor(2, "grammar")  # apart, as compiling can take seconds
        self._threads = ThreadPoolExecutor(8, "mask")
        self._guides: WeakKeyDictionary[Sequence, _Guide] = WeakKeyDictionary()
        self._late: list[Sequence] = []
        #: Takes the GIL for up to a second, so the front has the base's loaded at the start.
        self.tokenizer = lru_cache(_TOKENIZERS)(
            lambda path, vocab: for_grammars(Tokenizer.from_file(path), vocab)
        )

    def resume(self) -> None:
        for sequence in self._late:
            sequence.paused = not self._guides[sequence].mask.done()
        self._late = [sequence for sequence in self._late if sequence.paused and not sequence.ended]

    def ask(self, plan: StepPlan) -> None:
        """Start on the masks of those sequences whose last token is known."""
        for sequence, _ in self._constrained(plan):
            request, length = sequence.request, len(sequence.tokens)
            if (guide := self._guides.get(sequence)) is None:
                guide = self._guides[sequence] = _Guide(length)
                guide.mask = self._compilers.submit(self._first_mask, request, guide)
            elif guide.length < length:
                new, guide.length = sequence.tokens[guide.length :], length
                guide.mask = self._threads.submit(_mask, guide, request, new)

    def masks(self, plan: StepPlan) -> dict[int, bytes]:
        """By slot. Call it when all earlier steps are committed, and before the next plan."""
        self.ask(plan)
        due = [(s, c, self._guides[s].mask) for s, c in self._constrained(plan) if c.sample]
        if not due:
            return {}
        wait([mask for *_, mask in due], _PATIENCE)
        masks = {}
        for sequence, chunk, mask in due:
            if not mask.done():
                self._scheduler.pause(chunk)
                self._late.append(sequence)
                mask.add_done_callback(lambda _: self._ring())
            elif error := mask.exception():
                message = f"the answer cannot follow its constraint: {error!s:.500}"
                self._scheduler.fail(sequence, Failure("request", message))
            else:
                masks[chunk.slot] = mask.result()
        return masks

    def _constrained(self, plan: StepPlan) -> Iterator[tuple[Sequence, Chunk]]:
        running = self._scheduler.running
        for chunk in plan.chunks:
            if (sequence := running[chunk.slot]).request.grammar and not sequence.ended:
                yield sequence, chunk

    def _first_mask(self, request: Request, guide: _Guide) -> bytes:
        assert request.grammar
        tokenizer = self.tokenizer(request.grammar.tokenizer, request.grammar.vocab)
        guide.matcher = LLMatcher(tokenizer, request.grammar.text, log_level=0)
        guide.end = tokenizer.eos_token
        return _mask(guide, request, [])


def for_grammars(tokenizer: Tokenizer, vocab: int) -> LLTokenizer:
    """Requests differ in their end tokens, so llguidance gets one of its own that none has."""
    tokenizer.add_special_tokens([_END])
    size = max(vocab, tokenizer.get_vocab_size())
    return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=tokenizer.token_to_id(_END))


def _mask(guide: _Guide, request: Request, new: list[int]) -> bytes:
    assert request.grammar
    matcher = guide.matcher
    matcher.consume_tokens(new)
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():
        raise ValueError(matcher.get_error().partition("\n")[0])
    allowed = np.unpackbits(bits, count=request.grammar.vocab, bitorder="little")
    allowed[guide.end : guide.end + 1] = 0  # a padded vocabulary has that id
    allowed[list(request.end_tokens)] = matcher.is_accepting()
    if not allowed.any():
        raise ValueError("only tokens that would stop it can come next.")
    return np.packbits(allowed, bitorder="little").tobytes()
