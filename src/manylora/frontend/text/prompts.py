"""Turns a query's prompt into token ids that the engine can trust.

Rendering and tokenizing run in threads, so that they do not hold up the event loop.

A `Query` is one prompt (a text, token ids or a `Chat`) with its sampling parameters. A `Sandbox`
runs a chat template in a child process, with limits on time and memory.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from manylora.adapters.registry.threads import uninterrupted
from manylora.frontend.multimodal.media import Media, PlacedVisual, cut
from manylora.frontend.query import Chat, Query
from manylora.frontend.results import Tokens
from manylora.frontend.sandbox import Sandbox
from manylora.frontend.text import chat_rendering
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.chat_messages import Visual
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.frontend.text.truncation import End
from manylora.spec.errors import RequestError
from manylora.spec.model.vision import Vision
from manylora.spec.options import Quotas, TextOptions

T = TypeVar("T")
MAX_TOKENS = 2**19  # in a text that is tokenized whole, unless the context holds more
_THREADS = 4
_LONG_PROMPT = 65_536  # characters or tokens; longer prompts get half of the threads at most
_LARGE_CHAT = 2**19  # characters; a larger chat is rendered in a sandbox
_CHARS_PER_VALUE = 256  # what each item of a list or an object counts towards `_LARGE_CHAT`


class PromptTooLongError(RequestError):
    """A prompt is over a limit. `count` is its tokens, such as "300" or "more than 512"."""

    def __init__(self, message: str, param: str | None = None, count: str = "") -> None:
        super().__init__(message, param)
        self.count = count


class Prompts:
    """Renders, tokenizes, truncates and checks prompts, for the base model and every adapter."""

    def __init__(
        self,
        max_model_len: int,
        quotas: Quotas = Quotas(),
        options: TextOptions = TextOptions(),
        vision: Vision | None = None,
    ) -> None:
        self._options = options
        self._max_model_len = max_model_len
        self._max_prompt_len = quotas.max_prompt_len or max_model_len
        self._max_tokenized = max(max_model_len, MAX_TOKENS)
        #: The most tokens of a prompt that needs no answer. `PoolingInput` reads this and
        #: `truncates`, to cut the inputs of embeddings and classifiers.
        self.longest_prompt = min(max_model_len, self._max_prompt_len)
        self.limits_prompts = self._max_prompt_len < max_model_len  # more tightly than the context
        self.truncates = options.truncate_prompts
        # The event loop's default threads are not used, because slow downloads may fill them.
        self._threads = ThreadPoolExecutor(_THREADS, "manylora-text")
        self._long_prompt_slots = asyncio.Semaphore(_THREADS // 2)
        # This sandbox is for large chats on the base model's template. Adapters' templates run in
        # another one, so that a slow one among them cannot hold up the base model's chats.
        self.sandbox = Sandbox(chat_rendering.__name__, quotas.max_template_seconds)
        self.media = Media(vision, quotas, options.image_hosts)
        self._tenant: str | None = None
        self._sandbox_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def for_tenant(self, tenant: str) -> "Prompts":
        """The same object for one tenant, whose chats take turns in the sandboxes."""
        # Every request of a tenant makes one, and `copy.copy` takes several times as long.
        prompts = object.__new__(type(self))
        prompts.__dict__ = self.__dict__.copy()
        prompts._tenant = tenant
        return prompts

    async def encode(
        self, query: Query, tokenizer_info: TokenizerInfo
    ) -> tuple[list[int], list[PlacedVisual]]:
        """Return the prompt's tokens and its images, or raise if the query cannot be served."""
        sampling = query.sampling
        check_ids(sampling.logit_bias.keys(), tokenizer_info.vocab, "logit_bias")
        check_ids(sampling.logprob_token_ids, tokenizer_info.vocab, "logprob_token_ids")
        check_ids(sampling.stop_token_ids, tokenizer_info.vocab, "stop_token_ids")
        check_ids(sampling.allowed_token_ids, tokenizer_info.vocab, "allowed_token_ids")
        if sampling.stops:
            _require_tokenizer(tokenizer_info, "stop")

        param = _param_of(query.prompt)
        if isinstance(query.prompt, str | Chat):
            tokenizer = _require_tokenizer(tokenizer_info, param)
            text, images = await self._text_of(query.prompt, tokenizer, query.visuals)
            ids = await self._run(len(text), self._encode_text, text, query, tokenizer, images)
            images = self.media.locate(images, ids)
        else:
            ids = query.prompt
            images = []

        ids, images = self._truncate(ids, images, query)
        self._check_length(len(ids), query, param)
        check_ids(ids, tokenizer_info.vocab, param)
        return ids, images

    async def tokenize(
        self,
        prompt: str | Chat,
        tokenizer_info: TokenizerInfo,
        add_special_tokens: bool | None,
        detail: bool,
    ) -> Tokens:
        """Tokenize as `encode` does, whatever the context's length. `detail` adds spans."""
        param = _param_of(prompt)
        tokenizer = _require_tokenizer(tokenizer_info, param)
        add_special_tokens = _adds_special_tokens(prompt, add_special_tokens)
        text, _ = await self._text_of(prompt, tokenizer)
        limit = self._max_tokenized
        ids = await self._run(len(text), tokenizer.encode, text, add_special_tokens, limit)
        if ids is None or len(ids) > limit:
            raise RequestError(f"the text has more than {limit} tokens; split it.", param)
        if detail:
            return await self._run(len(text), tokenizer.describe, text, add_special_tokens)
        return Tokens(text, ids)

    async def tokenize_pair(
        self,
        first: str,
        second: str,
        tokenizer_info: TokenizerInfo,
        add_special_tokens: bool | None,
    ) -> list[int]:
        """Tokenize a reranker's query and document as one input, whatever the context's length."""
        encode = _require_tokenizer(tokenizer_info, "prompt").encode_pair
        add_special_tokens = _adds_special_tokens(first, add_special_tokens)
        limit = self._max_tokenized
        size = len(first) + len(second)
        ids = await self._run(size, encode, first, second, add_special_tokens, limit)
        if ids is None:
            raise RequestError(f"a text of the pair has more than {limit} tokens.", "prompt")
        return ids

    async def detokenize(
        self, ids: list[int], tokenizer_info: TokenizerInfo, skip_special_tokens: bool
    ) -> str:
        limit = self._max_tokenized
        if len(ids) > limit:
            raise RequestError(f"{len(ids)} tokens are over the limit, {limit}.", "tokens")
        check_ids(ids, tokenizer_info.vocab, "tokens")
        if tokenizer_info.tokenizer is None:
            raise RequestError("this model's folder has no tokenizer.", "tokens")
        return await self._run(len(ids), tokenizer_info.tokenizer.decode, ids, skip_special_tokens)

    async def echo(
        self, query: Query, ids: list[int], tokenizer: Tokenizer | None
    ) -> tuple[str, list[int]]:
        """Return the text of the `ids` that `encode` gave, and where each token starts in it."""
        assert not isinstance(query.prompt, Chat)
        if tokenizer is None:
            return "", [0] * len(ids)
        return await self._run(len(query.prompt), _echo, query, ids, tokenizer)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self.sandbox.close()
        self.media.close()

    async def _text_of(
        self, prompt: str | Chat, tokenizer: Tokenizer, visuals: Sequence[Visual] = ()
    ) -> tuple[str, list[PlacedVisual]]:
        """Return the text to tokenize, with each image's placeholder repeated for its tokens."""
        if isinstance(prompt, Chat):
            visuals = await self._run(0, prompt.visuals)
        self.media.check(visuals)
        text = await self._render(prompt, tokenizer) if isinstance(prompt, Chat) else prompt
        return await self.media.expand(text, visuals, tokenizer)

    async def _render(self, chat: Chat, tokenizer: Tokenizer) -> str:
        default_variables = self._options.chat_template_kwargs
        if default_variables:
            chat = replace(chat, variables={**default_variables, **chat.variables})
        sandbox = tokenizer.sandbox  # set only if the template is an adapter's, and so not trusted
        if sandbox is None and _is_large(chat):
            # Even an honest template loops over messages within loops, and a thread cannot be
            # stopped when that takes too long.
            sandbox = self.sandbox
        threads = sandbox.threads if sandbox else self._threads
        render = partial(tokenizer.render, chat, sandbox, self._options.tool_format)
        loop = asyncio.get_running_loop()
        if sandbox is None or self._tenant is None:
            return await loop.run_in_executor(threads, render)
        # A sandbox has two processes. A tenant uses one at a time, so its slow template leaves the
        # other one free. It keeps its turn until the job has ended, even if its client leaves.
        async with self._sandbox_turns.setdefault(self._tenant, asyncio.Lock()):
            return await uninterrupted(loop.run_in_executor(threads, render))

    def _encode_text(
        self, text: str, query: Query, tokenizer: Tokenizer, images: list[PlacedVisual]
    ) -> list[int]:
        """Tokenize as much of the text as truncation will leave. It blocks.

        The tokenizer gives up on a huge text, and returns None, once it has counted more than twice
        the limit that it was given. The caller checks the exact length of any other text.
        """
        param = _param_of(query.prompt)
        add_special_tokens = _adds_special_tokens(query.prompt, query.add_special_tokens)
        needed = self._needed_tokens(query)
        if needed is None:
            ids = tokenizer.encode(text, add_special_tokens, self._max_model_len)
            if ids is None:
                raise self._too_long(f"more than {2 * self._max_model_len}", param)
            return ids

        end, count = needed
        limit = self._max_tokenized
        if images or count > limit:  # images are located among all of the prompt's tokens
            ids = tokenizer.encode(text, add_special_tokens, limit)
        else:
            ids = tokenizer.encode_end(text, add_special_tokens, limit, end, count)
        if ids is None:
            raise RequestError(
                f"to truncate this prompt exactly, more than {2 * limit} tokens would have to be "
                "read. Shorten the prompt.",
                param,
            )
        return ids

    def _needed_tokens(self, query: Query) -> tuple[End, int] | None:
        """Return which of the prompt's tokens `_truncate` may keep, or None if all must fit."""
        keep = self._requested_length(query)
        end: End = "last" if query.truncate_side == "left" else "first"
        if keep is not None and keep <= self._max_model_len:
            return end, keep
        if not self._options.truncate_prompts:
            return None
        if keep is not None and end == "last":
            return end, keep  # `--truncate-prompts` then keeps the start of these
        return "first", self._max_model_len

    def _requested_length(self, query: Query) -> int | None:
        """Return the number of tokens that the query asks to be truncated to, if any."""
        return self._length_that_fits(query) if query.truncate == -1 else query.truncate

    def _length_that_fits(self, query: Query) -> int:
        """Return the length of the longest prompt that leaves space for the answer.

        The answer gets `max_tokens`, but at most half of the context.
        """
        answer = self._max_model_len // 2
        if query.sampling.max_tokens is not None:
            answer = min(answer, query.sampling.max_tokens)
        return min(self._max_model_len - answer, self._max_prompt_len)

    def _truncate(
        self, ids: list[int], images: list[PlacedVisual], query: Query
    ) -> tuple[list[int], list[PlacedVisual]]:
        """Cut the prompt as the query asks, and then as `--truncate-prompts` does."""
        keep = self._requested_length(query)
        if keep is not None:
            first = max(len(ids) - keep, 0) if query.truncate_side == "left" else 0
            ids, images = cut(ids, images, first, first + keep)
        longest = min(self._max_model_len - 1, self._max_prompt_len)
        if self._options.truncate_prompts and len(ids) > longest:
            ids, images = cut(ids, images, 0, self._length_that_fits(query))
        return ids, images

    def _check_length(self, count: int, query: Query, param: str) -> None:
        """Refuse a prompt of `count` tokens that is empty or does not fit.

        A `max_tokens` that overruns the context is refused only with `query.must_fit`, which the
        LoRAX and SGLang APIs set. Otherwise the answer is shortened.
        """
        max_tokens = query.sampling.max_tokens
        if not count:
            raise RequestError("the prompt is empty; it needs at least one token.", param)
        shortest_answer = 0 if max_tokens == 0 else 1  # a prompt may be only scored
        if count + shortest_answer > self._max_model_len:
            raise self._too_long(str(count), param)
        if count > self._max_prompt_len:
            raise PromptTooLongError(
                f"the prompt has {count} tokens; this server's limit is {self._max_prompt_len}.",
                param,
                str(count),
            )
        must_fit = query.must_fit and not self._options.truncate_prompts
        if must_fit and count + (max_tokens or 0) > self._max_model_len:
            raise RequestError(
                f"the prompt has {count} tokens and {max_tokens} more are asked for, but this "
                f"model's maximum context length is {self._max_model_len} tokens.",
                "max_tokens",
            )

    def _too_long(self, count: str, param: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt has {count} tokens, but this model's maximum context length is "
            f"{self._max_model_len} tokens, for prompt and answer together. Shorten the prompt.",
            param,
            count,
        )

    async def _run(self, size: int, work: Callable[..., T], *args: Any) -> T:
        """Call `work` in a thread. Inputs of a large `size` leave some threads to the others."""
        slot = self._long_prompt_slots if size > _LONG_PROMPT else nullcontext()
        async with slot:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)


