"""A query to token ids that the engine can trust, without holding up the event loop."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar

from manylora.frontend.lexicon import Lexicon
from manylora.frontend.query import Chat, Query
from manylora.frontend.tokenizer import Tokenizer
from manylora.spec.errors import RequestError

T = TypeVar("T")
_THREADS = 4
_LONG = 65_536  # characters or tokens; long prompts get half of the threads at most


class Prompts:
    def __init__(self, max_model_len: int) -> None:
        self._context = max_model_len
        # Not the loop's own threads, which slow downloads may fill.
        self._threads = ThreadPoolExecutor(_THREADS, "manylora-text")
        self._long = asyncio.Semaphore(_THREADS // 2)
        self._untrusted = asyncio.Semaphore(_THREADS // 2)  # an adapter's template may be slow

    async def encode(self, query: Query, lexicon: Lexicon) -> list[int]:
        sampling, prompt = query.sampling, query.prompt
        check_ids(sampling.logit_bias.keys(), lexicon.vocab, "logit_bias")
        check_ids(sampling.logprob_token_ids, lexicon.vocab, "logprob_token_ids")
        check_ids(sampling.stop_token_ids, lexicon.vocab, "stop_token_ids")
        if sampling.stops:
            _need_tokenizer(lexicon, "stop")
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        special = _adds_special_tokens(query)
        if isinstance(prompt, Chat):
            tokenizer = _need_tokenizer(lexicon, param)
            async with self._untrusted if tokenizer.sandboxed else nullcontext():
                prompt = await self._run(0, tokenizer.render, prompt)
        if isinstance(prompt, str):
            encode = _need_tokenizer(lexicon, param).encode
            ids = await self._run(len(prompt), encode, prompt, special, self._context)
        else:
            ids = prompt
        if ids is None or len(ids) + (sampling.max_tokens != 0) > self._context:
            count = f"more than {2 * self._context}" if ids is None else len(ids)
            raise RequestError(
                f"the prompt has {count} tokens, but this model's maximum context length is "
                f"{self._context} tokens, for prompt and answer together. Shorten the prompt.",
                param,
            )
        if not ids:
            raise RequestError("the prompt is empty; it needs at least one token.", param)
        check_ids(ids, lexicon.vocab, param)
        return ids

    async def spell(self, query: Query, tokenizer: Tokenizer | None) -> tuple[str, list[int]]:
        """The text of a prompt that `encode` took, and where each of its tokens starts."""
        assert not isinstance(query.prompt, Chat)
        if tokenizer is None:
            return "", [0] * len(query.prompt)
        special = _adds_special_tokens(query)
        return await self._run(len(query.prompt), tokenizer.spell, query.prompt, special)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def _run(self, size: int, work: Callable[..., T], *args: Any) -> T:
        async with self._long if size > _LONG else nullcontext():
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)


def _need_tokenizer(lexicon: Lexicon, param: str) -> Tokenizer:
    if lexicon.tokenizer is None:
        raise RequestError(
            f"{param} holds text, but this model's folder has no tokenizer; use token ids.", param
        )
    return lexicon.tokenizer


def check_ids(ids: Collection[int], vocab: int, param: str) -> None:
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= vocab):
        wrong = next(i for i in ids if type(i) is not int or not 0 <= i < vocab)
        raise RequestError(
            f"{param} holds {wrong!r:.40}, which is outside the vocabulary: token ids are "
            f"whole numbers from 0 to {vocab - 1}.",
            param,
        )


def _adds_special_tokens(query: Query) -> bool:
    if query.add_special_tokens is None:
        return not isinstance(query.prompt, Chat)  # a template writes its own
    return query.add_special_tokens
