"""The fields of OpenAI's Responses API.

A request may also have the chat fields that `via_chat` shares. Fields that are nowhere in this
file, such as `service_tier` and `prompt_cache_key`, do not change the answer.
"""

from typing import Any, Literal

import msgspec

from manylora.server.api.field_table import FieldTable
from manylora.server.api.via_chat.request import own_field_table

_EMPTY: tuple[Any, ...] = (False, "", [], {})

#: Fields that are refused, at any depth, each with the values at which it would change nothing.
BODY_FIELDS = own_field_table(
    {
        **dict.fromkeys(("background", "conversation", "context_management"), _EMPTY),
        **dict.fromkeys(("personality", "storage_routing", "experimental"), _EMPTY),
        **dict.fromkeys(("prewarm", "comparison_response_id"), _EMPTY),
        "background_options": ({}, {"completion_window": "soonest"}),
        "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
        "truncation": ("disabled",),
        "context": ("auto",),
        "mode": ("standard",),
    }
)
#: The same for one item of the input, and for one tool.
ITEM_FIELDS: FieldTable = {"namespace": _EMPTY, "async": _EMPTY, "caller": ({"type": "direct"},)}
TOOL_FIELDS: FieldTable = {
    "allowed_callers": (["direct"],),
    **dict.fromkeys(("defer_loading", "async", "output_schema"), _EMPTY),
}

LOGPROBS = "message.output_text.logprobs"  # in `include`
Summary = Literal["auto", "concise", "detailed"] | None


class Reasoning(msgspec.Struct, frozen=True):
    effort: str | None = None
    summary: Summary = None
    generate_summary: Summary = None  # the older name of `summary`


class TextFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    # The reply only repeats these. A schema is always enforced.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextConfig(msgspec.Struct, frozen=True):
    format: TextFormat = TextFormat("text")


class PromptCacheOptions(msgspec.Struct, frozen=True):
    """Every prefix is cached. This is declared so that `BODY_FIELDS` applies inside it."""

    mode: str | None = None


class ResponsesBody(msgspec.Struct, kw_only=True):
    model: str = ""
    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None  # None: if the server stores responses
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    include: list[str] = []  # only `LOGPROBS` adds anything: the rest is about hosted tools
    top_logprobs: int = 0
    stream: bool = False
    prompt_cache_options: PromptCacheOptions | None = None
    # The reply only repeats these.
    metadata: dict[str, str] = {}
    user: str | None = None
    max_tool_calls: int | None = None  # it counts calls of hosted tools, and there are none

    @property
    def summary(self) -> Summary:
        return self.reasoning.summary or self.reasoning.generate_summary

    @property
    def wants_logprobs(self) -> bool:
        return LOGPROBS in self.include or self.top_logprobs != 0
