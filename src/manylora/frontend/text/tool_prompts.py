"""Writes tools as text for a template that cannot.

Each `inline_` function moves one kind of thing (the tools, earlier calls or their results) into the
text of ordinary messages, which every template writes.
"""

import json
from itertools import groupby
from typing import Any

from manylora.frontend.structured.formats import TOOL_FORMATS
from manylora.frontend.text.chat_messages import (
    Conversation,
    Message,
    text_of,
    text_part,
)


def inline_tools(conversation: Conversation, tool_format: str, role: str) -> Conversation:
    """List the tools, and say how to call one, at the conversation's start.

    The text joins the first message if that is a system message or has `role`. Otherwise it becomes
    a new first message of `role`. The result has no `tools`, since the text now holds them.
    `role` is "system", or "user" for a template that takes no system message.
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


def inline_calls(conversation: Conversation, tool_format: str) -> Conversation:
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


def _write_calls(calls: list[dict[str, Any]], tool_format: str) -> str:
    return TOOL_FORMATS[tool_format].write_calls([call["function"] for call in calls])
