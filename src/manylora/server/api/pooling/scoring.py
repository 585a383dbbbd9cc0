"""`/score` and `/rerank`: how well documents suit queries.

A classifier with one output is a *cross encoder*: it reads a query and a document together. With
any other model the two are embedded apart, and the score is the embeddings' similarity.
"""

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from manylora.frontend.pooling.vectors import PooledChoice, similarity
from manylora.frontend.query import PoolingOptions
from manylora.server.api.pooling.calls import PoolingCall
from manylora.server.api.pooling.schema import RerankBody, ScoreBody
from manylora.server.http import FRONTEND, send_json
from manylora.server.serving import MAX_PROMPT_SIZE
from manylora.spec.errors import RequestError
from manylora.spec.pooling import TaskHead


async def score(request: web.Request) -> web.StreamResponse:
    call = await PoolingCall.read(request, ScoreBody, "score")
    queries, _ = _texts(call.body, ("queries", "text_1", "data_1"))
    documents, field = _texts(call.body, ("documents", "items", "text_2", "data_2"))
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"there are {len(queries)} queries and {len(documents)} documents; give one query, or "
            "one for each document.",
            field,
        )
    scores, choices = await _scores(call, queries, documents, field)
    data = [{"index": i, "object": "score", "score": each} for i, each in enumerate(scores)]
    return await send_json(request, call.reply(choices) | {"data": data})


async def rerank(request: web.Request) -> web.StreamResponse:
    call = await PoolingCall.read(request, RerankBody, "rerank")
    body = call.body
    queries, _ = _texts(body, ("query",))
    documents, field = _texts(body, ("documents",))
    scores, choices = await _scores(call, queries, documents, field)
    results = []
    for index in sorted(range(len(scores)), key=lambda i: -scores[i])[: body.top_n or None]:
        result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
        if body.return_documents:
            result["document"] = {"text": documents[index], "multi_modal": None}
        results.append(result)
    return await send_json(request, call.reply(choices) | {"results": iter(results)})


def _texts(body: ScoreBody | RerankBody, names: Sequence[str]) -> tuple[list[str], str]:
    """The texts under the one of these names that the body has, and that name."""
    given = [name for name in names if getattr(body, name) is not None]
    if len(given) != 1:
        raise RequestError(f"give one of {', '.join(names)}.", names[0])
    [name] = given
    value = getattr(body, name)
    texts = [value] if isinstance(value, str) else value
    if not texts or not all(texts):
        raise RequestError(f"{name} is empty, or holds an empty text.", name)
    return texts, name


async def _scores(
    call: PoolingCall[Any], queries: list[str], documents: list[str], field: str
) -> tuple[list[float], list[PooledChoice]]:
    """Each document's score for its own query, or for the only one.

    The engine's results come with the scores, for the reply's token counts and adapter digest.
    `field` is the body's field that an error about an input names.
    """
    head = await _task_head(call)
    if head is not None and head.kind == "classify":
        return await _cross_encode(call, queries, documents, field)

    as_query = PoolingOptions("embed", "query", use_activation=call.body.use_activation)
    as_document = PoolingOptions("embed", "document", use_activation=call.body.use_activation)
    inputs = [call.query(text, as_query) for text in queries]
    inputs += [call.query(text, as_document) for text in documents]
    choices = await call.run(inputs, field)
    scores = []
    for index, document in enumerate(choices[len(queries) :]):
        query = choices[index % len(queries)]
        scores.append(similarity(query.values(), document.values(), query.head.similarity))
    return scores, choices


async def _cross_encode(
    call: PoolingCall[Any], queries: list[str], documents: list[str], field: str
) -> tuple[list[float], list[PooledChoice]]:
    pairs = [(queries[index % len(queries)], text) for index, text in enumerate(documents)]
    # A single query is repeated for each document, so the pairs can be far larger than the body.
    size = sum(len(query) + len(document) for query, document in pairs)
    if size > MAX_PROMPT_SIZE:
        raise RequestError(
            f"the pairs have {size} characters; the limit is {MAX_PROMPT_SIZE}.", field
        )
    use_activation = call.body.use_activation
    inputs = [
        call.query(query, PoolingOptions("score", use_activation=use_activation, second_text=text))
        for query, text in pairs
    ]
    choices = await call.run(inputs, field)
    return [float(choice.values()[0]) for choice in choices], choices


async def _task_head(call: PoolingCall[Any]) -> TaskHead | None:
    """The classifier's or embedding head of the call's adapter, which decides how to score.

    The adapter is not held afterwards. If one of another kind replaces it before the queries run,
    they are refused for asking the wrong task of it.
    """
    if not isinstance(call.adapter, str):
        return None
    adapters = call.request[FRONTEND].adapters
    entry = await adapters.resolve(call.adapter)
    adapters.release(entry)
    return entry.task_head
