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
_ROLES = ("system", "developer", "user", "assistant", "tool")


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

    def plain_messages(self, short_ids: bool = False) -> list[dict[str, Any]]:
        """The messages as text templates expect them: contents are strings, arguments objects.

        Mistral's templates need `short_ids`: every call's id is nine letters and digits.
        """
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise RequestError("messages must be a list of at least one message.", "messages")
        if (count := len(self.messages)) > MAX_MESSAGES:
            raise RequestError(f"{count} messages are over the limit, {MAX_MESSAGES}.", "messages")
        return [_plain(m, f"messages[{i}]", short_ids) for i, m in enumerate(self.messages)]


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


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} is not valid Unicode: character {error.start} is a lone surrogate.", param
        ) from None


def _plain(message: object, where: str, short_ids: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role and content.", "messages")
    role, content = message["role"], message.get("content")
    # A model may have roles of its own, but many templates drop a misspelt one without a word.
    meant = unicodedata.normalize("NFKC", role[:40]).strip(" .").lower()
    if meant in _ROLES and role != meant:
        raise RequestError(f"{where}.role is {role!r:.40}; write {meant!r}.", "messages")
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part, where) for part in content)
    elif content is None and role == "assistant":  # a turn of tool calls only
        content = ""
    elif not isinstance(content, str):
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


def _part_text(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            problem = f"has a part of type {kind!r:.40}; only text is supported"
        case _:
            problem = 'has a part that is not like {"type": "text", "text": "..."}'
    raise RequestError(f"{where}.content {problem}.", "messages")
