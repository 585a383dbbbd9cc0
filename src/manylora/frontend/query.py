"""The one request type that every dialect, and `LLM`, translates into."""

import hashlib
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, Literal

import msgspec

from manylora.spec.errors import RequestError
from manylora.spec.messages import MAX_MIX
from manylora.spec.sampling import Sampling

MAX_MESSAGES = 10_000
MAX_TOOLS = 2048
MAX_SALT_CHARS = 1024
MAX_WEIGHT = 100
FPS = 2.0  # of a video that does not say
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Visual(msgspec.Struct, frozen=True):
    """A picture, or with `fps` a video."""

    where: str  # in the request
    frames: Sequence[Any]  # URLs, files' bytes or Pillow's images
    fps: float | None = None


class Chat(msgspec.Struct, frozen=True):
    """A conversation, still to go through the model's chat template."""

    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = {}
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's form
    tool_choice: Literal["none", "auto", "required"] = "auto"
    callable_tools: Sequence[str] | None = None  # the names that it may call, if not all
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True

    def plain_tools(self) -> list[dict[str, Any]]:
        if (count := len(self.tools)) > MAX_TOOLS:
            raise RequestError(f"{count} tools are over the limit, {MAX_TOOLS}.", "tools")
        return [_plain_tool(tool, f"tools[{i}]") for i, tool in enumerate(self.tools)]

    def functions(self) -> dict[str, dict[str, Any]]:
        """Those that the answer may call, by name."""
        listed = {tool["function"]["name"]: tool["function"] for tool in self.plain_tools()}
        names = listed if self.callable_tools is None else self.callable_tools
        if unknown := [name for name in names if name not in listed]:
            raise RequestError(f"{unknown[0]!r:.300} is not among the tools.", "tool_choice")
        return {name: listed[name] for name in names}

    def plain_messages(self, short_ids: bool = False, parts: bool = False) -> list[dict[str, Any]]:
        """The messages as templates expect them: contents are strings, arguments objects.

        A content with images is a list of parts, as with `parts` every one is. Mistral's templates
        need `short_ids`: every call's id is nine letters and digits.
        """
        plain = [_plain(message, where, short_ids) for where, message in self._numbered()]
        for message in plain:
            content = message["content"]
            if parts or any(isinstance(part, Visual) for part in content):
                message["content"] = [*map(_template_part, content)]
            else:
                message["content"] = "\n".join(content)
        return plain

    def visuals(self) -> list[Visual]:
        contents = (_plain(message, where)["content"] for where, message in self._numbered())
        return [part for content in contents for part in content if isinstance(part, Visual)]

    def last_text(self) -> str:
        content = _plain(self.messages[-1], "the last message")["content"]
        return "\n".join(part for part in content if isinstance(part, str))

    def _numbered(self) -> list[tuple[str, object]]:
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise RequestError("messages must be a list of at least one message.", "messages")
        if (count := len(self.messages)) > MAX_MESSAGES:
            raise RequestError(f"{count} messages are over the limit, {MAX_MESSAGES}.", "messages")
        return [(f"messages[{i}]", message) for i, message in enumerate(self.messages)]


class Query(msgspec.Struct, frozen=True):
    """One prompt, which gives `sampling.n` sequences."""

    prompt: str | list[int] | Chat
    sampling: Sampling
    adapter: str | dict[str, float] | None = None  # a name, a mix, or None for the base model
    cache_salt: str | None = None
    add_special_tokens: bool | None = None  # None: yes for text, no for a chat
    priority: int = 0  # lower values start first
    truncate: int | None = None  # keep this many of the prompt's tokens; -1: what fits
    truncate_side: Literal["left", "right"] = "left"  # the side that is cut off
    must_fit: bool = False  # refuse a `max_tokens` that overruns the context, and do not shorten it
    visuals: Sequence[Visual] = ()  # for the placeholders in a text; a chat has its own

    def __post_init__(self) -> None:
        if self.truncate is not None and self.truncate < 1 and self.truncate != -1:
            raise RequestError(
                "a prompt can be truncated to 1 or more tokens, or with -1 to what fits.",
                "truncate_prompt_tokens",
            )
        if (salt := self.cache_salt) is not None:
            if not isinstance(salt, str) or not 0 < len(salt) <= MAX_SALT_CHARS:
                raise RequestError(
                    f"cache_salt must be a string of 1 to {MAX_SALT_CHARS} characters.",
                    "cache_salt",
                )
            check_unicode(salt, "cache_salt")

    @property
    def names(self) -> list[str]:
        """Of the adapters that it asks for."""
        return [self.adapter] if isinstance(self.adapter, str) else list(self.adapter or ())


