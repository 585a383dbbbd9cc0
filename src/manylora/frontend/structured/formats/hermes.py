"""Hermes' calls, which Qwen 2.5, Qwen 3 and Granite 4 write too.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from manylora.frontend.structured.answer_reader import AnswerReader, Parse
from manylora.frontend.structured.format_base import Function, Schemas, ToolFormat
from manylora.frontend.structured.grammar_writer import GrammarWriter
from manylora.frontend.structured.json_calls import (
    json_call_grammar,
    parse_json_calls,
    write_json_call,
)

CALL = "<tool_call>"
END_CALL = "</tool_call>"


class HermesCalls(ToolFormat):
    """`ToolFormat` explains the fields and methods. A *block* is what follows one `CALL`."""

    name = "hermes"
    rival_names = ("hermes", "qwen", "qwen25", "granite4")
    openers = (CALL,)
    markers = (CALL, END_CALL)
    is_generic = True

    def recognizes(self, template: str) -> bool:
        return CALL in template

    def write_calls(self, functions: list[Function]) -> str:
        calls = [write_json_call(function, "arguments") for function in functions]
        return "\n".join(f"{CALL}\n{call}\n{END_CALL}" for call in calls)

    def parse_block(self, reader: AnswerReader) -> Parse[bool]:
        return parse_json_calls(reader, END_CALL)

    def calls_grammar(self, writer: GrammarWriter, tools: Schemas, first: str, single: bool) -> str:
        """One call, or more unless `single`. `first` is the expression for the first `CALL`."""
        call = json_call_grammar(writer, tools, "arguments")
        block = rf'"\n" {call} "\n" {writer.literal(END_CALL)}'
        further = "" if single else rf'("\n" {writer.literal(CALL)} {block})*'
        return f"{first} {block} {further}"


FORMATS = [HermesCalls()]
