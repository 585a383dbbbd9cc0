"""Qwen3-Coder's calls, which Qwen3.5 and later and Nemotron 3 write too.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import re

from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse
from manylora.frontend.structured.format_base import Function, Schemas, ToolFormat
from manylora.frontend.structured.grammar_writer import GrammarWriter, quoted
from manylora.frontend.structured.tagged_arguments import ArgumentTags

CALL = "<tool_call>"
END_CALL = "</tool_call>"
FUNCTION = "<function="
END_FUNCTION = "</function>"
PARAMETER = "<parameter="

_ARGUMENTS = ArgumentTags(
    PARAMETER, ">", "", "</parameter>", padding="\n", next_tags=(PARAMETER, END_FUNCTION)
)
_NAME = re.compile(r"[^<>\n]*")


class Qwen3CoderCalls(ToolFormat):
    name = "qwen3_coder"
    rival_names = ("qwen3_coder", "qwen3_xml")
    openers = (CALL, FUNCTION)  # after text, Qwen3-Coder at times leaves the outer tag out
    markers = (CALL, END_CALL)  # the parser must see these, even if special tokens are skipped

    def recognizes(self, template: str) -> bool:
        return CALL in template and FUNCTION in template and PARAMETER in template

    def write_calls(self, functions: list[Function]) -> str:
        calls = []
        for function in functions:
            arguments = _ARGUMENTS.write(function["arguments"])
            call = f"{FUNCTION}{function['name']}>\n{arguments}{END_FUNCTION}"
            calls.append(f"{CALL}\n{call}\n{END_CALL}")
        return "\n".join(calls)

    def parse_block(self, reader: AnswerReader) -> Parse[bool]:
        if not reader.held.endswith(FUNCTION):  # the opener was the outer tag
            yield from reader.hold_matching(SPACE)
            if not (yield from reader.hold_word(FUNCTION)):
                return False
        name = (yield from reader.hold_matching(_NAME)).strip()
        if name not in reader.format.tool_names or not (yield from reader.hold_word(">")):
            return False
        yield from _ARGUMENTS.parse(reader, name, END_FUNCTION)
        reader.end_call()
        if not reader.done:
            yield from reader.hold_matching(SPACE)
            yield from reader.hold_word(END_CALL)
        return True

    def calls_grammar(self, writer: GrammarWriter, tools: Schemas, first: str, single: bool) -> str:
        alternatives = []
        for name, schema in tools.items():
            arguments = _ARGUMENTS.grammar(writer, schema, line_break=r'"\n"')
            alternatives.append(rf'{quoted(FUNCTION + name + ">")} "\n" {arguments}')
        call = writer.rule(" | ".join(alternatives))
        block = rf'"\n" {call} {quoted(END_FUNCTION)} "\n" {writer.literal(END_CALL)}'
        further = "" if single else rf'("\n" {writer.literal(CALL)} {block})*'
        return rf'{first} {block} {further} "\n"?'  # Nemotron ends with a line break


FORMATS = [Qwen3CoderCalls()]
