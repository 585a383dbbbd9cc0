"""Checks a chat's messages and tools, and brings their many spellings into one form.

In a *normalized* message no field is null, and `content` is a list of parts: `{"type": "text",
"text": ...}`, `{"type": "image"}` or `{"type": "video"}`. If it has `tool_calls`, the list is not
empty, and each call has a `type` and a `function` with a `name` and `arguments`.
"""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from manylora.spec.errors import RequestError

Message = dict[str, Any]
Tool = dict[str, Any]

DEFAULT_FPS = 2.0  # of a video that gives none
_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
# Clients and templates use all of these names for an assistant's reasoning. Those that a message
# lacks get the value of the first one that it has.
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Visual(msgspec.Struct, frozen=True):
    """An image, or a video if it has `fps`."""

    where: str  # its place in the request, for errors
    frames: Sequence[Any]  # URLs, files' bytes or Pillow's images
    fps: float | None = None


class Conversation(msgspec.Struct, frozen=True):
    """Normalized messages, and the tools that they come with."""

    messages: list[Message]
    tools: list[Tool] = []

    def has_role(self, role: str) -> bool:
        return any(message["role"] == role for message in self.messages)


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    """Join the text parts of a normalized message."""
    return "\n".join(part["text"] for part in message["content"] if part["type"] == "text")


def arguments_as_text(arguments: Any) -> str:
    """Return a call's arguments as JSON text. Text stays as the client wrote it."""
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False)


def arguments_as_object(arguments: Any) -> Any:
    """Return a call's arguments parsed, or as they are if they are no valid JSON."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return msgspec.json.decode(arguments)
    except (ValueError, RecursionError):
        # What a model wrote may be cut off, and that must not end the conversation for good.
        return arguments


def with_text_as_reasoning(message: Message) -> Message:
    """Return a copy of a normalized message whose text has moved to the end of its reasoning.

    This is for templates that refuse or misplace text beside tool calls (gpt-oss, Gemma 4).
    """
    text = text_of(message)
    if not text:
        return message
    earlier = message.get("reasoning")
    reasoning = f"{earlier}\n\n{text}" if earlier else text
    return message | dict.fromkeys(_REASONING_FIELDS, reasoning) | {"content": [text_part("")]}


def normalize_message(message: Any, where: str) -> Message:
    """Return a normalized copy of a message. `where` names the message in errors."""
    parts = read_content(message, where)
    normalized = _without_nulls(message)
    normalized["content"] = [_placeholder_or_text(part) for part in parts]

    # An empty list is left out, because templates would take it for a call.
    calls = normalized.pop("tool_calls", None) or []
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where}.tool_calls must be a list.", "messages")
    older_call = normalized.get("function_call")  # OpenAI's field from before `tool_calls`
    if older_call and not calls:
        calls = [{"function": older_call}]
    if calls:
        normalized["tool_calls"] = [_normalize_call(call, where) for call in calls]

    reasonings = [normalized[field] for field in _REASONING_FIELDS if field in normalized]
    if reasonings:
        normalized = dict.fromkeys(_REASONING_FIELDS, reasonings[0]) | normalized
    return normalized


def read_content(message: Any, where: str) -> list[str | Visual]:
    """Check a message's role and content, and return the content as texts and visuals."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role and content.", "messages")
    role = message["role"]
    _check_spelling(role, where)
    if message.get("audio"):
        raise RequestError(f"{where} has audio, which is not supported.", "messages")

    content = message.get("content")
    refusal = message.get("refusal")
    if not content and role == "assistant" and isinstance(refusal, str):
        return [refusal]
    if isinstance(content, str):
        return [content]
    if isinstance(content, list | tuple):
        return [_read_part(part, f"{where}.content[{i}]") for i, part in enumerate(content)]
    if content is None and role in ("assistant", "function"):  # only calls, or an empty result
        return [""]
    raise RequestError(f"{where}.content must be a string or a list of parts.", "messages")


def normalize_tool(tool: object, where: str) -> Tool:
    """Return a checked copy of a tool's definition, in OpenAI's form and without nulls."""
    match tool:
        case {"function": {"name": str(name), **rest} as function, **others}:
            is_function = others.get("type") in ("function", None)
            if name and is_function and isinstance(rest.get("parameters"), dict | None):
                return {"type": "function", "function": _without_nulls(function)}
    raise RequestError(
        f'{where} must be like {{"type": "function", "function": {{"name": "...", '
        '"parameters": {...}}}.',
        "tools",
    )


def _check_spelling(role: str, where: str) -> None:
    """Refuse a role like "User". Other roles pass, since a model may be trained on more."""
    meant = unicodedata.normalize("NFKC", role[:40]).strip(" .").lower()
    if meant in _STANDARD_ROLES and role != meant:
        raise RequestError(f"{where}.role is {role!r:.40}; write {meant!r}.", "messages")


def _normalize_call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(), **rest} as function}:
            normalized = _without_nulls(call)
            normalized.setdefault("type", "function")
            normalized["function"] = {**function, "arguments": rest.get("arguments") or {}}
            return normalized
    raise RequestError(f"each of {where}.tool_calls needs function.name.", "messages")


def _without_nulls(fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _read_part(part: object, where: str) -> str | Visual:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case (
            {"type": "image_url", "image_url": {"url": source} | source}
            | {"type": "image", "image": source}
            | {"type": "image", "url": source}
        ):
            return Visual(where, [source])
        case {"type": "video", "video": [_, *_] as frames, **rest}:
            fps = DEFAULT_FPS if rest.get("fps") is None else rest["fps"]
            if isinstance(fps, int | float) and 0.01 <= fps <= 1000:
                return Visual(where, frames, fps)
            problem = "has an fps that is not a number from 0.01 to 1000"
        case {"type": "video" | "video_url"}:
            problem = 'must list its frames, like {"type": "video", "video": ["data:...", ...]}'
        case {"type": "image" | "image_url"}:
            problem = 'is not like {"type": "image_url", "image_url": {"url": "data:..."}}'
        case {"type": str(kind)} if kind != "text":
            problem = f"has the type {kind!r:.40}; text, image_url and video are supported"
        case _:
            problem = 'is not like {"type": "text", "text": "..."}'
    raise RequestError(f"{where} {problem}.", "messages")


def _placeholder_or_text(part: str | Visual) -> dict[str, str]:
    """A template sees only that there is an image or a video, never its source."""
    if isinstance(part, str):
        return text_part(part)
    return {"type": "video" if part.fps else "image"}
