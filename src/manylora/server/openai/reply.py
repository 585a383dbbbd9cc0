"""A generation, as one reply or as a stream of chunks."""

import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from manylora.frontend.frontend import Frontend
from manylora.frontend.generation import Generation
from manylora.frontend.results import Delta, TokenLogprob
from manylora.server.openai.logprobs import Offsets, Spelling, chat_logprobs, completion_logprobs
from manylora.server.openai.request import Call
from manylora.server.openai.schema import ChatBody

Json = dict[str, Any]
Echo = tuple[str, list[int]]  # a prompt's text, and where its tokens start


@asynccontextmanager
async def answer(call: Call, frontend: Frontend) -> AsyncIterator["Reply"]:
    """Run a call. Whatever refuses it is raised on entry, before a stream has to begin."""
    async with frontend.stream(call.queries) as generation:
        echoed = generation.choices[:: call.body.n] if call.body.echo else []
        echoes = [await frontend.prompts.spell(c.query, c.tokenizer) for c in echoed]
        await generation.started()
        yield Reply(call, generation, echoes, frontend)


class Reply:
    """Use either `whole` or `chunks`, once."""

    def __init__(
        self, call: Call, generation: Generation, echoes: list[Echo], frontend: Frontend
    ) -> None:
        self._body = body = call.body
        self._generation = generation
        self._echoes = echoes
        self._is_chat = isinstance(body, ChatBody)
        self._offsets: dict[int, Offsets] = {}  # by choice, once its first part has gone out
        self._sent_tokens = 0
        digests = [choice.adapter_digest for choice in generation.choices[:: body.n]]
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": body.model or frontend.names[0],
            # A list in `lora_path` can give each prompt its own.
            "adapter_digest": digests[0] if len(set(digests)) == 1 else digests,
        }

    async def whole(self) -> Json:
        await self._generation.finish()
        deltas = [choice.take() for choice in self._generation.choices]
        self._sent_tokens = sum(len(delta.token_ids) for delta in deltas)
        if not self._is_chat:
            return self._head | {"choices": [*map(self._text, deltas)], "usage": self._usage()}
        choices = [
            self._message(delta, "message", {"role": "assistant", "content": delta.text})
            | self._prompt_ids(delta.index)
            for delta in deltas
        ]
        return self._head | {"choices": choices, "usage": self._usage()} | self._prompt_ids(0)

    async def chunks(self) -> AsyncIterator[Json]:
        options, head = self._body.stream_options, self._head

        def chunk(choice: Json) -> Json:
            if options.continuous_usage_stats:
                return {**head, "choices": [choice], "usage": self._usage()}
            return {**head, "choices": [choice]}

        if self._is_chat:
            head = head | {"object": "chat.completion.chunk"}
            for index in range(self._body.n):
                opening = {"index": index, "delta": {"role": "assistant", "content": ""}}
                rest = {"logprobs": None, "finish_reason": None} | self._prompt_ids(index)
                yield chunk(opening | rest) | self._prompt_ids(index)
        async for delta in self._generation:
            self._sent_tokens += len(delta.token_ids)
            if self._is_chat:
                yield chunk(self._message(delta, "delta", {"content": delta.text}))
            else:
                yield chunk(self._text(delta))
        if options.include_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def _choice(self, delta: Delta, content: Json, logprobs: Json | None) -> Json:
        choice = {
            "index": delta.index,
            **content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            choice["stop_reason"] = choice["matched_stop"] = delta.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = choice["response_token_ids"] = delta.token_ids
        return choice

    def _message(self, delta: Delta, key: str, message: Json) -> Json:
        logprobs = None
        if delta.logprobs is not None:
            logprobs = chat_logprobs(delta.logprobs, self._spelling(delta.index))
        return self._choice(delta, {key: message}, logprobs)

    def _text(self, delta: Delta) -> Json:
        index, choice = delta.index, self._generation.choices[delta.index]
        first = index not in self._offsets
        echoed = first and self._body.echo
        text, offsets = self._echoes[index // self._body.n] if echoed else ("", [])
        if first:
            self._offsets[index] = Offsets(choice.pieces, self._body.skip_special_tokens, len(text))
        logprobs = None
        if delta.logprobs is not None:
            before: list[TokenLogprob | None] = []
            if echoed:
                before = [None, *(choice.prompt_logprobs or ())]
            logprobs = completion_logprobs(
                choice.prompt + delta.token_ids if echoed else delta.token_ids,
                [*before, *delta.logprobs],
                [*offsets, *map(self._offsets[index].add, delta.token_ids)],
                self._spelling(index),
            )
        made = self._choice(delta, {"text": text + delta.text}, logprobs)
        return made | self._prompt_ids(index) if first else made

    def _spelling(self, index: int) -> Spelling:
        pieces = self._generation.choices[index].pieces
        return Spelling(pieces, self._body.return_tokens_as_token_ids)

    def _prompt_ids(self, index: int) -> Json:
        if not self._body.return_token_ids:
            return {}
        return {"prompt_token_ids": self._generation.choices[index].prompt}

    def _usage(self) -> Json:
        firsts = self._generation.choices[:: self._body.n]  # a prompt counts once
        prompt_tokens = sum(len(choice.prompt) for choice in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._sent_tokens,
            "total_tokens": prompt_tokens + self._sent_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        }
