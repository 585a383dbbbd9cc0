"""A generation in OpenAI's formats for completions and chat, whole or as a stream of chunks.

A call has a *query* for each prompt, and each query has `n` sequences, the `Choice`s. A `Delta` is
what a choice has gained since it was last read. `adapter_digest`, the hash of the adapter's
content, tells the client which version has answered.

Long lists are iterators here, which `json_stream` writes.
"""

import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import chain, repeat
from typing import Any, NamedTuple

from manylora.frontend.choice import Choice
from manylora.frontend.frontend import Frontend
from manylora.frontend.generation import Generation
from manylora.frontend.query import Chat
from manylora.frontend.results import CallPart, Delta, PackedLogprobs
from manylora.server.api import routed_experts
from manylora.server.api.openai.best_of import keep_best
from manylora.server.api.openai.logprobs import (
    TextOffsets,
    TokenNames,
    chat_logprobs,
    completion_logprobs,
    prompt_logprobs,
)
from manylora.server.api.openai.request import OpenAICall
from manylora.server.api.openai.schema import ChatBody

Json = dict[str, Any]


class Echo(NamedTuple):
    """What `echo` puts before an answer."""

    text: str
    offsets: list[int]  # the character at which each of the prompt's tokens starts


async def answer(call: OpenAICall, generation: Generation, frontend: Frontend) -> "OpenAIReply":
    """Wait until the reply can begin. Whatever refuses the call is raised here, before a 200."""
    echoes = []
    if call.body.echo:
        for first_sample in generation.choices[:: call.queries[0].sampling.n]:
            echoes.append(await _echo(first_sample, frontend))
    await generation.started()
    return OpenAIReply(call, generation, echoes, frontend)


async def _echo(choice: Choice, frontend: Frontend) -> Echo:
    prompt = choice.query.prompt
    if isinstance(prompt, Chat):
        # A chat echoes only an assistant's message that the answer goes on with.
        is_continued = prompt.messages[-1]["role"] == "assistant"
        return Echo(prompt.last_text() if is_continued else "", [])
    text, offsets = await frontend.prompts.echo(choice.query, choice.prompt, choice.tokenizer)
    return Echo(text, offsets)