def read_mix(given: Mapping[Any, Any]) -> dict[str, float]:
    """A checked copy of names and their weights."""
    if len(given) > MAX_MIX:
        raise RequestError(f"a mix has at most {MAX_MIX} adapters, not {len(given)}.", "adapters")
    for name, weight in given.items():
        number = isinstance(weight, Real) and not isinstance(weight, bool)
        if not isinstance(name, str) or not number or not abs(weight) <= MAX_WEIGHT:
            raise RequestError(
                f"a mix maps names to weights from -{MAX_WEIGHT} to {MAX_WEIGHT}, not "
                f"{name!r:.300} to {weight!r:.40}.",
                "adapters",
            )
    return {name: float(weight) for name, weight in given.items()}


def for_each(value: Any, count: int, name: str) -> Sequence[Any]:
    """From one value for all prompts, or a list with one for each."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries, but there are {count} prompts.", name)
    return value


def joint_salt(salt: str | None, extra_key: str | None) -> str | None:
    """Two fields divide the cache. The length keeps their border apart."""
    return f"{len(salt or '')}:{salt or ''}{extra_key}" if extra_key else salt


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} is not valid Unicode: character {error.start} is a lone surrogate.", param
        ) from None


def _plain(message: object, where: str, short_ids: bool = False) -> dict[str, Any]:
    """Its content is a list of texts and visuals."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role and content.", "messages")
    role, content = message["role"], message.get("content")
    # A model may have roles of its own, but many templates drop a misspelt one without a word.
    meant = unicodedata.normalize("NFKC", role[:40]).strip(" .").lower()
    if meant in _ROLES and role != meant:
        raise RequestError(f"{where}.role is {role!r:.40}; write {meant!r}.", "messages")
    if isinstance(content, list | tuple):
        content = [_part(part, f"{where}.content[{i}]") for i, part in enumerate(content)]
    elif content is None and role == "assistant":  # a turn of tool calls only
        content = [""]
    elif isinstance(content, str):
        content = [content]
    else:
        raise RequestError(f"{where}.content must be a string or a list of parts.", "messages")
    plain = _without_nulls(message) | {"content": content}
    if calls := plain.pop("tool_calls", None):  # templates take an empty list for a call
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.", "messages")
        plain["tool_calls"] = [_plain_call(call, where, short_ids) for call in calls]
    if short_ids and "tool_call_id" in plain:
        plain["tool_call_id"] = _short(plain["tool_call_id"])
    return plain


def _plain_call(call: object, where: str, short_ids: bool) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(), **rest} as function}:
            arguments = rest.get("arguments") or {}
        case _:
            raise RequestError(f"each of {where}.tool_calls needs function.name.", "messages")
    if isinstance(arguments, str):
        # What a model wrote may be cut off, and must not end the conversation for good.
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    plain = _without_nulls(call) | {"function": {**function, "arguments": arguments}}
    return plain | {"id": _short(plain.get("id"))} if short_ids else plain


def _plain_tool(tool: object, where: str) -> dict[str, Any]:
    match tool:
        case {"function": {"name": str(name), **rest} as function, **others} if (
            name
            and others.get("type") in ("function", None)
            and isinstance(rest.get("parameters"), dict | None)
        ):
            return {"type": "function", "function": _without_nulls(function)}
    raise RequestError(
        f'{where} must be like {{"type": "function", "function": {{"name": "...", '
        '"parameters": {...}}}.',
        "tools",
    )


def _without_nulls(fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _short(call_id: object) -> str:
    if isinstance(call_id, str) and len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def _part(part: object, where: str) -> str | Visual:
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
            fps = FPS if rest.get("fps") is None else rest["fps"]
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


def _template_part(part: str | Visual) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "video" if part.fps else "image"}
