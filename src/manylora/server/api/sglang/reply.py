"""Answers to SGLang's `/generate`, whole or as a stream.

By default SGLang's streams are *cumulative*: each event repeats all of the answer so far. Long
lists are iterators here, which `json_stream` writes.

A call has a *query* for each prompt, and each query has `n` sequences, the `Choice`s. A `Delta` is
what a choice has gained since it was last read.
"""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from aiohttp import web

from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.results import Delta, PackedLogprobs
from manylora.server.api import routed_experts
from manylora.server.api.sglang.request import SGLangBody, read_call
from manylora.server.http import FRONTEND, OPTIONS, send_events, send_json
from manylora.server.large_json.json_stream import GrowingList
from manylora.server.serving import generating
from manylora.spec.errors import RequestError

Json = dict[str, Any]
#: How SGLang reports one token: its logprob, its id, and its text if that was asked for.
Triple = tuple[float | None, int, str | None]


async def generate(request: web.Request, fields: Json) -> web.StreamResponse:
    began = time.monotonic()
    call = read_call(fields, request[FRONTEND])
    cumulative = call.body.stream and not request.app[OPTIONS].incremental_streaming
    async with generating(request, call.queries, call.ids) as generation:
        prompt_of = [i for i, query in enumerate(call.queries) for _ in range(query.sampling.n)]
        replies = [
            _SGLangReply(
                choice, call.body, call.ids[prompt], call.starts[prompt], began, cumulative
            )
            for choice, prompt in zip(generation.choices, prompt_of, strict=True)
        ]
        if call.body.stream:
            await generation.started()
            return await send_events(request, _events(generation, replies, call.is_list))
        await generation.finish()
    wholes = (reply.report(reply.choice.take()) for reply in replies)
    return await send_json(request, wholes if call.is_list else next(wholes))


async def _events(
    generation: Generation, replies: list["_SGLangReply"], indexed: bool
) -> AsyncIterator[list[Json]]:
    """An event for each delta. If `indexed`, it says which sequence it belongs to."""
    async for delta in generation:
        event = replies[delta.index].report(delta)
        if indexed:
            event["index"] = delta.index
        yield [event]


class _SGLangReply:
    """Reports one sequence, delta by delta."""

    def __init__(
        self, choice: Choice, body: SGLangBody, rid: str, start: int, began: float, cumulative: bool
    ) -> None:
        """`start` is the prompt's first token with logprobs, or -1. `began` is the arrival time."""
        if start > len(choice.prompt):
            raise RequestError(
                f"logprob_start_len is {start}, but the prompt has {len(choice.prompt)} tokens.",
                "logprob_start_len",
            )
        self.choice = choice
        self._body = body
        self._rid = rid
        self._start = start
        self._began = began
        self._cumulative = cumulative
        self._token_bytes = choice.token_bytes if body.return_text_in_logprobs else None
        self._reported_tokens = 0
        self._reported_prompt = False
        # What a cumulative stream repeats.
        self._text = ""
        self._logprob_lists: defaultdict[str, GrowingList] = defaultdict(GrowingList)

    def report(self, delta: Delta) -> Json:
        """The event for the next delta, or the whole reply if that delta is the only one."""
        choice = self.choice
        self._reported_tokens += len(delta.token_ids)
        meta_info: Json = {
            "id": self._rid,
            "finish_reason": self._finish_reason(delta),
            "prompt_tokens": len(choice.prompt),
            "completion_tokens": self._reported_tokens,
            "cached_tokens": choice.cached_tokens,
            "adapter_digest": choice.adapter_digest,
            # The next three are SGLang's fields, which this server does not track. The version
            # of the weights that answered is in `adapter_digest`.
            "weight_version": "default",
            "num_retractions": 0,
            "reasoning_tokens": 0,
        }
        if delta.logprobs is not None:
            assert isinstance(delta.logprobs, PackedLogprobs)
            meta_info |= self._logprobs(delta, delta.logprobs)
        if delta.sampling_mask is not None:
            count = self._reported_tokens if self._cumulative else len(delta.token_ids)
            meta_info["output_token_sampling_mask_length"] = count
        if delta.routed_experts is not None:
            meta_info["routed_experts"] = routed_experts.as_sglang(delta.routed_experts)
        if delta.finish_reason:
            meta_info["e2e_latency"] = time.monotonic() - self._began
        reply: Json
        if self._cumulative:
            self._text += delta.text
            reply = {"text": self._text, "output_ids": choice.token_ids[: self._reported_tokens]}
        else:
            reply = {"text": delta.text, "output_ids": delta.token_ids}
        if self._body.return_prompt_token_ids:
            reply["prompt_token_ids"] = choice.prompt
        reply["meta_info"] = meta_info
        return reply

    def _finish_reason(self, delta: Delta) -> Json | None:
        match delta.finish_reason:
            case None:
                return None
            case "length":
                return {"type": "length", "length": self._reported_tokens}
            case "stop" if delta.stop_reason is None:  # one of the model's end tokens
                return {"type": "stop", "matched": self.choice.token_ids[-1]}
            case "stop":
                return {"type": "stop", "matched": delta.stop_reason}
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}

    def _logprobs(self, delta: Delta, logprobs: PackedLogprobs) -> dict[str, Iterator[Any]]:
        """The lists of logprobs and masks in `meta_info`, given a delta and its logprobs.

        A token's *sampling mask* lists the ids that the filters, such as top-k, left to draw from.
        """
        prompt_ids: list[int] = []
        of_prompt = logprobs[:0]
        if self._start >= 0 and not self._reported_prompt:
            prompt_ids = self.choice.prompt[self._start :]
            if self.choice.prompt_logprobs is not None:
                of_prompt = self.choice.prompt_logprobs[self._start :]  # they begin one token later
        self._reported_prompt = True
        # SGLang gives no logprob for the first input token that it reports, wherever that is.
        fields = self._lists("input", prompt_ids[:1], prompt_ids[1:], of_prompt)
        fields |= self._lists("output", [], delta.token_ids, logprobs)
        if delta.sampling_mask is not None:
            fields["output_token_sampling_mask"] = iter(delta.sampling_mask)
            fields["output_token_sampling_logprobs"] = logprobs.values()
        if not self._cumulative:
            return fields
        return {name: self._logprob_lists[name].extended_by(new) for name, new in fields.items()}

    def _lists(
        self, side: str, unscored_ids: list[int], scored_ids: list[int], logprobs: PackedLogprobs
    ) -> dict[str, Iterator[Any]]:
        """The lists for the "input" or "output" side: tokens without logprobs, then those with."""

        def per_token(alternatives: Iterable[Mapping[int, float]]) -> Iterator[list[Triple] | None]:
            for _ in unscored_ids:
                yield None
            for by_id in alternatives:
                yield [self._triple(token_id, logprob) for token_id, logprob in by_id.items()]

        sampling = self.choice.query.sampling
        unscored = map(self._triple, unscored_ids)
        scored = map(self._triple, scored_ids, logprobs.values())
        lists: dict[str, Iterator[Any]] = {f"{side}_token_logprobs": chain(unscored, scored)}
        if sampling.logprobs:
            lists[f"{side}_top_logprobs"] = per_token(position.top for position in logprobs)
        if sampling.logprob_token_ids:
            listed = (position.listed for position in logprobs)
            lists[f"{side}_token_ids_logprobs"] = per_token(listed)
        return lists

    def _triple(self, token_id: int, logprob: float | None = None) -> Triple:
        if self._token_bytes is None:
            return logprob, token_id, None
        return logprob, token_id, self._token_bytes[token_id].decode(errors="replace")