class OpenAIReply:
    """The reply to one request. Use either `whole` or `chunks`, once."""

    def __init__(
        self, call: OpenAICall, generation: Generation, echoes: list[Echo], frontend: Frontend
    ) -> None:
        """`echoes` has one entry for each prompt, or none without `echo`."""
        self._call = call
        self._body = call.body
        self._sampling = call.queries[0].sampling
        self._n = self._sampling.n
        self._generation = generation
        self._first_samples = generation.choices[:: self._n]  # one choice for each prompt
        self._echoes = echoes
        self._is_chat = isinstance(call.body, ChatBody)
        # A request with OpenAI's deprecated `functions` gets a `function_call`, not `tool_calls`.
        uses_functions = isinstance(call.body, ChatBody) and call.body.functions
        self._call_field = "function_call" if uses_functions else "tool_calls"
        self._offsets: dict[int, TextOffsets] = {}  # by choice, once its first part has gone out
        self._sent_tokens = 0
        self._tool_callers: set[int] = set()  # the choices that have called a tool
        digests = [choice.adapter_digest for choice in self._first_samples]
        self._common_fields: Json = {
            "id": call.id,
            "object": "chat.completion" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": call.body.model or frontend.names[0],
            # A list in `lora_path` can give each prompt another adapter.
            "adapter_digest": digests[0] if len(set(digests)) == 1 else digests,
        }

    async def whole(self) -> Json:
        """Wait for all sequences to finish, and return the reply."""
        await self._generation.finish()
        choices = self._generation.choices
        # Usage counts the candidates that `best_of` drops too.
        self._sent_tokens = sum(len(choice.token_ids) for choice in choices)
        deltas = (choice.take() for choice in choices)
        format_choice = self._whole_chat_choice if self._is_chat else self._completion_choice
        entries: Iterator[Json] = map(format_choice, deltas)
        if self._call.keep_best is not None:
            entries = keep_best(self._call, choices, entries)
        reply = {**self._common_fields, "choices": entries, "usage": self._usage()}
        if self._is_chat:  # a completion has these in each choice, since it may have many prompts
            reply |= self._prompt_ids(0) | self._prompt_logprobs(0)
        return reply

    async def chunks(self) -> AsyncIterator[list[Json]]:
        """The stream's chunks, in batches as `send_events` takes them."""
        if self._is_chat:
            self._common_fields["object"] = "chat.completion.chunk"
            yield [self._opening_chunk(index) for index in range(self._n)]
        owes_prompt_logprobs = self._is_chat  # they go with the first delta of choice 0
        async for delta in self._generation:
            self._sent_tokens += len(delta.token_ids)
            if self._is_chat:
                chunk = self._chunk(self._chat_choice(delta, "delta", {"content": delta.text}))
            else:
                chunk = self._chunk(self._completion_choice(delta))
            if owes_prompt_logprobs and delta.index == 0:
                chunk |= self._prompt_logprobs(0)
                owes_prompt_logprobs = False
            yield [chunk]
        if self._body.stream_options.include_usage:
            yield [{**self._common_fields, "choices": [], "usage": self._usage()}]

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._common_fields, "choices": [choice]}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def _opening_chunk(self, index: int) -> Json:
        """The first chunk of a chat's choice, which names the role."""
        choice = {
            "index": index,
            "delta": {"role": "assistant", "content": self._chat_echo()},
            "logprobs": None,
            "finish_reason": None,
            **self._prompt_ids(index),
        }
        # As in a whole chat reply, the prompt's ids are both in the choice and at the top level.
        return self._chunk(choice) | self._prompt_ids(index)

    def _choice(self, delta: Delta, content: Json, logprobs: Json | None) -> Json:
        """An entry of `choices`. `content` has its `text`, `message` or `delta`."""
        choice = {
            "index": delta.index,
            **content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            if delta.finish_reason == "stop" and delta.index in self._tool_callers:
                choice["finish_reason"] = self._call_field
            choice["stop_reason"] = delta.stop_reason  # vLLM's name
            choice["matched_stop"] = delta.stop_reason  # SGLang's name
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids  # vLLM's name
            choice["response_token_ids"] = delta.token_ids  # SGLang's name
        # These two are there only on request: the ids that each token was drawn from after top-k,
        # top-p and min-p, and the experts that each token went to in each layer.
        if delta.sampling_mask is not None:
            choice["sampling_mask"] = iter(delta.sampling_mask)
        if delta.routed_experts is not None:
            choice["routed_experts"] = routed_experts.as_vllm(delta.routed_experts)
        return choice

    def _whole_chat_choice(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": self._chat_echo() + delta.text}
        return self._chat_choice(delta, "message", message) | self._prompt_ids(delta.index)

    def _chat_choice(self, delta: Delta, key: str, message: Json) -> Json:
        """A chat's choice, with reasoning and tool calls added to `message`.

        `key` is "message" in a whole reply, and "delta" in a stream.
        """
        if delta.reasoning and getattr(self._body, "include_reasoning", True):
            # Clients read one or the other of these two names.
            message["reasoning"] = delta.reasoning
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            self._tool_callers.add(delta.index)
            streamed = key == "delta"
            calls = [_tool_call(part, streamed) for part in delta.tool_calls]
            is_list = self._call_field == "tool_calls"
            message[self._call_field] = calls if is_list else calls[0]["function"]
        if delta.reasoning or delta.tool_calls:
            message["content"] = message["content"] or None
        logprobs = None
        if delta.logprobs is not None:
            logprobs = chat_logprobs(delta.logprobs, self._token_names(delta.index))
        return self._choice(delta, {key: message}, logprobs)

    def _completion_choice(self, delta: Delta) -> Json:
        """A completion's choice. Its first part also has all that concerns the prompt."""
        index = delta.index
        if index in self._offsets:
            return self._choice(delta, {"text": delta.text}, self._completion_logprobs(delta, None))
        echo = self._echoes[index // self._n] if self._echoes else None
        echoed_text = echo.text if echo else ""
        token_bytes = self._generation.choices[index].token_bytes
        skip_special_tokens = self._sampling.skip_special_tokens
        self._offsets[index] = TextOffsets(token_bytes, skip_special_tokens, len(echoed_text))
        logprobs = self._completion_logprobs(delta, echo)
        choice = self._choice(delta, {"text": echoed_text + delta.text}, logprobs)
        return choice | self._prompt_ids(index) | self._prompt_logprobs(index)

    def _completion_logprobs(self, delta: Delta, echo: Echo | None) -> Json | None:
        """The logprobs of a delta's tokens, after those of the prompt if there is an `echo`."""
        if delta.logprobs is None:
            return None
        assert isinstance(delta.logprobs, PackedLogprobs)
        token_ids = delta.token_ids
        values: Iterator[float | None] = delta.logprobs.values()
        positions: Iterable[Any] = delta.logprobs
        offsets: Iterator[int] = map(self._offsets[delta.index].add, delta.token_ids)
        if echo is not None:
            choice = self._generation.choices[delta.index]
            token_ids = choice.prompt + token_ids
            offsets = chain(echo.offsets, offsets)
            scored = choice.prompt_logprobs
            if scored is None:  # it was aborted before its prompt was computed
                values = chain(repeat(None, len(choice.prompt)), values)
                positions = chain(repeat(None, len(choice.prompt)), positions)
            else:  # nothing predicts the first token
                values = chain([None], scored.values(), values)
                positions = chain([None], scored, positions)
        names = self._token_names(delta.index)
        count = self._sampling.logprobs or 0
        return completion_logprobs(token_ids, values, positions, offsets, names, count)

    def _chat_echo(self) -> str:
        return self._echoes[0].text if self._echoes else ""

    def _token_names(self, index: int) -> TokenNames:
        token_bytes = self._generation.choices[index].token_bytes
        return TokenNames(token_bytes, bool(self._body.return_tokens_as_token_ids))

    def _prompt_ids(self, index: int) -> Json:
        """The field `prompt_token_ids` for this choice, if it was asked for."""
        if not self._body.return_token_ids:
            return {}
        return {"prompt_token_ids": self._generation.choices[index].prompt}

    def _prompt_logprobs(self, index: int) -> Json:
        """The field `prompt_logprobs` for this choice, if it was asked for."""
        count = self._body.prompt_logprobs
        if count is None:
            return {}
        positions = self._generation.choices[index].prompt_logprobs or ()
        return {"prompt_logprobs": prompt_logprobs(positions, self._token_names(index), count)}

    def _usage(self) -> Json:
        """The token counts so far. A prompt counts once, however many samples it has."""
        prompt_tokens = sum(len(choice.prompt) for choice in self._first_samples)
        cached_tokens = sum(choice.cached_tokens for choice in self._first_samples)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._sent_tokens,
            "total_tokens": prompt_tokens + self._sent_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def _tool_call(part: CallPart, streamed: bool) -> Json:
    """An entry of `tool_calls`. In a stream, only a call's first part has its id and name."""
    call: Json = {"index": part.index} if streamed else {}
    if part.name is None:
        return call | {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return call | {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
