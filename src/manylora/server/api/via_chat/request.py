"""Reads a request of another API by translating it into the fields of a chat completion.

The chat dialect then checks those, applies the server's defaults and makes the `Query`, which is a
prompt with its sampling parameters and its adapter. So equal conversations get equal answers.

A *shared* field means the same in every such API, and goes to the chat dialect as it is. An API's
*own* fields are declared in its struct and translated by its module.
"""

from collections.abc import Mapping
from typing import Any

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Chat, Query
from manylora.server.api.field_table import GENERATION_FIELDS, SYNONYMS, FieldTable
from manylora.server.api.openai.request import OpenAICall, read_call
from manylora.server.api.openai.schema import ChatBody
from manylora.server.model_names import resolve
from manylora.spec.errors import RequestError
from manylora.spec.options import ServerOptions

Json = dict[str, Any]

# Left out are the fields whose result only a chat completion has a place for, such as `n`.
_SHARED_NAMES = {
    *("model", "adapter_id", "lora_path", "adapters"),
    *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias"),
    *("allowed_token_ids", "bad_words"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("min_tokens", "stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output"),
    *("structured_outputs", "skip_special_tokens", "add_special_tokens"),
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
    *("truncate_prompt_tokens", "truncation_side", "cache_salt", "extra_key"),
    *("priority", "rid", "request_id"),
}
SHARED_FIELDS = _SHARED_NAMES.union(*(group for group in SYNONYMS if _SHARED_NAMES & set(group)))


def own_field_table(refused: FieldTable) -> FieldTable:
    """The table with which `read_struct` reads an API's own fields. It lets the shared ones pass.

    `refused` has the API's fields that cannot be honoured, each with its harmless values.
    """
    table = {
        name: values for name, values in GENERATION_FIELDS.items() if name not in SHARED_FIELDS
    }
    # Reasoning is always a block of its own in these APIs.
    return table | {"separate_reasoning": (True,), "include_reasoning": (True,)} | refused


def read_as_chat(
    fields: Mapping[str, Any],
    translated: Json,
    reply_id: str,
    frontend: Frontend,
    options: ServerOptions,
) -> OpenAICall:
    """Read a request's shared `fields` together with the chat fields that its own ones became.

    The request can be aborted by `reply_id`, unless the client has given it an id.
    """
    shared = {name: fields[name] for name in SHARED_FIELDS & fields.keys()}
    given = {name: value for name, value in translated.items() if value is not None}
    # These APIs' replies have no place for routed experts, even with --return-routed-experts.
    defaults = {"request_id": reply_id, "return_routed_experts": False}
    return read_call(defaults | shared | given, ChatBody, frontend, options)


async def count_prompt_tokens(query: Query, frontend: Frontend) -> int:
    """The length of a query's prompt before any truncation. It may exceed the context."""
    assert isinstance(query.prompt, Chat)
    adapter = query.adapter
    if isinstance(adapter, dict):
        # Several adapters at once use the base's tokenizer, but an unknown one is still a 404.
        for member in adapter:
            resolve("", member, frontend.names, frontend.adapters)
        adapter = None
    tokens = await frontend.tokenize(query.prompt, adapter, query.add_special_tokens)
    return len(tokens.ids)


def last_or_new_message(messages: list[Json], role: str) -> Json:
    """The chat's last message if it has this role. Otherwise add an empty one, and return that."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    return messages[-1]


def add_reasoning(messages: list[Json], text: str) -> None:
    """Add thoughts to the assistant's turn."""
    if text:
        message = last_or_new_message(messages, "assistant")
        earlier = message.get("reasoning")
        message["reasoning"] = f"{earlier}\n\n{text}" if earlier else text


def add_call(messages: list[Json], call_id: str, name: str, arguments: str | Json) -> None:
    """Add a tool call to the assistant's turn."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    last_or_new_message(messages, "assistant").setdefault("tool_calls", []).append(call)


def with_plain_contents(messages: list[Json]) -> list[Json]:
    """The messages with an empty text where they have no part: templates index the first one."""
    return [message | {"content": message["content"] or ""} for message in messages]


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(function: Json) -> Json:
    """A chat's tool, from a function's name, description, parameters and strictness."""
    return {"type": "function", "function": function}


def malformed(where: str, example: str) -> RequestError:
    """The error for a part of a request, such as `input[2]`, that lacks what it needs."""
    return RequestError(f"{where} must be like {example}.", where)
