"""A generation, as one reply or as a stream of chunks."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace

from manylora.frontend.choice import Choice
from manylora.frontend.frontend import Frontend
from manylora.frontend.generation import Generation
from manylora.frontend.query import Chat
from manylora.frontend.results import CallPart, Delta, TokenLogprob
from manylora.server.api.openai.logprobs import (
    Offsets,
    Spelling,
    chat_logprobs,
    completion_logprobs,
    prompt_logprobs,
)
from manylora.server.api.openai.request import OpenAICall
from manylora.server.api.openai.schema import ChatBody

Json = dict[str, Any]
Echo = tuple[str, list[int]]  # a prompt's text, and where its tokens start


async def answer(call: OpenAICall, generation: Generation, frontend: Frontend) -> "Reply":
    """Whatever refuses the call is raised here, before a stream has to begin."""
    echoed = generation.choices[:: call.queries[0].sampling.n] if call.body.echo else []
    echoes = [await _echo(choice, frontend) for choice in echoed]
    await generation.started()
    return Reply(call, generation, echoes, frontend)


async def _echo(choice: Choice, frontend: Frontend) -> Echo:
    if isinstance(chat := choice.query.prompt, Chat):  # the message that the answer goes on with
        return chat.last_text() if chat.messages[-1]["role"] == "assistant" else "", []
    text, offsets = await frontend.prompts.spell(choice.query, choice.tokenizer)
    if len(offsets) == len(choice.prompt):
        return text, offsets
    truncated = replace(choice.query, prompt=choice.prompt)
    return await frontend.prompts.spell(truncated, choice.tokenizer)


class Reply:
    """Use either `whole` or `chunks`, once."""

    def __init__(
        self, call: OpenAICall, generation: Generation, echoes: list[Echo], frontend: Frontend
    ) -> None:
        self._body = body = call.body
        self._sampling = call.queries[0].sampling
        self._n = self._sampling.n
        self._generation = generation
        self._echoes = echoes
        self._is_chat = isinstance(body, ChatBody)
        self._offsets: dict[int, Offsets] = {}  # by choice, once its first part has gone out
        self._sent_tokens = 0
        self._callers: set[int] = set()  # the choices that have called a tool
        digests = [choice.adapter_digest for choice in generation.choices[:: self._n]]
        self._head = {
            "id": call.id,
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
        choices = []
        for delta in deltas:
            message = {"role": "assistant", "content": self._chat_echo() + delta.text}
            choices.append(self._message(delta, "message", message) | self._prompt_ids(delta.index))
        prompt = self._prompt_ids(0) | self._prompt_logprobs(0)
        return self._head | {"choices": choices, "usage": self._usage()} | prompt

    async def chunks(self) -> AsyncIterator[Json]:
        options, head = self._body.stream_options, self._head

        def chunk(choice: Json) -> Json:
            if options.continuous_usage_stats:
                return {**head, "choices": [choice], "usage": self._usage()}
            return {**head, "choices": [choice]}

        if self._is_chat:
            head = head | {"object": "chat.completion.chunk"}
            for index in range(self._n):
                opening = {
                    "index": index,
                    "delta": {"role": "assistant", "content": self._chat_echo()},
                }
                rest = {"logprobs": None, "finish_reason": None} | self._prompt_ids(index)
                yield chunk(opening | rest) | self._prompt_ids(index)
        unscored = self._body.prompt_logprobs is not None
        async for delta in self._generation:
            self._sent_tokens += len(delta.token_ids)
            if self._is_chat:
                made = chunk(self._message(delta, "delta", {"content": delta.text}))
                if unscored and not delta.index:
                    made, unscored = made | self._prompt_logprobs(0), False
                yield made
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
            if delta.finish_reason == "stop" and delta.index in self._callers:
                choice["finish_reason"] = "tool_calls"
            choice["stop_reason"] = choice["matched_stop"] = delta.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = choice["response_token_ids"] = delta.token_ids
        return choice

    def _message(self, delta: Delta, key: str, message: Json) -> Json:
        if delta.reasoning and getattr(self._body, "include_reasoning", True):
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            self._callers.add(delta.index)
            message["tool_calls"] = [_tool_call(part, key == "delta") for part in delta.tool_calls]
        if delta.reasoning or delta.tool_calls:
            message["content"] = message["content"] or None
        logprobs = None
        if delta.logprobs is not None:
            logprobs = chat_logprobs(delta.logprobs, self._spelling(delta.index))
        return self._choice(delta, {key: message}, logprobs)

    def _text(self, delta: Delta) -> Json:
        index, choice = delta.index, self._generation.choices[delta.index]
        first = index not in self._offsets
        echoed = first and self._body.echo
        text, offsets = self._echoes[index // self._n] if echoed else ("", [])
        if first:
            skip = self._sampling.skip_special_tokens
            self._offsets[index] = Offsets(choice.pieces, skip, len(text))
        logprobs = None
        if delta.logprobs is not None:
            before: list[TokenLogprob | None] = []
            if echoed:
                before = [None, *(choice.prompt_logprobs or ())]
                before += [None] * (len(choice.prompt) - len(before))  # if it was aborted early
            logprobs = completion_logprobs(
                choice.prompt + delta.token_ids if echoed else delta.token_ids,
                [*before, *delta.logprobs],
                [*offsets, *map(self._offsets[index].add, delta.token_ids)],
                self._spelling(index),
                self._sampling.logprobs or 0,
            )
        made = self._choice(delta, {"text": text + delta.text}, logprobs)
        return made | self._prompt_ids(index) | self._prompt_logprobs(index) if first else made

    def _chat_echo(self) -> str:
        return self._echoes[0][0] if self._echoes else ""

    def _spelling(self, index: int) -> Spelling:
        pieces = self._generation.choices[index].pieces
        return Spelling(pieces, bool(self._body.return_tokens_as_token_ids))

    def _prompt_ids(self, index: int) -> Json:
        if not self._body.return_token_ids:
            return {}
        return {"prompt_token_ids": self._generation.choices[index].prompt}

    def _prompt_logprobs(self, index: int) -> Json:
        if (count := self._body.prompt_logprobs) is None:
            return {}
        positions = self._generation.choices[index].prompt_logprobs or ()
        return {"prompt_logprobs": prompt_logprobs(positions, self._spelling(index), count)}

    def _usage(self) -> Json:
        firsts = self._generation.choices[:: self._n]  # a prompt counts once
        prompt_tokens = sum(len(choice.prompt) for choice in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._sent_tokens,
            "total_tokens": prompt_tokens + self._sent_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        }


def _tool_call(part: CallPart, streamed: bool) -> Json:
    call: Json = {"index": part.index} if streamed else {}
    if part.name is None:
        return call | {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return call | {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
