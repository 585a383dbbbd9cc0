"""Anthropic's messages and tools, as those of a chat completion.

Anthropic's message is a list of *blocks*. A chat has other places for most of them: thinking and
tool calls are fields of the assistant's message, and each tool's result is a message of its own.
"""

import json
from typing import Any

from manylora.frontend.text.chat_messages import text_part
from manylora.server.api.anthropic.schema import BLOCK_FIELDS, MESSAGE_FIELDS, TOOL_FIELDS
from manylora.server.api.anthropic.signatures import omitted_thoughts
from manylora.server.api.fields import refuse_fields
from manylora.server.api.via_chat.request import (
    Json,
    add_call,
    add_reasoning,
    function_tool,
    image_part,
    last_or_new_message,
    malformed,
    with_plain_contents,
)
from manylora.spec.errors import RequestError

#: For errors: each kind of block that is supported, with what it needs and where it may be.
_EXAMPLES = {
    "text": '{"type": "text", "text": "..."}',
    "image": '{"type": "image", "source": {"type": "base64", "media_type": "...", "data": "..."}}, '
    'or have a source of the type "url"',
    "thinking": '{"type": "thinking", "thinking": "..."}, in a message of the assistant',
    "tool_use": '{"type": "tool_use", "id": "...", "name": "...", "input": {...}}, '
    "in a message of the assistant",
    "tool_result": '{"type": "tool_result", "tool_use_id": "...", "content": "..."}, '
    "in a message of the user",
}


def read_messages(system: str | list[Any], messages: list[Json]) -> list[Json]:
    """As in Anthropic's API, messages in a row that have the same role are one turn."""
    if not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    chat: list[Json] = []
    if system:
        chat.append({"role": "system", "content": _read_parts(system, "system")})
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        role = message.get("role")
        if role not in ("user", "assistant", "system"):
            raise RequestError(f"{where}.role must be user, assistant or system.", where)
        refuse_fields(message, MESSAGE_FIELDS, f"{where}.")
        blocks = _labelled_blocks(message.get("content"), f"{where}.content")
        if not blocks:  # an empty answer comes back as a turn without blocks
            last_or_new_message(chat, role)
        for label, block in blocks:
            _add_block(chat, role, block, label)
    return with_plain_contents(chat)


def read_tool(tool: Json, where: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise RequestError(
            f"{where} has the type {tool['type']!r:.60}. Anthropic's own tools are not supported; "
            "define a tool with a name and an input_schema.",
            where,
        )
    refuse_fields(tool, TOOL_FIELDS, f"{where}.")
    description = tool.get("description")
    has_needed_fields = isinstance(tool.get("input_schema"), dict) and tool.get("name")
    if not has_needed_fields or not isinstance(description, str | None):
        raise malformed(where, '{"name": "...", "description": "...", "input_schema": {...}}')
    if tool.get("input_examples"):  # no chat template has a place of its own for them
        examples = json.dumps(tool["input_examples"], ensure_ascii=False)
        description = f"{description or ''}\nExamples of input: {examples}".lstrip()
    return function_tool(
        {
            "name": tool["name"],
            "description": description,
            "parameters": tool["input_schema"],
            "strict": tool.get("strict"),
        }
    )


def _labelled_blocks(content: object, where: str) -> list[tuple[str, object]]:
    """A content's blocks, each after the name that errors give it."""
    if isinstance(content, str):
        return [(where, text_part(content))]
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of blocks.", where)
    labelled = [(f"{where}[{index}]", block) for index, block in enumerate(content)]
    for label, block in labelled:
        if not isinstance(block, dict):
            raise malformed(label, _EXAMPLES["text"])
        refuse_fields(block, BLOCK_FIELDS, f"{label}.")
    return labelled


def _add_block(chat: list[Json], role: str, block: Any, where: str) -> None:
    match role, block:
        case "assistant", {"type": "thinking", "thinking": str(thoughts)}:
            add_reasoning(chat, thoughts or _thoughts_in_signature(block, where))
        case "assistant", {"type": "tool_use", "id": str(), "name": str(), "input": dict()}:
            add_call(chat, block["id"], block["name"], block["input"])
        case "user", {"type": "tool_result", "tool_use_id": str()}:
            chat.append(_read_result(block, where))
        case _:
            last_or_new_message(chat, role)["content"].append(_read_part(block, where))


def _thoughts_in_signature(block: Json, where: str) -> str:
    """Recover the thoughts of a thinking block whose text is empty.

    When this server omits thoughts from an answer, it puts them into the block's signature, which
    the client sends back. Another server's signature cannot be read.
    """
    thoughts = omitted_thoughts(block.get("signature"))
    if thoughts is None and block.get("signature"):
        raise RequestError(
            f"{where} has its thoughts only in another server's signature; leave it out.", where
        )
    return thoughts or ""


def _read_result(block: Json, where: str) -> Json:
    content = block.get("content")
    parts = [] if content is None else _read_parts(content, f"{where}.content")
    # No chat template has a field for a failure, so the text has to say it.
    if block.get("is_error") or block.get("status") == "failed":
        starts_with_text = bool(parts) and parts[0]["type"] == "text"
        reason = parts.pop(0)["text"] if starts_with_text else ""
        parts.insert(0, text_part(f"Error: {reason}"))
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": parts}


def _read_parts(content: object, where: str) -> list[Json]:
    return [_read_part(block, label) for label, block in _labelled_blocks(content, where)]


def _read_part(block: object, where: str) -> Json:
    """A block that stays a part of its message's content."""
    match block:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return image_part(url)
        case {"type": "image", "source": {"media_type": str(media_type), "data": str(data)}}:
            return image_part(f"data:{media_type};base64,{data}")
        case {"type": str(kind)} if kind in _EXAMPLES:
            raise malformed(where, _EXAMPLES[kind])
        case {"type": str(kind)}:
            supported = ", ".join(_EXAMPLES)
            raise RequestError(
                f"{where} has the type {kind!r:.40}; {supported} are supported.", where
            )
    raise malformed(where, _EXAMPLES["text"])
