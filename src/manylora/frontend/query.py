"""`Query`, the one request type that every HTTP API and `LLM` translate into, and `Chat`.

A *mix* is several adapters applied to one request at once, each with a weight.
"""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import msgspec

from manylora.frontend.text.chat_messages import (
    Message,
    Tool,
    Visual,
    normalize_message,
    normalize_tool,
    read_content,
)
from manylora.spec.errors import RequestError
from manylora.spec.messages import MAX_MIX
from manylora.spec.sampling import Sampling

MAX_MESSAGES = 10_000
MAX_TOOLS = 2048
MAX_SALT_CHARS = 1024
MAX_WEIGHT = 100  # of an adapter in a mix, positive or negative
NO_NEW_TOKENS = Sampling(max_tokens=0)
#: What a query wants in place of tokens. The first four are vLLM's. "any_classify" is either way of
#: classifying, and "score" is the one output of a classifier for a pair of texts.
Task = Literal["embed", "token_embed", "classify", "token_classify", "any_classify", "score"]


class Chat(msgspec.Struct, frozen=True):
    """A conversation as the client sent it, still to go through the model's chat template.

    Nothing is checked until one of the methods reads it.
    """

    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = {}  # for the template: `chat_template_kwargs`
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's form
    tool_choice: Literal["none", "auto", "required"] = "auto"
    callable_tools: Sequence[str] | None = None  # the names that the answer may call, if not all
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True  # if not, reasoning and its markers stay in the answer's text
    max_reasoning_tokens: int | None = None  # an answer that reasons for longer is cut off there

    def normalized_messages(self) -> list[Message]:
        """Return checked copies of the messages, in the form that `chat_messages.py` defines."""
        return [normalize_message(message, where) for where, message in self._labelled_messages()]

    def normalized_tools(self) -> list[Tool]:
        count = len(self.tools)
        if count > MAX_TOOLS:
            raise RequestError(f"{count} tools are over the limit, {MAX_TOOLS}.", "tools")
        return [normalize_tool(tool, f"tools[{i}]") for i, tool in enumerate(self.tools)]

    def functions(self) -> dict[str, dict[str, Any]]:
        """Return the definitions of the functions that the answer may call, by name."""
        listed = {tool["function"]["name"]: tool["function"] for tool in self.normalized_tools()}
        if self.callable_tools is None:
            return listed
        for name in self.callable_tools:
            if name not in listed:
                raise RequestError(f"{name!r:.300} is not among the tools.", "tool_choice")
        return {name: listed[name] for name in self.callable_tools}

    def visuals(self) -> list[Visual]:
        """Return the images and videos of all messages, in order."""
        visuals = []
        for where, message in self._labelled_messages():
            visuals += [part for part in read_content(message, where) if isinstance(part, Visual)]
        return visuals

    def last_text(self) -> str:
        """Return the text of the last message, for an answer that continues that message."""
        parts = read_content(self.messages[-1], "the last message")
        return "\n".join(part for part in parts if isinstance(part, str))

    def checked_messages(self) -> list[Any]:
        """Return the messages as they were given, if they are a list of the right length.

        An embedding's or a classifier's instruction is put before them as a system message.
        """
        return [message for _, message in self._labelled_messages()]

    def _labelled_messages(self) -> list[tuple[str, object]]:
        """Check the number of messages, and pair each with the name that errors give it."""
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise RequestError("messages must be a list of at least one message.", "messages")
        count = len(self.messages)
        if count > MAX_MESSAGES:
            raise RequestError(f"{count} messages are over the limit, {MAX_MESSAGES}.", "messages")
        return [(f"messages[{i}]", message) for i, message in enumerate(self.messages)]


