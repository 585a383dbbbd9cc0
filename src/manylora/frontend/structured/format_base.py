"""What a file in `formats/` defines: how a family of models marks tool calls, or reasoning.

A *marker* is a string, often one special token, that sets these apart from the answer's text. Each
format has three views of the same syntax: how to recognize it in a chat template, how to parse it
with an `AnswerReader`, and how to enforce it with a `GrammarWriter`.

The parsers are generators that yield to wait for more text. Text that they *hold* is dropped as
markup if a call follows, and is ordinary text otherwise. The grammars are expressions in Lark.
"""

import re
from collections.abc import Callable
from typing import Any

from manylora.frontend.query import Chat
from manylora.frontend.structured.answer_format import AnswerFormat, Thinking
from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse
from manylora.frontend.structured.grammar_writer import GrammarWriter
from manylora.frontend.text.chat_messages import Conversation

Function = dict[str, Any]  # of a call in a message: its `name` and `arguments`
Schemas = dict[str, Any]  # by a tool's name, the JSON schema of its arguments

_NEWLINES = re.compile(r"\n*")
_AFTER_THOUGHTS = r'"\n"? "\n"?'


class Format:
    """What formats of calls and of reasoning have in common."""

    name: str  # for `--tool-format` or `--reasoning`
    rival_names: tuple[str, ...] = ()  # of vLLM's and SGLang's parsers for it
    markers: tuple[str, ...] = ()  # stay in the text for the parser, even if special tokens
    end_markers: tuple[str, ...] = ()  # end the answer, if they are tokens
    is_generic: bool = False  # other formats use its markers too, so it is tried after them
    is_inseparable: bool = False  # calls and reasoning of this name only work with each other

    def recognizes(self, template: str) -> bool:
        """Whether the source of a chat template shows this format."""
        raise NotImplementedError


class ToolFormat(Format):
    """How calls are written. By default they come in *blocks*, each after an opening marker."""

    openers: tuple[str, ...] = ()  # a grammar writes the first, and the parser takes any
    may_end_reasoning: bool = True  # whether a call after the first opener ends open reasoning

    @property
    def call_starts(self) -> tuple[str, ...]:
        """The texts that are banned if no tool may be called."""
        return self.openers

    def variant(self, template: str, is_token: Callable[[str], bool]) -> str:
        """Return the name of the format for a model with this template and these tokens.

        A family with two forms that `recognizes` cannot tell apart, such as Mistral, overrides it.
        """
        return self.name

    def adapt_history(self, conversation: Conversation) -> Conversation:
        """Return a conversation in the form that this format's own templates need."""
        return conversation

    def write_calls(self, functions: list[Function]) -> str:
        """Spell calls as the model would, for a template that writes none."""
        raise NotImplementedError

    def parse_text_and_calls(self, reader: AnswerReader) -> Parse[None]:
        """Read what follows the reasoning. All that is left held or unread is text."""
        if reader.format.calls_at_start:
            yield from reader.hold_matching(SPACE)
            if (yield from reader.hold_any(self.openers)):
                yield from self.parse_blocks(reader)
            return
        while not reader.done:
            reader.release_held()
            opener = yield from reader.pass_until(self.openers, reader.text.append, trim=True)
            if not opener:
                return
            yield from self.parse_blocks(reader)

    def parse_blocks(self, reader: AnswerReader) -> Parse[None]:
        """Read from just after an opening marker, for as long as only calls follow."""
        while (yield from self.parse_block(reader)) and not reader.done:
            yield from reader.hold_matching(SPACE)
            reader.drop_held()
            if not (yield from reader.hold_any(self.openers)):
                return

    def parse_block(self, reader: AnswerReader) -> Parse[bool]:
        """Read a block from just after its opener. Return whether it was calls of listed tools."""
        raise NotImplementedError

    def calls_grammar(self, writer: GrammarWriter, tools: Schemas, first: str, single: bool) -> str:
        """One call, or more unless `single`. `first` stands in place of the first opener."""
        raise NotImplementedError

    def only_calls_grammar(self, writer: GrammarWriter, tools: Schemas, single: bool) -> str:
        """Calls with no text before them, for a request that requires a call."""
        return self.calls_grammar(writer, tools, writer.literal(self.openers[0]), single)

    def calls_beside_constraint(self, writer: GrammarWriter, tools: Schemas, single: bool) -> str:
        """Calls, in an answer that may follow the request's constraint instead.

        The *constraint* is what the request demands of its text, such as a JSON schema. A format
        overrides this if its calls can start like such text, as Llama 3's bare JSON does.
        """
        return self.only_calls_grammar(writer, tools, single)

    def text_or_calls_grammar(self, writer: GrammarWriter, tools: Schemas, single: bool) -> str:
        """Free text, which calls may follow."""
        lead_in = writer.text_through(self.openers[0], forbidden=self.openers[1:])
        calls = self.calls_grammar(writer, tools, lead_in, single)
        return f"{writer.text_without(*self.openers)} | {calls}"


