"""GLM's calls. GLM-4.5 puts a line break after the name and after each key and value.

<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>
"""

import re

from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse
from manylora.frontend.structured.format_base import Function, Schemas, ToolFormat
from manylora.frontend.structured.grammar_writer import GrammarWriter, quoted
from manylora.frontend.structured.tagged_arguments import ArgumentTags

CALL = "<tool_call>"
END_CALL = "</tool_call>"
KEY = "<arg_key>"

_ARGUMENT_MARKERS = (KEY, "</arg_key>", "<arg_value>", "</arg_value>")
_ARGUMENTS = ArgumentTags(*_ARGUMENT_MARKERS)
_NAME = re.compile(r"[^<\n]*")
_LINE_BREAK = r'"\n"?'


class GlmCalls(ToolFormat):
    name = "glm"
    rival_names = ("glm", "glm45", "glm47")
    openers = (CALL,)
    markers = (CALL, END_CALL, *_ARGUMENT_MARKERS)
    end_markers = ("<|observation|>",)  # the role of a tool's result

    def recognizes(self, template: str) -> bool:
        return CALL in template and KEY in template

    def write_calls(self, functions: list[Function]) -> str:
        return "\n".join(
            f"{CALL}{function['name']}\n{_ARGUMENTS.write(function['arguments'])}{END_CALL}"
            for function in functions
        )

    def parse_block(self, reader: AnswerReader) -> Parse[bool]:
        """Read one call from just after `CALL`. Return whether it calls a listed tool."""
        yield from reader.hold_matching(SPACE)
        name = (yield from reader.hold_matching(_NAME)).strip()
        if name not in reader.format.tool_names:
            return False
        # No marker ends the name, so one that is cut off could pass for a shorter name.
        yield from reader.hold_matching(SPACE)
        if not (yield from reader.next_is("<")):
            return False
        yield from _ARGUMENTS.parse(reader, name, END_CALL)
        reader.end_call()
        return True

    def calls_grammar(self, writer: GrammarWriter, tools: Schemas, first: str, single: bool) -> str:
        """Allow one call, or more unless `single`. `first` stands in place of the first `CALL`."""
        alternatives = [
            f"{quoted(name)} {_LINE_BREAK} {_ARGUMENTS.grammar(writer, schema, _LINE_BREAK)}"
            for name, schema in tools.items()
        ]
        block = f"{writer.rule(' | '.join(alternatives))} {writer.literal(END_CALL)}"
        further = "" if single else f"({_LINE_BREAK} {writer.literal(CALL)} {block})*"
        return f"{first} {block} {further} {_LINE_BREAK}"


FORMATS = [GlmCalls()]
