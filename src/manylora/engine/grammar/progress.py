"""Follows one sequence through its grammar, and computes which tokens may come next.

A *matcher* is llguidance's compiled grammar with a position in it. A *mask* has one bit for each
token of the vocabulary. A *draft* is a token that is guessed to follow, and that a step checks.
"""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from manylora.engine.grammar.matcher import plain_error
from manylora.spec.messages import Request


@dataclass
class CompiledGrammar:
    matcher: LLMatcher  # at the start of the answer; each sequence advances a copy
    placeholder_end: int  # the id of llguidance's end token, which no request uses


class Allowed(NamedTuple):
    """What the grammar allows at one position."""

    mask: bytes
    forced: list[int]  # the tokens from here on, for as long as it leaves no choice


class GrammarProgress:
    """Its methods run in worker threads, one after the other, once the grammar has compiled."""

    def __init__(self, request: Request, compiled: Future[CompiledGrammar]) -> None:
        assert request.grammar
        #: False once `look_ahead` has broken the matcher. The sequence then gets no more drafts.
        self.can_look_ahead = True
        self._vocab = request.grammar.vocab
        self._end_tokens = list(request.end_tokens)
        self._compiled = compiled
        self._answer: list[int] = []
        self._matcher: LLMatcher | None = None

    def advance(self, new_tokens: list[int]) -> Allowed:
        """Take in the answer's new tokens. Raises `ValueError` if nothing can follow them."""
        self._answer += new_tokens
        if self._matcher is None:
            self._matcher = self._compiled.result().matcher.deep_copy()
            new_tokens = self._answer
        self._matcher.consume_tokens(new_tokens)
        return self._allowed(self._matcher)

    def look_ahead(self, drafts: tuple[int, ...]) -> list[Allowed]:
        """What is allowed after each draft, up to the first that is itself not allowed."""
        matcher = self._matcher
        if matcher is None:
            return []
        found = []
        consumed = 0
        try:
            for draft in drafts:
                if matcher.try_consume_tokens([draft]) == 0:
                    break
                consumed += 1
                found.append(self._allowed(matcher))
        except ValueError:
            pass  # The drafts lead to a dead end, which the answer itself may never reach.
        if consumed > 0:
            matcher.rollback(consumed)
        # A matcher never leaves an error, and some grammars cannot be rolled back at all. The next
        # `advance` then starts again from the answer's beginning.
        if matcher.is_error():
            self._matcher = None
            self.can_look_ahead = False
        return found

    def _allowed(self, matcher: LLMatcher) -> Allowed:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise ValueError(plain_error(matcher.get_error()))
        allowed = np.unpackbits(bits, count=self._vocab, bitorder="little")  # [vocab]
        placeholder_end = self._compiled.result().placeholder_end
        if placeholder_end < len(allowed):  # the model's vocabulary is padded
            allowed[placeholder_end] = 0
        # The request's end tokens are allowed exactly where the grammar is complete.
        allowed[self._end_tokens] = matcher.is_accepting()
        choices = np.count_nonzero(allowed)
        if choices == 0:
            raise ValueError("only tokens that would stop it can come next.")
        forced = matcher.compute_ff_tokens() if choices == 1 else []
        return Allowed(np.packbits(allowed, bitorder="little").tobytes(), forced)
