"""The fields of Anthropic's Messages API, with those of its beta.

A request may also have the chat fields that `via_chat` shares. Fields that are nowhere in this
file, such as `metadata`, `cache_control` and `service_tier`, do not change the answer.
"""

from typing import Any, Literal

import msgspec

from manylora.server.api.field_table import FieldTable
from manylora.server.api.via_chat.request import own_field_table

_EMPTY: tuple[Any, ...] = (False, "", [], {})
#: Coding agents send this with every request. It asks that nothing be removed from the messages.
_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}

#: Fields that are refused, each with the values at which it would change nothing.
BODY_FIELDS = own_field_table(
    {
        **dict.fromkeys(("container", "diagnostics", "mcp_servers", "fallbacks"), _EMPTY),
        **dict.fromkeys(("compaction", "thread", "task_budget"), ()),
        "context_management": ({}, {"edits": []}, _KEEP_ALL_THINKING),
        "resumption": ({"type": "disabled"},),
        "inference_geo": ("global",),
    }
)
#: The same for one message, one content block and one tool.
MESSAGE_FIELDS: FieldTable = {"clear_at": ("never",), "output_config": _EMPTY}
BLOCK_FIELDS: FieldTable = {
    "transformations": ({}, {"oversized_image": "downsize"}),
    "caller": ({"type": "direct"},),
    "status": ("completed", "failed"),
    "toolset_name": _EMPTY,
}
TOOL_FIELDS: FieldTable = {"allowed_callers": (["direct"],), "defer_loading": _EMPTY}


class MessagesToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None  # for the type "tool"
    disable_parallel_tool_use: bool = False


class Thinking(msgspec.Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(msgspec.Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct, frozen=True):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(msgspec.Struct, kw_only=True):
    """What goes into the prompt."""

    model: str = ""
    messages: list[dict[str, Any]]
    system: str | list[Any] = ""
    tools: list[dict[str, Any]] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking | None = None  # None leaves it to the chat template
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: int | None = None  # it does not change the count


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] = []
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stream: bool = False
