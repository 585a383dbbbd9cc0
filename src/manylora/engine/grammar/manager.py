"""Works out which tokens each sequence with a grammar may sample next.

A *mask* has one bit for each token of the vocabulary. Threads compile the grammars and compute
the masks while the device runs the layers, so the engine's loop only collects them. A sequence
whose mask is late is paused until the mask is there, and then computes its last token again.

A step's *plan* has a *chunk* of tokens for each sequence in it, and a running sequence is known by
its *slot*. A step is *committed* once the scheduler has its sampled tokens. A chunk's *drafts* are
tokens that are guessed to follow it.

The *front* is the process of the HTTP server or of `LLM`, which sends the engine its requests.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from manylora.engine.grammar.matcher import (
    COMPILER_STACK_BYTES,
    make_matcher,
    make_tokenizer,
)
from manylora.engine.grammar.progress import Allowed, CompiledGrammar, GrammarProgress
from manylora.engine.shortest_first import ShortestFirstPool
from manylora.scheduler.scheduler import Scheduler
from manylora.scheduler.sequence import Sequence
from manylora.spec.messages import Failure, Grammar
from manylora.spec.plan import Chunk, StepPlan

T = TypeVar("T")
_PATIENCE = 0.003  # seconds for which a step waits for masks; the device computes meanwhile
_CACHED_TOKENIZERS = 8
_CACHED_GRAMMARS = 16  # beyond those that sequences still use
# More than the front's trial compile had, so that a grammar which passed it cannot overflow here.
_STACK_BYTES = COMPILER_STACK_BYTES + 2**24


@dataclass
class _GrammarState:
    """The work that has been asked for one sequence."""

    progress: GrammarProgress
    last_task: Future[Any]  # which the next one has to wait for
    length: int  # of the sequence that `next_token` continues
    next_token: Future[Allowed] = field(init=False)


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
        self._compiled: WeakValueDictionary[Grammar, Future[CompiledGrammar]]
        self._compiled = WeakValueDictionary()
        self._recent: deque[Future[CompiledGrammar]] = deque(maxlen=_CACHED_GRAMMARS)
        self._states: WeakKeyDictionary[Sequence, _GrammarState] = WeakKeyDictionary()
        self._paused: list[Sequence] = []
        #: Loading holds the GIL for up to a second, so the front has the base model's tokenizer
        #: loaded before the first request.
        self.tokenizer = lru_cache(_CACHED_TOKENIZERS)(_load_tokenizer)

    def resume(self) -> None:
        """Let the paused sequences whose masks have arrived be scheduled again."""
        for sequence in self._paused:
            sequence.paused = not self._states[sequence].next_token.done()
        self._paused = [each for each in self._paused if each.paused and not each.ended]

    def ask(self, plan: StepPlan) -> None:
        """Start on the masks of the plan's sequences, as far as their last token is known."""
        for sequence, _ in self._constrained(plan):
            request = sequence.request
            assert request.grammar
            length = len(sequence.tokens)
            state = self._states.get(sequence)
            if state is None:
                compiled = self._start_compile(request.grammar)
                state = _GrammarState(GrammarProgress(request, compiled), compiled, length)
                self._states[sequence] = state
            elif state.length == length:
                continue
            new_tokens = sequence.tokens[state.length :]
            state.length = length
            state.next_token = self._submit(sequence, partial(state.progress.advance, new_tokens))

    def masks(self, plan: StepPlan) -> dict[int, list[bytes]]:
        """Collect the plan's masks by slot, and pause or fail the sequences that have none.

        A slot has a mask for its next token, and one for the token after each draft. Drafts that
        have none are taken out of the plan. Call it when all earlier steps are committed, and
        before the next plan.
        """
        self.ask(plan)
        sampling = [(each, chunk) for each, chunk in self._constrained(plan) if chunk.sample]
        if not sampling:
            return {}
        after_drafts = {}  # by slot
        for sequence, chunk in sampling:
            if chunk.drafts:
                work = partial(self._states[sequence].progress.look_ahead, chunk.drafts)
                after_drafts[chunk.slot] = self._submit(sequence, work)
        wait([self._states[sequence].last_task for sequence, _ in sampling], _PATIENCE)

        masks = {}
        for sequence, chunk in sampling:
            next_token = self._states[sequence].next_token
            if not next_token.done():
                self._scheduler.pause(chunk)
                self._paused.append(sequence)
                next_token.add_done_callback(lambda _: self._wake_loop())
            elif error := next_token.exception():
                message = f"the answer cannot follow its constraint: {error!s:.500}"
                self._scheduler.fail(sequence, Failure("request", message))
            else:
                masks[chunk.slot] = self._collect(sequence, chunk, after_drafts.get(chunk.slot))
        return masks

    def _collect(
        self, sequence: Sequence, chunk: Chunk, after_drafts: Future[list[Allowed]] | None
    ) -> list[bytes]:
        """Return a chunk's masks, and tell its sequence which tokens the grammar forces.

        The drafter proposes forced tokens as the next drafts. The step has not been sampled yet, so
        `ways` has, for each number of accepted drafts, those drafts and the tokens then forced.
        """
        state = self._states[sequence]
        rows = [state.next_token.result()]
        if after_drafts is not None and after_drafts.done() and not after_drafts.exception():
            rows += after_drafts.result()
        chunk.drafts = chunk.drafts[: len(rows) - 1]
        ways = [[*chunk.drafts[:at], *row.forced] for at, row in enumerate(rows) if row.forced]
        sequence.forced = (state.length, ways)
        # A grammar can only rule drafts out, since a sequence may have other reasons to take none.
        if not state.progress.can_look_ahead:
            sequence.takes_drafts = False
        return [row.mask for row in rows]

    def _submit(self, sequence: Sequence, work: Callable[[], T]) -> Future[T]:
        """Have a thread do this after the sequence's earlier work."""
        assert sequence.request.grammar
        state = self._states[sequence]
        cost = len(sequence.request.grammar.text)
        task = self._mask_threads.submit(cost, work, after=state.last_task)
        state.last_task = task
        return task

    def _constrained(self, plan: StepPlan) -> Iterator[tuple[Sequence, Chunk]]:
        """The plan's sequences that have a grammar and have not ended, with their chunks."""
        running = self._scheduler.running
        for chunk in plan.chunks:
            sequence = running[chunk.slot]
            if sequence.request.grammar and not sequence.ended:
                yield sequence, chunk

    def _start_compile(self, grammar: Grammar) -> Future[CompiledGrammar]:
        """Have a grammar compiled, unless that is done or under way."""
        compiled = self._compiled.get(grammar)
        if compiled is None:
            pool = self._slow_compilers if grammar.slow else self._quick_compilers
            compiled = pool.submit(len(grammar.text), partial(self._compile, grammar))
            self._compiled[grammar] = compiled
            self._recent.append(compiled)
        return compiled

    def _compile(self, grammar: Grammar) -> CompiledGrammar:
        tokenizer = self.tokenizer(grammar.tokenizer, grammar.vocab)
        return CompiledGrammar(make_matcher(tokenizer, grammar.text), tokenizer.eos_token)


def _load_tokenizer(path: str, vocab: int) -> LLTokenizer:
    return make_tokenizer(Tokenizer.from_file(path), vocab)