def check_ids(ids: Collection[int], vocab: int, param: str) -> None:
    """Raise `RequestError` unless all are integers from 0 to `vocab - 1`."""
    if not ids:
        return
    # These three passes run in C, which matters for a long prompt.
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab:
        return
    wrong = next(i for i in ids if type(i) is not int or not 0 <= i < vocab)
    raise RequestError(
        f"{param} holds {wrong!r:.40}, which is outside the vocabulary: token ids are "
        f"whole numbers from 0 to {vocab - 1}.",
        param,
    )


def _echo(query: Query, ids: list[int], tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """Give a text back as it was sent, unless it was truncated. Otherwise decode the tokens."""
    text = query.prompt
    if isinstance(text, str):
        add_special_tokens = _adds_special_tokens(text, query.add_special_tokens)
        if tokenizer.encode(text, add_special_tokens, len(ids)) == ids:
            return text, tokenizer.token_starts(text, add_special_tokens)
    return tokenizer.decode_with_starts(ids)


def _is_large(chat: Chat) -> bool:
    """Whether a chat's size is over `_LARGE_CHAT`. The walk stops as soon as that is known."""
    size = 0
    unvisited: list[Any] = [chat.messages, chat.tools, chat.variables]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict | list | tuple):
            size += _CHARS_PER_VALUE * len(value)
            if size <= _LARGE_CHAT:
                unvisited += value.values() if isinstance(value, dict) else value
        if size > _LARGE_CHAT:
            return True
    return False


def _param_of(prompt: object) -> str:
    """Return the request's field that an error about this prompt names."""
    return "messages" if isinstance(prompt, Chat) else "prompt"


def _require_tokenizer(tokenizer_info: TokenizerInfo, param: str) -> Tokenizer:
    if tokenizer_info.tokenizer is None:
        raise RequestError(
            f"{param} holds text, but this model's folder has no tokenizer; use token ids.", param
        )
    return tokenizer_info.tokenizer


def _adds_special_tokens(prompt: object, requested: bool | None) -> bool:
    """By default a text gets special tokens, and a chat not, since its template writes them."""
    if requested is not None:
        return requested
    return not isinstance(prompt, Chat)
