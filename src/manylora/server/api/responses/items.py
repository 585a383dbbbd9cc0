"""The items and tools of the Responses API, as the messages and tools of a chat completion.

An *item* is a message, a run of reasoning, a function call or a function's output. The reasoning,
text and calls of one answer are several items, and one assistant's message in a chat.
"""

from collections.abc import Iterable
from typing import Any

from manylora.frontend.text.chat_messages import text_part
from manylora.server.api.fields import refuse_fields
from manylora.server.api.responses.schema import ITEM_FIELDS, TOOL_FIELDS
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

_INSTRUCTING_ROLES = ("system", "developer")
#: For errors: each kind of item and of content part that is supported, with what it needs.
_ITEM_EXAMPLES = {
    "message": '{"role": "user", "content": "..."}',
    "reasoning": '{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "..."}]}',
    "function_call": '{"type": "function_call", "call_id": "...", "name": "...", '
    '"arguments": "..."}',
    "function_call_output": '{"type": "function_call_output", "call_id": "...", "output": "..."}',
    "item_reference": '{"type": "item_reference", "id": "..."}',
}
_PART_EXAMPLES = {
    "input_text": '{"type": "input_text", "text": "..."}',
    "output_text": '{"type": "output_text", "text": "..."}',
    "input_image": '{"type": "input_image", "image_url": "data:..."}; there are no stored files',
}


def read_items(instructions: str | None, items: Iterable[tuple[str, object]]) -> list[Json]:
    """Return the chat messages for `items`, which are pairs of a name for errors and an item.

    The caller has already replaced each valid `item_reference` with the stored item.
    """
    chat: list[Json] = []
    if instructions:
        chat.append({"role": "system", "content": [text_part(instructions)]})
    for where, item in items:
        if not isinstance(item, dict):
            raise malformed(where, _ITEM_EXAMPLES["message"])
        refuse_fields(item, ITEM_FIELDS, f"{where}.")
        _add_item(chat, item, where)
    return with_plain_contents(chat)


def read_tool(tool: Json, where: str) -> Json:
    if tool.get("type") != "function":
        raise RequestError(
            f"{where} has the type {tool.get('type')!r:.40}; only function tools are supported.",
            where,
        )
    refuse_fields(tool, TOOL_FIELDS, f"{where}.")
    has_name = isinstance(tool.get("name"), str) and tool["name"]
    if not has_name or not isinstance(tool.get("parameters"), dict | None):
        raise malformed(where, '{"type": "function", "name": "...", "parameters": {...}}')
    keys = ("name", "description", "parameters", "strict")
    return function_tool({key: tool.get(key) for key in keys})


def read_tool_choice(choice: str | Json) -> str | Json:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_chosen_function(tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _chosen_function(choice)


def _chosen_function(choice: object) -> Json:
    match choice:
        case {"type": "function", "name": str(name)}:
            return function_tool({"name": name})
    raise malformed(
        "tool_choice",
        '{"type": "function", "name": "..."}, or like '
        '{"type": "allowed_tools", "mode": "auto", "tools": [...]} with a list of those',
    )


def _add_item(chat: list[Json], item: Json, where: str) -> None:
    kind = item.get("type") or "message"
    match kind, item:
        case "message", {"role": str(role), "content": content}:
            _add_message(chat, role, _read_parts(content, f"{where}.content"))
        case "reasoning", _:
            add_reasoning(chat, _read_thoughts(item, where))
        case "function_call", {"call_id": str(), "name": str(), "arguments": str()}:
            add_call(chat, item["call_id"], item["name"], item["arguments"])
        case "function_call_output", {"output": output}:
            parts = _read_parts(output, f"{where}.output")
            names = {"tool_call_id": item.get("call_id"), "name": item.get("name")}
            chat.append({"role": "tool", "content": parts, **names})
        case _:
            raise _unreadable(where, kind, _ITEM_EXAMPLES)


def _add_message(chat: list[Json], role: str, parts: list[Json]) -> None:
    # Many templates take only one system message. Agents send `instructions` and then more.
    only_instructions_so_far = len(chat) == 1 and chat[0]["role"] in _INSTRUCTING_ROLES
    if role in _INSTRUCTING_ROLES and only_instructions_so_far:
        chat[0]["content"] += parts
    elif role == "assistant":
        last_or_new_message(chat, role)["content"] += parts
    else:
        chat.append({"role": role, "content": parts})


def _read_thoughts(item: Json, where: str) -> str:
    """A reasoning item's text. Our own summaries are the whole thoughts."""
    parts = item.get("content") or item.get("summary") or []
    if not parts and item.get("encrypted_content"):
        raise RequestError(f"{where} has only another server's encrypted thoughts.", where)
    has_texts = isinstance(parts, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
    )
    if not has_texts:
        raise malformed(where, _ITEM_EXAMPLES["reasoning"])
    return "\n\n".join(part["text"] for part in parts)


def _read_parts(content: object, where: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of parts.", where)
    return [_read_part(part, f"{where}[{index}]") for index, part in enumerate(content)]


def _read_part(part: object, where: str) -> Json:
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return text_part(text)
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url), **rest} if not rest.get("file_id"):
            return image_part(url)
        case {"type": kind}:
            raise _unreadable(where, kind, _PART_EXAMPLES)
    raise malformed(where, _PART_EXAMPLES["input_text"])


def _unreadable(where: str, kind: Any, examples: dict[str, str]) -> RequestError:
    """The error for an item or a part that lacks a field, or whose type is not supported."""
    if isinstance(kind, str) and kind in examples:
        return malformed(where, examples[kind])
    supported = ", ".join(examples)
    return RequestError(f"{where} has the type {kind!r:.40}; {supported} are supported.", where)
