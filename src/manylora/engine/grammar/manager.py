"""Works out which tokens each sequence with a grammar may sample next.

A *mask* has one bit for each token of the vocabulary. Threads compile the grammars and compute
the masks while the device runs the layers, so the engine's loop only collects them. A sequence
whose mask is late is paused until the mask is there, and then computes its last token again.

A step's *plan* has a *chunk* of tokens for each sequence in it, and a running sequence is known by
its *slot*. A step is *committed* once the scheduler has its sampled tokens.

The *front* is the process of the HTTP server or of `LLM`, which sends the engine its requests.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import lru_cache, partial
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from manylora.engine.grammar.matcher import (
    COMPILER_STACK_BYTES,
    make_matcher,
    make_tokenizer,
    plain_error,
)
from manylora.engine.shortest_first import ShortestFirstPool
from manylora.scheduler.scheduler import Scheduler
from manylora.scheduler.sequence import Sequence
from manylora.spec.messages import Failure, Grammar, Request
from manylora.spec.plan import Chunk, StepPlan

_PATIENCE = 0.003  # seconds for which a step waits for masks; the device computes meanwhile
_CACHED_TOKENIZERS = 8
_CACHED_GRAMMARS = 16  # beyond those that sequences still use
# More than the front's trial compile had, so that a grammar which passed it cannot overflow here.
_STACK_BYTES = COMPILER_STACK_BYTES + 2**24


@dataclass
class _CompiledGrammar:
    matcher: LLMatcher  # at the start of the answer; each sequence advances a copy
    placeholder_end: int  # the id of llguidance's end token, which no request uses


@dataclass
class _GrammarState:
    """Where one sequence is in its grammar."""

    compiled: Future[_CompiledGrammar]
    length: int  # of the sequence that `mask` continues
    mask: Future[bytes] = field(init=False)
    matcher: LLMatcher | None = None  # copied when the first mask is computed


class GrammarManager:
    """Each step calls `resume` before its plan, `ask` after it, and `masks` before sampling."""

    def __init__(self, scheduler: Scheduler, wake_loop: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._wake_loop = wake_loop
        # A compile cannot be interrupted and may take seconds, so slow ones get separate threads.
        self._quick_compilers = ShortestFirstPool(2, "grammar", _STACK_BYTES)
        self._slow_compilers = ShortestFirstPool(2, "slow-grammar", _STACK_BYTES)
        self._mask_threads = ShortestFirstPool(8, "mask")
        # A compiled grammar lasts while a sequence's state or `_recent` refers to it.
        self._compiled: WeakValueDictionary[Grammar, Future[_CompiledGrammar]]
        self._compiled = WeakValueDictionary()
        self._recent: deque[Future[_CompiledGrammar]] = deque(maxlen=_CACHED_GRAMMARS)
        self._states: WeakKeyDictionary[Sequence, _GrammarState] = WeakKeyDictionary()
        self._paused: list[Sequence] = []
        #: Loading holds the GIL for up to a second, so the front has the base model's tokenizer
        #: loaded before the first request.
        self.tokenizer = lru_cache(_CACHED_TOKENIZERS)(_load_tokenizer)

    def resume(self) -> None:
        """Let the paused sequences whose masks have arrived be scheduled again."""
        for sequence in self._paused:
            sequence.paused = not self._states[sequence].mask.done()
        self._paused = [each for each in self._paused if each.paused and not each.ended]

    def ask(self, plan: StepPlan) -> None:
        """Start on the masks of the plan's sequences, as far as their last token is known."""
        for sequence, _ in self._constrained(plan):
            request = sequence.request
            assert request.grammar
            length = len(sequence.tokens)
            state = self._states.get(sequence)
            if state is None:
                state = _GrammarState(self._start_compile(request.grammar), length)
                self._states[sequence] = state
            elif state.length == length:
                continue
            new_tokens = sequence.tokens[state.length :]
            state.length = length
            work = partial(_mask, state, request, new_tokens)
            cost = len(request.grammar.text)
            state.mask = self._mask_threads.submit(cost, work, after=state.compiled)

    def masks(self, plan: StepPlan) -> dict[int, bytes]:
        """Collect the plan's masks by slot, and pause or fail the sequences that have none.

        Call it when all earlier steps are committed, and before the next plan.
        """
        self.ask(plan)
        sampling = [(each, chunk) for each, chunk in self._constrained(plan) if chunk.sample]
        if not sampling:
            return {}
        wait([self._states[sequence].mask for sequence, _ in sampling], _PATIENCE)
        masks = {}
        for sequence, chunk in sampling:
            mask = self._states[sequence].mask
            if not mask.done():
                self._scheduler.pause(chunk)
                self._paused.append(sequence)
                mask.add_done_callback(lambda _: self._wake_loop())
            elif mask.exception():
                message = f"the answer cannot follow its constraint: {mask.exception()!s:.500}"
                self._scheduler.fail(sequence, Failure("request", message))
            else:
                masks[chunk.slot] = mask.result()
        return masks

    def _constrained(self, plan: StepPlan) -> Iterator[tuple[Sequence, Chunk]]:
        """The plan's sequences that have a grammar and have not ended, with their chunks."""
        running = self._scheduler.running
        for chunk in plan.chunks:
            sequence = running[chunk.slot]
            if sequence.request.grammar and not sequence.ended:
                yield sequence, chunk

    def _start_compile(self, grammar: Grammar) -> Future[_CompiledGrammar]:
        """Have a grammar compiled, unless that is done or under way."""
        compiled = self._compiled.get(grammar)
        if compiled is None:
            pool = self._slow_compilers if grammar.slow else self._quick_compilers
            compiled = pool.submit(len(grammar.text), partial(self._compile, grammar))
            self._compiled[grammar] = compiled
            self._recent.append(compiled)
        return compiled

    def _compile(self, grammar: Grammar) -> _CompiledGrammar:
        tokenizer = self.tokenizer(grammar.tokenizer, grammar.vocab)
        return _CompiledGrammar(make_matcher(tokenizer, grammar.text), tokenizer.eos_token)


def _load_tokenizer(path: str, vocab: int) -> LLTokenizer:
    return make_tokenizer(Tokenizer.from_file(path), vocab)


def _mask(state: _GrammarState, request: Request, new_tokens: list[int]) -> bytes:
    """Advance a sequence's matcher over its new tokens, and compute the mask for the next one."""
    assert request.grammar
    compiled = state.compiled.result()
    if state.matcher is None:
        state.matcher = compiled.matcher.deep_copy()
    matcher = state.matcher
    matcher.consume_tokens(new_tokens)
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():
        raise ValueError(plain_error(matcher.get_error()))
    allowed = np.unpackbits(bits, count=request.grammar.vocab, bitorder="little")  # [vocab]
    if compiled.placeholder_end < len(allowed):  # the model's vocabulary is padded
        allowed[compiled.placeholder_end] = 0
    # The request's end tokens are allowed exactly where the grammar is complete.
    allowed[list(request.end_tokens)] = matcher.is_accepting()
    if not allowed.any():
        raise ValueError("only tokens that would stop it can come next.")
    return np.packbits(allowed, bitorder="little").tobytes()
