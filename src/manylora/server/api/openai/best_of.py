"""`best_of`: each prompt gets more sequences (its *candidates*) than the reply holds."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from statistics import fmean
from typing import Any

from manylora.frontend.choice import Choice
from manylora.server.api.openai.request import OpenAICall
from manylora.server.api.openai.schema import ChatBody, CompletionBody


def keep_best(
    call: OpenAICall, choices: Sequence[Choice], entries: Iterator[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """The reply's entries for each prompt's likeliest candidates, best first and numbered anew.

    `choices` are all the finished candidates, by prompt. `entries` has the reply's entry for each.
    """
    candidate_count = call.queries[0].sampling.n
    new_indices = count()
    for _ in call.queries:
        candidates = list(islice(entries, candidate_count))
        candidates.sort(key=lambda entry: _mean_logprob(choices[entry["index"]]), reverse=True)
        for entry in candidates[: call.keep_best]:
            entry["index"] = next(new_indices)
            if not _wants_logprobs(call):  # they were made only for the ranking
                entry["logprobs"] = None
            yield entry


def _mean_logprob(choice: Choice) -> float:
    logprobs = choice.logprobs()
    # A candidate without tokens, as with `max_tokens` 0, has no mean and ranks last.
    return fmean(logprobs.values()) if logprobs else float("-inf")


def _wants_logprobs(call: OpenAICall) -> bool:
    if isinstance(call.body, ChatBody):
        return call.body.logprobs
    assert isinstance(call.body, CompletionBody)
    return call.body.logprobs is not None