class PoolingOptions(msgspec.Struct, frozen=True):
    """What a query asks for in place of tokens: an embedding, or a classifier's result."""

    task: Task | None = None  # None: what its adapter is for
    prompt_name: str | None = None  # of a text that sentence-transformers puts before the input
    dimensions: int | None = None  # how many of an embedding's first values are kept
    # Whether a classifier gives probabilities, and an embedding is normalized. With None, a
    # classifier does, and an embedding follows its model's or adapter's own setting.
    use_activation: bool | None = None
    second_text: str | None = None  # for a classifier that reads a pair; the prompt is the first

    def __post_init__(self) -> None:
        dimensions = self.dimensions
        if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
            raise RequestError("dimensions must be a whole number of at least 1.", "dimensions")
        if not isinstance(self.prompt_name, str | None):
            raise RequestError("prompt_name must be a string.", "prompt_name")
        if not isinstance(self.use_activation, bool | None):
            raise RequestError("use_activation and normalize must be true or false.")


class Query(msgspec.Struct, frozen=True):
    """One prompt, which gives `sampling.n` sequences."""

    prompt: str | list[int] | Chat
    sampling: Sampling
    adapter: str | dict[str, float] | None = None  # a name, a mix, or None for the base model
    cache_salt: str | None = None
    extra_key: str | None = None  # SGLang's, which divides the prefix cache as the salt does
    add_special_tokens: bool | None = None  # None: yes for text, no for a chat
    priority: int = 0  # lower values start first
    truncate: int | None = None  # keep this many of the prompt's tokens; -1: what fits
    truncate_side: Literal["left", "right"] = "left"  # the side that is cut off
    must_fit: bool = False  # refuse a `max_tokens` that overruns the context, and do not shorten it
    visuals: Sequence[Visual] = ()  # for the placeholders in a text; a chat's are in its messages
    pooling: PoolingOptions | None = None  # if set, `sampling` is `NO_NEW_TOKENS`

    def __post_init__(self) -> None:
        if self.truncate is not None and self.truncate < 1 and self.truncate != -1:
            raise RequestError(
                "a prompt can be truncated to 1 or more tokens, or with -1 to what fits.",
                "truncate_prompt_tokens",
            )
        salt = self.cache_salt
        if self.extra_key:  # the two share one limit
            salt = (salt or "") + self.extra_key
        if salt is not None:
            if not isinstance(salt, str) or not 0 < len(salt) <= MAX_SALT_CHARS:
                raise RequestError(
                    f"cache_salt must be a string of 1 to {MAX_SALT_CHARS} characters.",
                    "cache_salt",
                )
            check_unicode(salt, "cache_salt")

    @property
    def joint_salt(self) -> str | None:
        """`cache_salt` and `extra_key` as one string, which no other pair of them gives."""
        if not self.cache_salt and not self.extra_key:
            return None
        salt = self.cache_salt or ""
        # The length keeps ("ab", "c") apart from ("a", "bc"). A salt alone gets it too, or it
        # could spell what a pair gives.
        return f"{len(salt)}:{salt}{self.extra_key or ''}"

    @property
    def names(self) -> list[str]:
        """The names of the adapters that the query asks for."""
        if isinstance(self.adapter, str):
            return [self.adapter]
        return list(self.adapter or ())


def read_mix(given: Mapping[Any, Any]) -> dict[str, float]:
    """Return a checked copy of a mix: adapters' names, and the weight that each is applied with."""
    if len(given) > MAX_MIX:
        raise RequestError(f"a mix has at most {MAX_MIX} adapters, not {len(given)}.", "adapters")
    for name, weight in given.items():
        is_number = isinstance(weight, Real) and not isinstance(weight, bool)
        in_range = is_number and abs(weight) <= MAX_WEIGHT  # false for NaN too
        if not isinstance(name, str) or not in_range:
            raise RequestError(
                f"a mix maps names to weights from -{MAX_WEIGHT} to {MAX_WEIGHT}, not "
                f"{name!r:.300} to {weight!r:.40}.",
                "adapters",
            )
    return {name: float(weight) for name, weight in given.items()}


def for_each(value: Any, count: int, name: str) -> Sequence[Any]:
    """Return a value for each of `count` prompts, given one for all or a list with one for each."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries, but there are {count} prompts.", name)
    return value


def check_unicode(text: str, param: str) -> None:
    """Refuse a lone surrogate, which JSON can carry but UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} is not valid Unicode: character {error.start} is a lone surrogate.", param
        ) from None
