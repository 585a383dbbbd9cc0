"""The arguments and the results of `LLM.embed` and `LLM.classify`."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from manylora.frontend.library.arguments import AdapterChoice, as_list, make_queries
from manylora.frontend.pooling.vectors import PooledChoice
from manylora.frontend.query import NO_NEW_TOKENS, Chat, PoolingOptions, Query
from manylora.frontend.results import Classification, Embedding
from manylora.spec.errors import RequestError


def pooling_queries(
    inputs: Any,
    options: PoolingOptions,
    adapter: AdapterChoice | Sequence[AdapterChoice],
    truncate: int | None,
    cache_salt: str | None,
) -> list[Query]:
    """Make a query of one input, or of each in a list.

    An input is a text, token ids, a conversation, or two texts for a classifier that reads a pair.
    """
    if truncate is not None and type(truncate) is not int:
        raise RequestError("truncate_prompt_tokens must be a whole number.")
    given = as_list(inputs, "inputs")
    if isinstance(given, str) or (given and isinstance(given[0], int | Mapping)):
        given = [given]  # it is one text, one list of token ids or one conversation
    prompts: list[str | list[int] | Chat] = []
    second_texts: list[str | None] = []
    for item in given:
        prompt: Any = as_list(item, "an input")
        second_text = None
        if isinstance(prompt, list) and [*map(type, prompt)] == [str, str]:
            prompt, second_text = prompt
        elif prompt and isinstance(prompt[0], Mapping):
            prompt = Chat(prompt, add_generation_prompt=False)
        prompts.append(prompt)
        second_texts.append(second_text)
    queries = make_queries(prompts, NO_NEW_TOKENS, adapter, cache_salt)
    return [
        replace(
            query,
            truncate=truncate,
            truncate_side="right",
            pooling=replace(options, second_text=second_text),
        )
        for query, second_text in zip(queries, second_texts, strict=True)
    ]


def embedding(choice: PooledChoice) -> Embedding:
    return Embedding(embedding=choice.values().tolist(), **_origin(choice))


def classification(choice: PooledChoice) -> Classification:
    """The likeliest label with all scores. A token classifier gives these for each token."""
    values = choice.values()
    labels = choice.head.labels
    best = values.argmax(-1).tolist()
    label = [labels[index] for index in best] if choice.by_token else labels[best]
    return Classification(label=label, probs=values.tolist(), labels=labels, **_origin(choice))


def _origin(choice: PooledChoice) -> dict[str, Any]:
    return {
        "adapter": choice.query.adapter,
        "adapter_digest": choice.adapter_digest,
        "prompt_token_ids": choice.prompt,
        "cached_tokens": choice.cached_tokens,
    }
