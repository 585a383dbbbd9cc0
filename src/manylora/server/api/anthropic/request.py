"""Turns a request of Anthropic's Messages API into a query, by way of a chat completion.

A `Query` is one prompt with its sampling parameters and its adapter.
"""

import uuid

import msgspec
from msgspec.structs import replace

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Chat, Query
from manylora.server.api.anthropic.messages import read_messages, read_tool
from manylora.server.api.anthropic.schema import BODY_FIELDS, CountTokensBody, MessagesToolChoice
from manylora.server.api.fields import read_struct
from manylora.server.api.via_chat.request import Json, function_tool, read_as_chat
from manylora.spec.errors import RequestError
from manylora.spec.options import ServerOptions


class MessagesCall(msgspec.Struct, frozen=True):
    """A request that has been read and checked. Its two lists are what `generating` takes."""

    body: CountTokensBody
    queries: list[Query]  # exactly one
    id: str  # the reply's
    ids: list[str]  # the one by which it can be aborted


def read_messages_call(
    fields: Json, kind: type[CountTokensBody], frontend: Frontend, options: ServerOptions
) -> MessagesCall:
    """Read the fields as a `MessagesBody`, or only as a `CountTokensBody`.

    `kind` says which. The first is for generating, and the second for counting a prompt's tokens.
    """
    body = read_struct(fields, kind, frontend, BODY_FIELDS)
    messages = read_messages(body.system, body.messages)
    translated = {
        "messages": messages,
        "continue_final_message": _is_prefilled(messages) or None,
        "tools": [read_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "response_format": _response_format(body),
        "chat_template_kwargs": _template_variables(body),
        "max_tokens": body.max_tokens,
    }
    reply_id = f"msg_{uuid.uuid4().hex}"
    call = read_as_chat(fields, translated, reply_id, frontend, options)
    [query] = call.queries
    return MessagesCall(body, [_with_thinking_budget(query, body)], reply_id, call.ids)


def _is_prefilled(messages: list[Json]) -> bool:
    """Whether the answer goes on with the last message, as it does with the assistant's text."""
    last = messages[-1]
    if last["role"] != "assistant":
        return False
    if "tool_calls" in last:
        raise RequestError("the last message has a tool_use without its tool_result.", "messages")
    if not last["content"]:
        raise RequestError("the last message is the assistant's, but has no text.", "messages")
    return True


def _tool_choice(choice: MessagesToolChoice) -> str | Json:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise RequestError("tool_choice needs the field name.", "tool_choice")
    return function_tool({"name": choice.name})


def _response_format(body: CountTokensBody) -> Json | None:
    if body.output_config.format and body.output_format:
        raise RequestError("give output_config.format or output_format, not both.", "output_format")
    form = body.output_config.format or body.output_format
    return None if form is None else {"type": "json_schema", "json_schema": {"schema": form.schema}}


def _template_variables(body: CountTokensBody) -> Json:
    """As in a chat completion, the request's `chat_template_kwargs` win."""
    variables: Json = {}
    if body.thinking is not None:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    if body.output_config.effort is not None:
        variables["reasoning_effort"] = body.output_config.effort
    return variables | body.chat_template_kwargs


def _with_thinking_budget(query: Query, body: CountTokensBody) -> Query:
    budget = body.thinking.budget_tokens if body.thinking else None
    if budget is None:
        return query
    if budget < 1:
        raise RequestError("thinking.budget_tokens must be at least 1.", "thinking")
    assert isinstance(query.prompt, Chat)
    return replace(query, prompt=replace(query.prompt, max_reasoning_tokens=budget))
