"""A query to token ids that the engine can trust, without holding up the event loop."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar

from msgspec.structs import replace

from manylora.frontend.multimodal.media import Media, Shown, cut
from manylora.frontend.query import Chat, Query, Visual
from manylora.frontend.results import Tokens
from manylora.frontend.sandbox import Sandbox
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas, TextOptions
from manylora.spec.vision import Vision

T = TypeVar("T")
MAX_TOKENS = 2**19  # in a text that is tokenized whole, unless the context holds more
_THREADS = 4
_LONG = 65_536  # characters or tokens; long prompts get half of the threads at most
_LARGE_CHAT = 2**19  # characters, with `_VALUE` for each JSON value
_VALUE = 256


class Prompts:
    def __init__(
        self,
        max_model_len: int,
        quotas: Quotas = Quotas(),
        options: TextOptions = TextOptions(),
        vision: Vision | None = None,
    ) -> None:
        self._context, self._options = max_model_len, options
        self._longest = quotas.max_prompt_len or max_model_len
        self._most = max(max_model_len, MAX_TOKENS)
        # Not the loop's own threads, which slow downloads may fill.
        self._threads = ThreadPoolExecutor(_THREADS, "manylora-text")
        self._long = asyncio.Semaphore(_THREADS // 2)
        # For large chats on the base's template. Adapters' have their own, and may be slow.
        self.sandbox = Sandbox("manylora.frontend.text.templates", quotas.max_template_seconds)
        self.media = Media(vision, quotas, options.image_hosts)

    async def encode(
        self, query: Query, tokenizer_info: TokenizerInfo
    ) -> tuple[list[int], list[Shown]]:
        sampling, prompt = query.sampling, query.prompt
        check_ids(sampling.logit_bias.keys(), tokenizer_info.vocab, "logit_bias")
        check_ids(sampling.logprob_token_ids, tokenizer_info.vocab, "logprob_token_ids")
        check_ids(sampling.stop_token_ids, tokenizer_info.vocab, "stop_token_ids")
        if sampling.stops:
            _need_tokenizer(tokenizer_info, "stop")
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        cuts = query.truncate is not None or self._options.truncate_prompts
        special = _adds_special_tokens(prompt, query.add_special_tokens)
        limit = self._most if cuts else self._context
        if isinstance(prompt, str | Chat):
            tokenizer = _need_tokenizer(tokenizer_info, param)
            text, shown = await self._text(prompt, tokenizer, query.visuals)
            ids = await self._run(len(text), tokenizer.encode, text, special, limit)
        else:
            ids, shown = prompt, []
        if ids is None:
            raise self._too_long(f"more than {2 * limit}", param)
        shown = self.media.locate(shown, ids)
        if query.truncate is not None:
            keep = self._fitting(query) if query.truncate == -1 else query.truncate
            first = max(len(ids) - keep, 0) if query.truncate_side == "left" else 0
            ids, shown = cut(ids, shown, first, first + keep)
        if self._options.truncate_prompts and len(ids) > min(self._context - 1, self._longest):
            ids, shown = cut(ids, shown, 0, self._fitting(query))
        self._check_length(len(ids), query, param)
        check_ids(ids, tokenizer_info.vocab, param)
        return ids, shown

    async def tokenize(
        self, prompt: str | Chat, tokenizer_info: TokenizerInfo, special: bool | None, detail: bool
    ) -> Tokens:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        tokenizer, special = (
            _need_tokenizer(tokenizer_info, param),
            _adds_special_tokens(prompt, special),
        )
        text, _ = await self._text(prompt, tokenizer)
        ids = await self._run(len(text), tokenizer.encode, text, special, self._most)
        if ids is None or len(ids) > self._most:
            raise RequestError(f"the text has more than {self._most} tokens; split it.", param)
        if detail:
            return await self._run(len(text), tokenizer.describe, text, special)
        return Tokens(text, ids)

    async def detokenize(
        self, ids: list[int], tokenizer_info: TokenizerInfo, skip_special: bool
    ) -> str:
        if len(ids) > self._most:
            raise RequestError(f"{len(ids)} tokens are over the limit, {self._most}.", "tokens")
        check_ids(ids, tokenizer_info.vocab, "tokens")
        if tokenizer_info.tokenizer is None:
            raise RequestError("this model's folder has no tokenizer.", "tokens")
        return await self._run(len(ids), tokenizer_info.tokenizer.decode, ids, skip_special)

    async def spell(self, query: Query, tokenizer: Tokenizer | None) -> tuple[str, list[int]]:
        """The text of a prompt that `encode` took, and where each of its tokens starts."""
        assert not isinstance(query.prompt, Chat)
        if tokenizer is None:
            return "", [0] * len(query.prompt)
        special = _adds_special_tokens(query.prompt, query.add_special_tokens)
        return await self._run(len(query.prompt), tokenizer.spell, query.prompt, special)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self.sandbox.close()
        self.media.close()

    async def _text(
        self, prompt: str | Chat, tokenizer: Tokenizer, visuals: Sequence[Visual] = ()
    ) -> tuple[str, list[Shown]]:
        if isinstance(prompt, Chat):
            visuals = await self._run(0, prompt.visuals)
        self.media.check(visuals)
        text = await self._render(prompt, tokenizer) if isinstance(prompt, Chat) else prompt
        return await self.media.expand(text, visuals, tokenizer)

    async def _render(self, chat: Chat, tokenizer: Tokenizer) -> str:
        if defaults := self._options.chat_template_kwargs:
            chat = replace(chat, variables={**defaults, **chat.variables})
        sandbox = tokenizer.sandbox or (self.sandbox if _is_large(chat) else None)
        threads = sandbox.threads if sandbox else self._threads
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(threads, tokenizer.render, chat, sandbox)

    def _fitting(self, query: Query) -> int:
        """The longest prompt that leaves the answer its room, up to half of the context."""
        wanted = query.sampling.max_tokens
        room = self._context // 2 if wanted is None else min(wanted, self._context // 2)
        return min(self._context - room, self._longest)

    def _check_length(self, count: int, query: Query, param: str) -> None:
        wanted = query.sampling.max_tokens
        if not count:
            raise RequestError("the prompt is empty; it needs at least one token.", param)
        if count + (wanted != 0) > self._context:
            raise self._too_long(str(count), param)
        if count > self._longest:
            raise RequestError(
                f"the prompt has {count} tokens; this server's limit is {self._longest}.", param
            )
        must_fit = query.must_fit and not self._options.truncate_prompts
        if must_fit and count + (wanted or 0) > self._context:
            raise RequestError(
                f"the prompt has {count} tokens and {wanted} more are asked for, but this "
                f"model's maximum context length is {self._context} tokens.",
                "max_tokens",
            )

    def _too_long(self, count: str, param: str) -> RequestError:
        return RequestError(
            f"the prompt has {count} tokens, but this model's maximum context length is "
            f"{self._context} tokens, for prompt and answer together. Shorten the prompt.",
            param,
        )

    async def _run(self, size: int, work: Callable[..., T], *args: Any) -> T:
        async with self._long if size > _LONG else nullcontext():
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)


def _is_large(chat: Chat) -> bool:
    """Honest templates loop over messages within loops, and cannot be stopped in a thread."""
    size = 0
    unseen: list[Any] = [chat.messages, chat.tools, chat.variables]
    while unseen:
        if isinstance(value := unseen.pop(), str):
            size += len(value)
        elif isinstance(value, dict | list | tuple):
            size += _VALUE * len(value)
            if size <= _LARGE_CHAT:
                unseen += value.values() if isinstance(value, dict) else value
        if size > _LARGE_CHAT:
            return True
    return False


def _need_tokenizer(tokenizer_info: TokenizerInfo, param: str) -> Tokenizer:
    if tokenizer_info.tokenizer is None:
        raise RequestError(
            f"{param} holds text, but this model's folder has no tokenizer; use token ids.", param
        )
    return tokenizer_info.tokenizer


def check_ids(ids: Collection[int], vocab: int, param: str) -> None:
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= vocab):
        wrong = next(i for i in ids if type(i) is not int or not 0 <= i < vocab)
        raise RequestError(
            f"{param} holds {wrong!r:.40}, which is outside the vocabulary: token ids are "
            f"whole numbers from 0 to {vocab - 1}.",
            param,
        )


def _adds_special_tokens(prompt: object, asked: bool | None) -> bool:
    return not isinstance(prompt, Chat) if asked is None else asked  # a template writes its own
