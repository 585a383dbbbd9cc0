"""Finds a model's tool format, and writes tools as text for a template that cannot.

Each `inline_` function moves one kind of thing (the tools, earlier calls or their results) into the
text of ordinary messages, which every template writes.
"""

import json
from itertools import groupby
from typing import Any

from manylora.frontend.text import markers
from manylora.frontend.text.chat_messages import (
    Conversation,
    Message,
    arguments_as_object,
    arguments_as_text,
    text_of,
    text_part,
)
from manylora.frontend.text.markers import ToolFormat


def detect_tool_format(template: str, option: str, has_args_token: bool) -> ToolFormat | None:
    """Return the format that `--tool-format` names, or with "auto" the one in the template's text.

    `has_args_token` says whether the vocabulary has `[ARGS]`, as that of newer Mistral models does.
    """
    if option == "auto":
        option = _format_in(template)
    if option == "mistral":
        is_newer = has_args_token or markers.MISTRAL_ARGS in template
        return "mistral_args" if is_newer else "mistral"
    if option == "hermes":
        return "hermes"
    if option == "llama3":
        return "llama3"
    return None


def _format_in(template: str) -> str:
    if markers.MISTRAL in template:
        return "mistral"
    # Qwen3-Coder and GLM write XML inside the same tags as Hermes.
    writes_xml = "<function=" in template or "<arg_key>" in template
    if markers.HERMES in template and not writes_xml:
        return "hermes"
    if "ipython" in template and '"parameters"' in template:
        return "llama3"
    return "unknown"


def inline_tools(conversation: Conversation, tool_format: ToolFormat, role: str) -> Conversation:
    """List the tools, and say how to call one, at the conversation's start.

    The text joins the first message if that is a system message or has `role`. Otherwise it becomes
    a new first message of `role`.
    """
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in conversation.tools)
    example = {"function": {"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}}
    text = (
        f"You can call these tools:\n<tools>\n{listing}\n</tools>\n"
        f"To call one, answer in this form:\n{_write_calls([example], tool_format)}"
    )
    first, *others = conversation.messages
    if first["role"] in ("system", "developer", role):
        return Conversation([_append_text(first, text), *others])
    return Conversation([{"role": role, "content": [text_part(text)]}, first, *others])


def inline_calls(conversation: Conversation, tool_format: ToolFormat) -> Conversation:
    """Write each assistant's calls into its text, as the model would have written them."""
    messages = []
    for message in conversation.messages:
        if message["role"] == "assistant" and "tool_calls" in message:
            message = _append_text(message, _write_calls(message["tool_calls"], tool_format))
            del message["tool_calls"]
        messages.append(message)
    return Conversation(messages, conversation.tools)


def inline_results(conversation: Conversation) -> Conversation:
    """Turn tool messages into user messages.

    Results in a row share one message, because many templates insist that roles alternate.
    """
    messages: list[Message] = []
    for role, group in groupby(conversation.messages, key=lambda message: message["role"]):
        if role != "tool":
            messages += group
            continue
        parts = []
        for result in group:
            parts.append(text_part(f"<tool_response>\n{text_of(result)}\n</tool_response>"))
            parts += [part for part in result["content"] if part["type"] != "text"]
        messages.append({"role": "user", "content": parts})
    return Conversation(messages, conversation.tools)


def _append_text(message: Message, text: str) -> Message:
    """Return a copy of the message with one more paragraph.

    The paragraph joins the last text part, because some templates write only one part.
    """
    parts = list(message["content"])
    if parts and parts[-1]["type"] == "text":
        existing = parts.pop()["text"]
        if existing:
            text = f"{existing}\n\n{text}"
    return message | {"content": [*parts, text_part(text)]}


def _write_calls(calls: list[dict[str, Any]], tool_format: ToolFormat) -> str:
    """Spell calls in the way that `AnswerParser` reads them."""
    functions = [call["function"] for call in calls]
    if tool_format == "mistral_args":
        return "".join(
            markers.MISTRAL
            + function["name"]
            + markers.MISTRAL_ARGS
            + arguments_as_text(function["arguments"])
            for function in functions
        )
    key = "parameters" if tool_format == "llama3" else "arguments"
    objects = []
    for function in functions:
        fields = {"name": function["name"], key: arguments_as_object(function["arguments"])}
        objects.append(json.dumps(fields, ensure_ascii=False))
    if tool_format == "hermes":
        return "\n".join(f"{markers.HERMES}\n{call}\n{markers.END_HERMES}" for call in objects)
    if tool_format == "mistral":
        return f"{markers.MISTRAL}[{', '.join(objects)}]"
    return "; ".join(objects)
