"""Answers to SGLang's `/generate`, whole or as a stream."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aiohttp import web

from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.results import Delta, TokenLogprob
from manylora.server.api.sglang.request import SGLangBody, read_call
from manylora.server.http import FRONTEND, OPTIONS, json_response, send_events
from manylora.server.serving import generating
from manylora.spec.errors import RequestError

Json = dict[str, Any]


async def generate(request: web.Request, fields: Json) -> web.StreamResponse:
    began, call = time.monotonic(), read_call(fields, request.app[FRONTEND])
    async with generating(request, call.queries, call.ids) as generation:
        prompts = [i for i, query in enumerate(call.queries) for _ in range(query.sampling.n)]
        answers = [
            _Answer(choice, call.body, call.ids[i], call.starts[i], began)
            for choice, i in zip(generation.choices, prompts, strict=True)
        ]
        if call.body.stream:
            await generation.started()
            cumulative = not request.app[OPTIONS].incremental_streaming
            events = _events(generation, answers, cumulative, call.is_list)
            return await send_events(request, events)
        await generation.finish()
        made = (answer.add(answer.choice.take(), cumulative=False) for answer in answers)
        # Spelling out the logprobs of many prompts would delay the running streams.
        replies = await asyncio.to_thread(list, made) if call.body.return_logprob else [*made]
        return json_response(replies if call.is_list else replies[0])


async def _events(
    generation: Generation, answers: list["_Answer"], cumulative: bool, indexed: bool
) -> AsyncIterator[Json]:
    async for delta in generation:
        reply = answers[delta.index].add(delta, cumulative)
        yield reply | {"index": delta.index} if indexed else reply


class _Answer:
    """What has been reported of one sequence."""

    def __init__(
        self, choice: Choice, body: SGLangBody, rid: str, start: int, began: float
    ) -> None:
        if start > len(choice.prompt):
            raise RequestError(
                f"logprob_start_len is {start}, but the prompt has {len(choice.prompt)} tokens.",
                "logprob_start_len",
            )
        self.choice, self._body, self._rid, self._start = choice, body, rid, start
        self._began, self._first = began, True
        self._text, self._reported = "", 0
        self._logprobs: dict[str, list[Any]] = {}

    def add(self, delta: Delta, cumulative: bool) -> Json:
        choice = self.choice
        if not cumulative:
            self._text, self._logprobs = "", {}
        self._text += delta.text
        since = 0 if cumulative else self._reported
        self._reported += len(delta.token_ids)
        if delta.logprobs is not None:
            self._add_logprobs("input", self._of_prompt() if self._first else [])
            self._add_logprobs("output", delta.logprobs)
        self._first = False
        meta: Json = {
            "id": self._rid,
            "finish_reason": self._finish_reason(delta),
            "prompt_tokens": len(choice.prompt),
            "completion_tokens": self._reported,
            "cached_tokens": choice.cached_tokens,
            "adapter_digest": choice.adapter_digest,
            "weight_version": "default",
            "num_retractions": 0,
            "reasoning_tokens": 0,
            **self._logprobs,
        }
        if delta.finish_reason:
            meta["e2e_latency"] = time.monotonic() - self._began
        reply: Json = {"text": self._text, "output_ids": choice.token_ids[since : self._reported]}
        if self._body.return_prompt_token_ids:
            reply["prompt_token_ids"] = choice.prompt
        return reply | {"meta_info": meta}

    def _finish_reason(self, delta: Delta) -> Json | None:
        match delta.finish_reason:
            case None:
                return None
            case "length":
                return {"type": "length", "length": self._reported}
            case "stop":
                matched = delta.stop_reason
                last = self.choice.token_ids[-1]
                return {"type": "stop", "matched": last if matched is None else matched}
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}

    def _of_prompt(self) -> Sequence[TokenLogprob | int]:
        """The first position is a bare token id: SGLang gives it no logprob, wherever it is."""
        start, choice = self._start, self.choice
        if start < 0:
            return []
        return [*choice.prompt[start : start + 1], *(choice.prompt_logprobs or [])[start:]]

    def _add_logprobs(self, side: str, positions: Sequence[TokenLogprob | int]) -> None:
        sampling, lists = self.choice.query.sampling, self._logprobs
        lists.setdefault(f"{side}_token_logprobs", []).extend(
            self._triple(at) if isinstance(at, int) else self._triple(at.token_id, at.logprob)
            for at in positions
        )
        for name, field, wanted in (
            ("top", "top", sampling.logprobs),
            ("token_ids", "listed", sampling.logprob_token_ids),
        ):
            if wanted:
                lists.setdefault(f"{side}_{name}_logprobs", []).extend(
                    None
                    if isinstance(at, int)
                    else [self._triple(*each) for each in getattr(at, field).items()]
                    for at in positions
                )

    def _triple(self, token_id: int, logprob: float | None = None) -> tuple[Any, ...]:
        pieces = self.choice.pieces if self._body.return_text_in_logprobs else None
        text = None if pieces is None else pieces[token_id].decode(errors="replace")
        return logprob, token_id, text
