"""One Jinja chat template, and the form in which it wants its messages.

Templates disagree about that form and do not declare it. So each question is settled by a *probe*:
the template renders a tiny made-up conversation, and we look at what it wrote. A probe runs when a
request first needs its answer, which is then kept.

This module runs the template in the calling thread. `chat_rendering.py` says where that is safe.
"""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from manylora.frontend.structured.formats import TOOL_FORMATS, choose
from manylora.frontend.text.chat_messages import (
    Conversation,
    Message,
    arguments_as_object,
    arguments_as_text,
    text_of,
    text_part,
)
from manylora.spec.errors import ModelError

_LOOPS_OVER_PARTS = re.compile(r"""\bin \w{1,40}(\.content|\[['"]content['"]\]) ?-?%""")

# What probes look for. Digits survive a template's escaping, trimming and changes of case.
_PROBE_TEXT = "58203917465"
_PROBE_ARGUMENTS = {"value": "71946038252"}
_PROBE_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "probe", "arguments": _PROBE_ARGUMENTS},
}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"value": {"type": "string", "description": "A value."}},
            "required": ["value"],
        },
    },
}


@dataclass(frozen=True)
class _CallForm:
    """How an assistant's message with tool calls is handed to a template."""

    text_arguments: bool = False  # JSON text, which DeepSeek-V3 concatenates, and not an object
    null_content: bool = False  # None for "no text"; DeepSeek-R1 writes no calls otherwise


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        """`special_tokens` are variables like `bos_token`, without which a probe might fail."""
        self.source = source
        self._special_tokens = special_tokens
        self._tool_format = choose(TOOL_FORMATS, "auto", source)

    def render(
        self,
        conversation: Conversation,
        variables: dict[str, Any],
        add_generation_prompt: bool,
        continue_final_message: bool = False,
    ) -> str:
        """Run the template. It is a program, and may raise anything."""
        has_calls = any("tool_calls" in message for message in conversation.messages)
        call_form = self._call_form if has_calls else _CallForm()
        arguments = {
            **self._special_tokens,
            **variables,
            **self._inputs(conversation, self._wants_parts, call_form),
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        return run_jinja(self.source, arguments)

    @cached_property
    def takes_system_role(self) -> bool:
        """Whether it writes system messages. If not, inlined tool definitions go in a user turn."""
        return _PROBE_TEXT in self._probe_first_role("system")

    @cached_property
    def knows_developer_role(self) -> bool:
        """Whether it has a rule for the role. Writing any role's name as it comes is no rule."""
        if "developer" not in self.source:
            return False
        as_developer = self._probe_first_role("developer").lower()
        as_unknown = self._probe_first_role("unheardof").lower()
        treated_as_unknown = as_developer == as_unknown.replace("unheardof", "developer")
        return _PROBE_TEXT in as_developer and not treated_as_unknown

    @cached_property
    def takes_tool_role(self) -> bool:
        """Whether it writes a tool's result. If not, calls and results may have to be inlined."""
        return _PROBE_TEXT in self._probe_tool_round(self._call_form)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether every content must be a list of parts, as for some vision models."""
        # A template that loops over a content, and never tests `is string`, takes only lists.
        if "string" not in self.source and _LOOPS_OVER_PARTS.search(self.source):
            return True
        question = Conversation([_message("user", _PROBE_TEXT)])
        if _PROBE_TEXT in self._probe(question, as_parts=False):
            return False
        return _PROBE_TEXT in self._probe(question, as_parts=True)

    @cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which the template writes a call's arguments. Objects are usual."""
        for null_content in (False, True):
            for text_arguments in (False, True):
                form = _CallForm(text_arguments, null_content)
                prompt = self._probe_tool_round(form)
                # A template that expects text prints an object as Python does, which is no JSON.
                if _PROBE_ARGUMENTS["value"] in prompt and repr(_PROBE_ARGUMENTS) not in prompt:
                    return form
        return _CallForm()

    def _probe_first_role(self, role: str) -> str:
        messages = [_message(role, _PROBE_TEXT), _message("user", "Hello")]
        return self._probe(Conversation(messages), self._wants_parts)

    def _probe_tool_round(self, call_form: _CallForm) -> str:
        """Render a question, a tool call and the tool's result."""
        call = _message("assistant", "", tool_calls=[_PROBE_CALL])
        result = _message("tool", _PROBE_TEXT, name="probe", tool_call_id=_PROBE_CALL["id"])
        conversation = Conversation([_message("user", "Hello"), call, result], [_PROBE_TOOL])
        return self._probe(conversation, self._wants_parts, call_form)

    def _probe(
        self, conversation: Conversation, as_parts: bool, call_form: _CallForm | None = None
    ) -> str:
        """Return what the template writes, which is nothing if it refuses the conversation."""
        inputs = self._inputs(conversation, as_parts, call_form or _CallForm())
        arguments = {**self._special_tokens, **inputs, "add_generation_prompt": True}
        try:
            return run_jinja(self.source, arguments)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def _inputs(
        self, conversation: Conversation, as_parts: bool, call_form: _CallForm
    ) -> dict[str, Any]:
        """Return a conversation as the arguments of transformers' `render_jinja_template`."""
        if self._tool_format:
            conversation = self._tool_format.adapt_history(conversation)
        messages = [_convert(message, as_parts, call_form) for message in conversation.messages]
        return {"conversations": [messages], "tools": conversation.tools or None}


@lru_cache(maxsize=128)
def get_template(source: str, special_tokens: tuple[tuple[str, str], ...]) -> ChatTemplate:
    """Return the one `ChatTemplate` for this source, so that its probes run once."""
    return ChatTemplate(source, dict(special_tokens))


def run_jinja(source: str, arguments: dict[str, Any]) -> str:
    """Render with transformers, whose filters and functions templates rely on."""
    from transformers.utils.chat_template_utils import render_jinja_template  # a slow import

    [text], _ = render_jinja_template(**arguments | {"chat_template": source})
    return text


def check_syntax(source: str) -> None:
    """Raise `ModelError` if the template does not compile."""
    from jinja2 import TemplateSyntaxError

    try:
        run_jinja(source, {"conversations": [[]]})
    except TemplateSyntaxError as error:
        raise ModelError(f"the chat template is broken in line {error.lineno}: {error}") from error
    except Exception:  # a sound template may well refuse an empty conversation
        return


def _message(role: str, text: str, **fields: Any) -> Message:
    return {"role": role, "content": [text_part(text)], **fields}


def _convert(message: Message, as_parts: bool, call_form: _CallForm) -> Message:
    """Return a copy of a normalized message, in the form that a template wants."""
    converted = dict(message)
    only_text = all(part["type"] == "text" for part in message["content"])
    if only_text and not as_parts:
        converted["content"] = text_of(message)
    if "tool_calls" in message:
        converted["tool_calls"] = [_convert_call(call, call_form) for call in message["tool_calls"]]
        if call_form.null_content and only_text and not text_of(message).strip():
            converted["content"] = None
    return converted


def _convert_call(call: dict[str, Any], call_form: _CallForm) -> dict[str, Any]:
    convert = arguments_as_text if call_form.text_arguments else arguments_as_object
    function = call["function"]
    return call | {"function": function | {"arguments": convert(function["arguments"])}}