class ReasoningFormat(Format):
    """How an answer is framed. By default it may start with thoughts between two markers."""

    opener: str
    closer: str

    def detect_thinking(self, chat: Chat, prompt_tail: str) -> Thinking | None:
        """Tell from the prompt's end whether the answer starts in reasoning, or may start some.

        None means that it has no reasoning. So does "closed", but then the prompt stops right at
        the closer, and the answer may start with the line breaks that belong after that.
        """
        if chat.continue_final_message:
            begun = chat.last_text()
            return "open" if begun.rfind(self.opener) > begun.rfind(self.closer) else None
        # Templates turn reasoning off by closing it.
        if prompt_tail.endswith(self.closer):
            return "closed"
        if prompt_tail.rstrip().endswith(self.closer):
            return None
        return "open" if prompt_tail.rstrip().endswith(self.opener) else "optional"

    def parse_answer(self, reader: AnswerReader, tool_format: ToolFormat | None) -> Parse[None]:
        """Read a whole answer. All that is left held or unread is text."""
        if reader.format.thinking:
            yield from self._parse_reasoning(reader, tool_format)
        if tool_format and not reader.done:
            yield from tool_format.parse_text_and_calls(reader)

    def _parse_reasoning(self, reader: AnswerReader, tool_format: ToolFormat | None) -> Parse[None]:
        if reader.format.thinking == "optional":
            yield from reader.hold_matching(SPACE)
            if not (yield from reader.hold_word(self.opener)):
                reader.unread_held()  # the white space belongs to what follows
                return
        if reader.format.thinking != "closed":
            yield from reader.hold_matching(SPACE)
            reader.settle_reasoning_markup()
            yield from self._parse_thoughts(reader, tool_format)
        # After calls, the closer may still come, or what is held may be text.
        if reader.call_count and (reader.held or not (yield from reader.hold_word(self.closer))):
            return
        yield from reader.hold_matching(_NEWLINES)
        reader.settle_reasoning_markup()

    def _parse_thoughts(self, reader: AnswerReader, tool_format: ToolFormat | None) -> Parse[None]:
        """Pass thoughts on up to the closer.

        A model may leave the closer out and go straight to its calls, which are then read here.
        """
        sink = reader.thought_sink
        if tool_format is None or not tool_format.may_end_reasoning:
            yield from reader.pass_until([self.closer], sink, trim=True)
            return
        opener = tool_format.openers[0]
        while (yield from reader.pass_until([self.closer, opener], sink, trim=True)) == opener:
            yield from tool_format.parse_blocks(reader)
            if reader.call_count:
                return
            # The thoughts only mention the opener. What follows it is read again, for the closer.
            reader.unread_held()
            yield from reader.pass_until([opener], sink)
            sink(opener)
            reader.drop_held()

    def answer_grammar(
        self,
        writer: GrammarWriter,
        answer_format: AnswerFormat,
        constraint: str | None,
        tool_format: ToolFormat | None,
        tools: Schemas,
    ) -> str:
        """A whole answer. `constraint` is the expression that its text must match, if any."""
        thinking = answer_format.thinking
        single = answer_format.single_call
        replies = [constraint] if constraint else []
        if tool_format and tools:
            if constraint:
                replies.append(tool_format.calls_beside_constraint(writer, tools, single))
            elif answer_format.call_required:
                replies.append(tool_format.only_calls_grammar(writer, tools, single))
            else:
                replies.append(tool_format.text_or_calls_grammar(writer, tools, single))
        reply = writer.rule(" | ".join(replies))
        if thinking is None:
            return reply
        if thinking == "closed":
            return f"{_AFTER_THOUGHTS} {reply}"

        if tool_format and tools and tool_format.may_end_reasoning:
            # The parser takes a call that ends the thoughts, so that one is enforced too.
            opener = tool_format.openers[0]
            thoughts = writer.text_through(self.closer, forbidden=[opener])
            cut_short = writer.text_through(opener, forbidden=[self.closer])
            calls = tool_format.calls_grammar(writer, tools, cut_short, single)
            from_thoughts = f"{thoughts} {_AFTER_THOUGHTS} {reply} | {calls}"
        else:
            from_thoughts = f"{writer.text_through(self.closer)} {_AFTER_THOUGHTS} {reply}"
        if thinking == "open":
            return from_thoughts
        # GLM-4.5 starts its answer with a line break.
        return rf'"\n"? {writer.literal(self.opener)} ({from_thoughts}) | {reply}'
