"""vLLM's `/inference/v1/generate`: token ids in and token ids out, whole or as a stream.

The request's one prompt has `n` sequences, the *choices*. A `Delta` is what a choice has gained
since it was last read. Long lists are iterators here, which `json_stream` writes.
"""

import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from manylora.frontend.generation import Generation
from manylora.frontend.results import Delta, TokenLogprob
from manylora.server.api import routed_experts
from manylora.server.api.openai.logprobs import TokenNames, chat_logprobs, prompt_logprobs
from manylora.server.api.trainers.request import TokensBody, read_call
from manylora.server.http import FRONTEND, OPTIONS, read_fields, send_events, send_json
from manylora.server.routes import Route
from manylora.server.serving import generating
from manylora.spec.errors import RequestError

Json = dict[str, Any]


async def _generate(request: web.Request) -> web.StreamResponse:
    frontend = request[FRONTEND]
    options = request.app[OPTIONS]
    fields = await read_fields(request)
    if request.headers.get("X-Request-Id"):
        fields["request_id"] = request.headers["X-Request-Id"]
    body, query = read_call(fields, frontend, options)
    async with generating(request, [query], [body.request_id]) as generation:
        reply = _TokensReply(body, generation, frontend.names[0], options.tokens_as_ids)
        if body.stream:
            await generation.started()  # so that a refusal is raised before the status 200
            return await send_events(request, reply.chunks())
        await generation.finish()
    return await send_json(request, reply.whole())


class _TokensReply:
    """The reply to one request. Use either `whole` or `chunks`, once."""

    def __init__(
        self, body: TokensBody, generation: Generation, base_name: str, tokens_as_ids: bool
    ) -> None:
        self._body = body
        self._generation = generation
        self._first_choice = generation.choices[0]  # all have the same prompt and adapter
        self._names = TokenNames(self._first_choice.token_bytes, tokens_as_ids)
        self._common_fields: Json = {
            "request_id": body.request_id,
            "output_mode": body.output_mode,
            "model": body.model or base_name,
            "created": int(time.time()),
            "adapter_digest": self._first_choice.adapter_digest,
        }

    def whole(self) -> Json:
        """The reply, once all sequences have finished."""
        choices = self._generation.choices
        return {
            **self._common_fields,
            "choices": (self._choice(choice.take()) for choice in choices),
            "usage": self._usage(sum(len(choice.token_ids) for choice in choices)),
            **self._about_prompt(),
        }

    async def chunks(self) -> AsyncIterator[list[Json]]:
        """The stream's chunks, in batches as `send_events` takes them."""
        stream_options = self._body.stream_options
        sent_tokens = 0
        owes_prompt = True  # it goes with the first delta of choice 0
        async for delta in self._generation:
            sent_tokens += len(delta.token_ids)
            chunk = {**self._common_fields, "choices": [self._choice(delta)]}
            if stream_options.continuous_usage_stats:
                chunk["usage"] = self._usage(sent_tokens)
            if owes_prompt and delta.index == 0:
                chunk |= self._about_prompt()
                owes_prompt = False
            yield [chunk]
        if stream_options.include_usage:
            yield [{**self._common_fields, "choices": [], "usage": self._usage(sent_tokens)}]

    def _choice(self, delta: Delta) -> Json:
        has_text = self._body.output_mode == "text"
        choice: Json = {
            "index": delta.index,
            "token_ids": delta.token_ids,
            "logprobs": None,
            "sampling_mask": None if delta.sampling_mask is None else iter(delta.sampling_mask),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if delta.routed_experts is not None:
            choice["routed_experts"] = routed_experts.as_vllm(delta.routed_experts)
        if has_text:
            choice["text"] = delta.text
        if delta.logprobs is not None and has_text:
            choice["logprobs"] = chat_logprobs(delta.logprobs, self._names)
        elif delta.logprobs is not None:
            choice["logprobs"] = {"content": map(_position, delta.logprobs)}
        return choice

    def _about_prompt(self) -> Json:
        """The prompt's ids and logprobs, each of them null unless it was asked for."""
        choice = self._first_choice
        count = self._body.sampling_params.prompt_logprobs
        scores = None
        if count is not None and choice.prompt_logprobs is not None:
            scores = prompt_logprobs(choice.prompt_logprobs, self._names, count)
        return {
            "prompt_token_ids": choice.prompt if self._body.return_token_ids else None,
            "prompt_logprobs": scores,
        }

    def _usage(self, generated_tokens: int) -> Json:
        prompt_tokens = len(self._first_choice.prompt)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated_tokens,
            "total_tokens": prompt_tokens + generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self._first_choice.cached_tokens},
        }


def _position(position: TokenLogprob) -> Json:
    """A sampled token's entry. Its `top_logprobs` are itself, the likeliest, and those listed.

    The *listed* tokens are those that the request names in `logprob_token_ids`.
    """
    sampled = _candidate(position.token_id, position.logprob, position.rank)
    candidates = {position.token_id: sampled}
    for rank, (token_id, logprob) in enumerate(position.top.items(), 1):
        candidates.setdefault(token_id, _candidate(token_id, logprob, rank))
    for token_id, logprob in position.listed.items():
        candidates.setdefault(token_id, _candidate(token_id, logprob, rank=None))
    return sampled | {"top_logprobs": list(candidates.values())}


def _candidate(token_id: int, logprob: float, rank: int | None) -> Json:
    # vLLM wrote `token` up to 0.31, and prime-rl reads that. Since then it writes `token_id`.
    return {"token_id": token_id, "token": f"token_id:{token_id}", "logprob": logprob, "rank": rank}


async def _refuse_packed_arrays(request: web.Request) -> web.Response:
    raise RequestError(
        "SkyRL calls this route for routed experts or its sample support, in a packed form that is "
        "not served. Turn off enable_return_routed_experts and enable_return_sample_support_set."
    )


ROUTES = [
    Route("POST", "/inference/v1/generate", _generate, "api", "Continue token ids", TokensBody),
    Route("POST", "/skyrl/v1/generate", _refuse_packed_arrays, "api", "Refused"),
]
