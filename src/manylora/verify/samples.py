"""The engine's side of the comparison: it continues a few prompts, and scores every token.

`manylora verify` then has transformers and PEFT score the same tokens, and compares the two.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Query
from manylora.spec.sampling import Sampling

_TEXTS = (
    "The ferry left the harbour an hour late. By the time it had passed the lighthouse, most of "
    "the passengers had gone inside, and only a boy with a red kite stayed on deck to watch the "
    "town grow small behind them.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "Question: A shop sells pencils in boxes of 12 at 3 dollars a box. What do 60 pencils cost?\n"
    "Answer: 60 pencils are 5 boxes, and 5 times 3 is 15, so they cost 15 dollars.\n"
    "Question: List the names of all customers in Lisbon, newest first.\nAnswer:",
    "Am Morgen lag Nebel über dem Tal. Le marché ouvre à huit heures. 今天的天气很好。",
)
# The last is long enough to pass a short sliding window, and the border of several pages.
DEFAULT_PROMPTS = (*_TEXTS, "\n\n".join(reversed(_TEXTS)))
NEW_TOKENS = 32


@dataclass(frozen=True)
class Sample:
    """A prompt with its continuation."""

    tokens: list[int]
    logprobs: list[float]  # the engine's, of each token from the second on
    generated: int = 0  # how many tokens at the end are the continuation


async def take_samples(
    frontend: Frontend, adapters: Sequence[str | None], prompts: Sequence[str]
) -> dict[str | None, list[Sample]]:
    """Run each prompt with each adapter, all at once. None stands for the base model.

    Prompts and new tokens take different kernels, so both are scored. The new tokens are drawn at
    random, since the likeliest token's log-probability is often too near 0 to show an error.
    """
    sampling = Sampling(
        max_tokens=NEW_TOKENS, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0
    )
    queries = [Query(prompt, sampling, name) for name in adapters for prompt in prompts]
    samples: dict[str | None, list[Sample]] = {name: [] for name in adapters}
    names = [name for name in adapters for _ in prompts]
    for name, result in zip(names, await frontend.generate(queries), strict=True):
        scored = [*(result.prompt_logprobs or ()), *(result.logprobs or ())]
        tokens = result.prompt_token_ids + result.token_ids
        logprobs = [token.logprob for token in scored]
        samples[name].append(Sample(tokens, logprobs, len(result.token_ids)))
    return samples
