"""Llama 3's calls: `{"name": "weather", "parameters": {"city": "Oslo"}}`.

No marker need precede a call, so one is looked for only at the start of the answer.

The parsers are generators that yield to wait for more text. Text that they *hold* is dropped as
markup if a call follows, and is ordinary text otherwise. The grammars are expressions in Lark.
"""

from manylora.frontend.structured.answer_reader import SPACE, AnswerReader, Parse
from manylora.frontend.structured.format_base import Function, Schemas, ToolFormat
from manylora.frontend.structured.grammar_writer import GrammarWriter
from manylora.frontend.structured.json_calls import (
    json_call_grammar,
    parse_json_calls,
    write_json_call,
)
from manylora.frontend.structured.schema_cases import standalone
from manylora.frontend.structured.schema_checks import SchemaDocument

# The model may leave this marker out, so no harm is done if it is skipped as a special token.
PYTHON_TAG = "<|python_tag|>"


class Llama3Calls(ToolFormat):
    """`ToolFormat` explains the fields and methods. `single` asks for no more than one call."""

    name = "llama3"
    rival_names = ("llama3", "llama3_json")
    openers = (PYTHON_TAG,)
    may_end_reasoning = False  # the tag is optional, so it does not mark where calls start
    is_generic = True

    def recognizes(self, template: str) -> bool:
        return "ipython" in template and '"parameters"' in template

    def write_calls(self, functions: list[Function]) -> str:
        return "; ".join(write_json_call(function, "parameters") for function in functions)

    def parse_text_and_calls(self, reader: AnswerReader) -> Parse[None]:
        yield from reader.hold_matching(SPACE)
        yield from reader.hold_word(PYTHON_TAG)
        yield from self.parse_blocks(reader)

    def parse_block(self, reader: AnswerReader) -> Parse[bool]:
        yield from reader.hold_matching(SPACE)
        in_list = yield from reader.hold_word("[")
        return (yield from parse_json_calls(reader, "]" if in_list else ""))

    def only_calls_grammar(self, writer: GrammarWriter, tools: Schemas, single: bool) -> str:
        """Always one call, because Llama's templates refuse a turn with several."""
        return _after_optional_tag(writer, json_call_grammar(writer, tools, "parameters"))

    def calls_beside_constraint(self, writer: GrammarWriter, tools: Schemas, single: bool) -> str:
        """One call, whatever `single` says, in an answer that may follow a constraint instead.

        The *constraint* is what the request demands of its text, such as a JSON schema.
        The whole call is JSON of a schema here. Its usual fixed start, `{"name": ...`, would be one
        terminal, which llguidance matches greedily, so a constraint's object could never begin.
        """
        calls = []
        for name, schema in tools.items():
            writer.check(schema)
            # "#" is the tool's schema, which `standalone` copies into the call's schema.
            fields = {"name": {"const": name}, "parameters": {"$ref": "#"}}
            call = {"type": "object", "properties": fields, "required": list(fields)}
            closed = call | {"additionalProperties": False}
            calls.append(writer.json(standalone(closed, SchemaDocument(schema))))
        return _after_optional_tag(writer, writer.rule(" | ".join(calls)))

    def text_or_calls_grammar(self, writer: GrammarWriter, tools: Schemas, single: bool) -> str:
        """Free text is whatever does not start like JSON."""
        text = writer.terminal(r"/(\s*[^\s{\[](?s:.*))?/")
        return f"{text} | {self.only_calls_grammar(writer, tools, single)}"


def _after_optional_tag(writer: GrammarWriter, call: str) -> str:
    if writer.is_special(PYTHON_TAG):
        return f"{writer.literal(PYTHON_TAG)}? {call}"
    return call


FORMATS = [Llama3Calls()]
