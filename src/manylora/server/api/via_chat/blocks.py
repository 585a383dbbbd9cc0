"""Divides a growing answer into *blocks*: runs of reasoning, runs of text, and tool calls.

The Responses API calls them output items, and the Messages API content blocks. Both stream one
block at a time, as *steps*: it starts, it grows by fragments, and it ends. A `Delta` is what the
answer has gained since it was last read, which may span several blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from manylora.frontend.results import Delta
from manylora.spec.errors import GenerationError

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int  # among the answer's blocks
    kind: Kind
    name: str = ""  # of the tool that is called
    fragments: list[str] = field(default_factory=list)
    is_cut_off: bool = False  # a limit on tokens has ended the answer in this block

    @property
    def text(self) -> str:
        """The thoughts, the text, or the call's arguments as JSON."""
        return "".join(self.fragments)


class Step(NamedTuple):
    action: Literal["start", "grow", "end"]
    block: Block
    fragment: str = ""  # by which the block grows


class BlockSplitter:
    """Follows one answer. `blocks` has those that have started so far."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        # A delta does not say whether a call is complete, and a block that has ended cannot grow.
        # So the reasoning and the text that follow a call wait here for the answer's end.
        self._after_calls: list[tuple[Kind, str]] = []

    @property
    def has_calls(self) -> bool:
        return any(block.kind == "call" for block in self.blocks)

    def add(self, delta: Delta) -> Iterator[Step]:
        """Take in a delta. At each step, its block is as far as that step has brought it."""
        if delta.finish_reason == "abort":  # neither API has a reason for it
            raise GenerationError("the request was aborted.")
        runs: list[tuple[Kind, str]] = [("reasoning", delta.reasoning), ("text", delta.text)]
        if self._last_is("call"):
            self._after_calls += runs
        else:
            yield from self._add_runs(runs)
        for part in delta.tool_calls:
            if part.name is not None:
                yield from self._start("call", part.name)
            yield from self._grow(part.arguments)
        if delta.finish_reason:
            yield from self._add_runs(self._after_calls)
            if self.blocks:
                self.blocks[-1].is_cut_off = delta.finish_reason == "length"
                yield Step("end", self.blocks[-1])

    def _last_is(self, kind: Kind) -> bool:
        return bool(self.blocks) and self.blocks[-1].kind == kind

    def _add_runs(self, runs: list[tuple[Kind, str]]) -> Iterator[Step]:
        for kind, text in runs:
            if text and not self._last_is(kind):
                yield from self._start(kind)
            yield from self._grow(text)

    def _start(self, kind: Kind, name: str = "") -> Iterator[Step]:
        if self.blocks:
            yield Step("end", self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), kind, name))
        yield Step("start", self.blocks[-1])

    def _grow(self, fragment: str) -> Iterator[Step]:
        if fragment:
            self.blocks[-1].fragments.append(fragment)
            yield Step("grow", self.blocks[-1], fragment)
