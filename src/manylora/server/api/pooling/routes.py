"""`/v1/embeddings`, `/classify` and `/pooling`, and the table of all pooling routes.

A `PooledChoice` is one input's finished sequence. Replies make their lists of numbers one at a
time, while they are written.
"""

import base64
from typing import Any, TypeGuard

import numpy as np
from aiohttp import web

from manylora.frontend.pooling.vectors import PooledChoice
from manylora.frontend.query import Chat, PoolingOptions, Task
from manylora.server.api.openai.chat import read_chat
from manylora.server.api.openai.schema import ChatBody
from manylora.server.api.pooling.calls import PoolingCall
from manylora.server.api.pooling.schema import (
    AnyTaskBody,
    ClassifyBody,
    EmbeddingBody,
    RerankBody,
    ScoreBody,
)
from manylora.server.api.pooling.scoring import rerank, score
from manylora.server.http import send_json
from manylora.server.routes import Route
from manylora.spec.errors import RequestError

MAX_TOTAL_MESSAGES = 2**14  # in all conversations of one request
_BYTE_ORDERS = {"native": "=", "little": "<", "big": ">"}
_NUMBER_TYPES = {"float32": "f4", "float16": "f2"}


async def _embeddings(request: web.Request) -> web.StreamResponse:
    call = await PoolingCall.read(request, EmbeddingBody, "embd")
    choices = await _pool(call, "embed", call.body.dimensions)
    data = (
        {"index": choice.index, "object": "embedding", "embedding": _encoded(choice, call.body)}
        for choice in choices
    )
    return await send_json(request, call.reply(choices) | {"data": data})


async def _classify(request: web.Request) -> web.StreamResponse:
    call = await PoolingCall.read(request, ClassifyBody, "classify")
    choices = await _pool(call, "classify")
    return await send_json(request, call.reply(choices) | {"data": map(_classification, choices)})


async def _any_task(request: web.Request) -> web.StreamResponse:
    call = await PoolingCall.read(request, AnyTaskBody, "pool")
    choices = await _pool(call, call.body.task, call.body.dimensions)
    data = (
        {"index": choice.index, "object": "pooling", "data": _encoded(choice, call.body)}
        for choice in choices
    )
    return await send_json(request, call.reply(choices) | {"data": data})


async def _pool(
    call: PoolingCall[Any], task: Task | None, dimensions: int | None = None
) -> list[PooledChoice]:
    """Run all inputs of a request. With `task` None, the task is the one that the adapter is for.

    `dimensions` is how many of an embedding's first values are kept.
    """
    body: ClassifyBody = call.body
    if (body.input is None) == (body.messages is None):
        raise RequestError("give either input or messages.", "input")
    field = "input" if body.messages is None else "messages"
    options = PoolingOptions(task, body.prompt_name, dimensions, body.use_activation)
    inputs = _inputs(getattr(body, field), field)
    _check_message_count(inputs, field)
    prompts = [_prompt(each, body, field) for each in inputs]
    return await call.run([call.query(prompt, options) for prompt in prompts], field)


def _inputs(given: str | list[Any], field: str) -> list[str | list[Any]]:
    """A field holds one input, which is a text, token ids or a conversation, or a list of them."""
    if not given:
        raise RequestError(f"{field} is empty.", field)
    if isinstance(given, str):
        return [given]
    entry_types = set(map(type, given))
    if entry_types in ({int}, {dict}):
        return [given]
    if not entry_types <= {str, list}:
        raise RequestError(f"{field} mixes token ids or messages with whole inputs.", field)
    return given


def _is_conversation(given: str | list[Any]) -> TypeGuard[list[Any]]:
    return isinstance(given, list) and bool(given) and isinstance(given[0], dict)


def _check_message_count(inputs: list[str | list[Any]], field: str) -> None:
    """The event loop reads every message, so their number is limited for the whole request."""
    count = sum(len(each) for each in inputs if _is_conversation(each))
    if count > MAX_TOTAL_MESSAGES:
        raise RequestError(
            f"{field} has {count} messages in all; the limit is {MAX_TOTAL_MESSAGES}.", field
        )


def _prompt(given: str | list[Any], body: ClassifyBody, field: str) -> str | list[int] | Chat:
    if isinstance(given, list) and len(set(map(type, given))) > 1:
        raise RequestError(f"{field} mixes token ids with messages.", field)
    if not _is_conversation(given):
        if body.add_generation_prompt or body.continue_final_message or body.chat_template_kwargs:
            raise RequestError("the chat template's fields need a conversation as input.", field)
        return given
    chat = ChatBody(
        messages=given,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    return read_chat(chat)


def _encoded(choice: PooledChoice, body: EmbeddingBody) -> Any:
    """A result as base64, as a list, or as an iterator of a list for each token."""
    values = choice.values()
    if body.encoding_format == "base64":
        number_type = _BYTE_ORDERS[body.endianness] + _NUMBER_TYPES[body.embed_dtype]
        return base64.b64encode(values.astype(number_type).tobytes()).decode()
    return map(np.ndarray.tolist, values) if choice.by_token else values.tolist()


def _classification(choice: PooledChoice) -> dict[str, Any]:
    values = choice.values()
    return {
        "index": choice.index,
        "label": choice.head.labels[values.argmax()],
        "probs": values.tolist(),
        "num_classes": len(values),
    }


ROUTES = [
    Route("POST", "/v1/embeddings", _embeddings, "api", "Embed texts", EmbeddingBody),
    Route("POST", "/classify", _classify, "api", "Classify texts", ClassifyBody),
    Route("POST", "/pooling", _any_task, "api", "Give vectors for texts or tokens", AnyTaskBody),
    *(
        Route("POST", path, score, "api", "Score pairs of texts", ScoreBody)
        for path in ("/score", "/v1/score")
    ),
    *(
        Route("POST", path, rerank, "api", "Order documents by their score", RerankBody)
        for path in ("/rerank", "/v1/rerank", "/v2/rerank")
    ),
]
