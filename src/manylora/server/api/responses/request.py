"""Turns a request of the Responses API into a query, by way of a chat completion.

A `Query` is one prompt with its sampling parameters and its adapter. An *item* is a message, a run
of reasoning, a function call or a function's output. The *conversation* is the items of the stored
response that the request continues, followed by those of its input.
"""

import re
import uuid
from collections.abc import Callable, Iterator

import msgspec

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import MAX_MESSAGES, Query
from manylora.server.api.fields import read_struct
from manylora.server.api.responses.items import read_items, read_tool, read_tool_choice
from manylora.server.api.responses.schema import BODY_FIELDS, ResponsesBody, TextFormat
from manylora.server.api.responses.store import StoredResponse, not_stored
from manylora.server.api.via_chat.request import Json, read_as_chat
from manylora.spec.errors import RequestError
from manylora.spec.options import ServerOptions

#: Gives the client's stored response with an id, if there is one.
FindResponse = Callable[[str], StoredResponse | None]
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")


class ResponsesCall(msgspec.Struct, frozen=True):
    """A request that has been read and checked."""

    body: ResponsesBody
    queries: list[Query]  # exactly one
    id: str  # the response's
    ids: list[str]  # the one by which it can be aborted
    conversation: tuple[bytes, ...]  # each item as JSON

    def item_id(self, prefix: str, index: int) -> str:
        """An output item's id. It names its place in the store, for a later `item_reference`."""
        return f"{prefix}_{self.id.removeprefix('resp_')}_{index}"


def read_responses_call(
    fields: Json, find_response: FindResponse, frontend: Frontend, options: ServerOptions
) -> ResponsesCall:
    """Check a request's JSON body, `fields`, and read it as the chat completion that it means."""
    body = read_struct(fields, ResponsesBody, frontend, BODY_FIELDS)
    if body.summary == "concise":
        raise RequestError(
            'reasoning.summary cannot be concise; with "auto" it holds the whole thoughts.',
            "reasoning.summary",
        )
    conversation = _conversation(body, find_response, frontend.quotas.max_body_size)
    items = ((where, msgspec.json.decode(item)) for where, item in conversation)
    messages = read_items(body.instructions, items)
    if not messages:
        raise RequestError("input must be a string or a list of at least one item.", "input")
    translated = {
        "messages": messages,
        "tools": [read_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)],
        "tool_choice": read_tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": _response_format(body.text.format),
        "reasoning_effort": body.reasoning.effort,
        "max_tokens": body.max_output_tokens,
        "logprobs": body.wants_logprobs,
        "top_logprobs": body.top_logprobs,
    }
    response_id = f"resp_{uuid.uuid4().hex}"
    call = read_as_chat(fields, translated, response_id, frontend, options)
    stored_items = tuple(item for _, item in conversation)
    return ResponsesCall(body, call.queries, response_id, call.ids, stored_items)


def _conversation(
    body: ResponsesBody, find_response: FindResponse, max_bytes: int
) -> list[tuple[str, bytes]]:
    """Each item as JSON, after the name that errors give it.

    What comes from the store counts towards the limits of a body, as if the client had sent it.
    """
    conversation = []
    size = 0
    for where, item in _labelled_items(body, find_response):
        conversation.append((where, item))
        size += len(item)
        if len(conversation) > MAX_MESSAGES:
            raise RequestError(f"the conversation has more than {MAX_MESSAGES} items.", "input")
        if size > max_bytes:
            raise RequestError(
                f"the conversation has more than {max_bytes} bytes (--max-body-size).", "input"
            )
    return conversation


def _labelled_items(
    body: ResponsesBody, find_response: FindResponse
) -> Iterator[tuple[str, bytes]]:
    if body.previous_response_id:
        previous = find_response(body.previous_response_id)
        if previous is None:
            raise not_stored("previous response", body.previous_response_id)
        for item in previous.conversation + previous.output:
            yield "previous_response_id", item
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, entry in enumerate(given):
        if _is_reference(entry):
            yield f"input[{index}]", _referenced_item(entry["id"], find_response)
        else:
            yield f"input[{index}]", msgspec.json.encode(entry)


def _is_reference(item: object) -> bool:
    """Whether an item of the input only points to a stored output item, by its id.

    Both a reference and a message may come without a type, so an id alone counts as a reference.
    """
    match item:
        case {"id": str(), **rest}:
            has_only_id = all(value is None for value in rest.values())
            return has_only_id or rest.get("type") == "item_reference"
    return False


def _referenced_item(item_id: str, find_response: FindResponse) -> bytes:
    place = _ITEM_ID.fullmatch(item_id)
    if place is not None:
        response = find_response(f"resp_{place[1]}")
        index = int(place[2])
        if response is not None and index < len(response.output):
            return response.output[index]
    raise not_stored("item", item_id)


def _response_format(form: TextFormat) -> Json | None:
    if form.type == "text":
        return None
    if form.type == "json_object":
        return {"type": "json_object"}
    if form.schema is None:
        raise RequestError("text.format needs the field schema.", "text.format")
    return {"type": "json_schema", "json_schema": {"schema": form.schema}}
