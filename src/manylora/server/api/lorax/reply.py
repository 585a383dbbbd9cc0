"""A generation in LoRAX's formats, whole or as a stream.

A `Choice` is one generated sequence, and a `Delta` is what it has gained since it was last read.
Long lists are iterators here, which `json_stream` writes.

`skipped` and `skipped_tokens` belong to LoRAX's format. No token is ever marked as skipped here.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.results import Delta
from manylora.frontend.text.detokenizer import Detokenizer
from manylora.server.api.lorax.request import LoraxBody
from manylora.spec.errors import GenerationError

Json = dict[str, Any]


def whole(body: LoraxBody, choices: Sequence[Choice]) -> tuple[Json, Choice]:
    """The reply for finished choices, and the one that it presents as the answer.

    With `best_of`, that is the choice whose tokens are likeliest on average. The route reports its
    token counts in the headers.
    """
    for choice in choices:
        _check_not_aborted(choice.finish_reason)
    if len(choices) > 1:
        choices = sorted(choices, key=_mean_logprob, reverse=True)
    best, *others = choices
    text, details = _LoraxReply(body, best).text_and_details()
    reply: Json = {"generated_text": text}
    if body.parameters.details or body.parameters.decoder_input_details:
        reply["details"] = details
        if others:
            details["best_of_sequences"] = (_runner_up(body, other) for other in others)
    return reply, best


async def events(body: LoraxBody, generation: Generation) -> AsyncIterator[Iterator[Json]]:
    """An event for each token, in one batch for each delta."""
    reply = _LoraxReply(body, generation.choices[0])
    async for delta in generation:
        _check_not_aborted(delta.finish_reason)
        yield reply.events(delta)


def _check_not_aborted(finish_reason: str | None) -> None:
    """LoRAX has no finish reason for an abort, so it is an error."""
    if finish_reason == "abort":
        raise GenerationError("the request was aborted.")


def _mean_logprob(choice: Choice) -> float:
    logprobs = choice.logprobs()
    assert logprobs is not None  # `best_of` asks for them
    return fmean(logprobs.values())


def _runner_up(body: LoraxBody, choice: Choice) -> Json:
    """An entry of `best_of_sequences`."""
    text, details = _LoraxReply(body, choice).text_and_details()
    return {"generated_text": text, **details}


class _LoraxReply:
    """Reports one sequence. Use either `text_and_details` once, or `events` for each delta."""

    def __init__(self, body: LoraxBody, choice: Choice) -> None:
        assert choice.token_bytes is not None  # its prompt was text, so there is a tokenizer
        self._parameters = body.parameters
        self._choice = choice
        self._token_bytes = choice.token_bytes
        self._text = body.inputs if body.parameters.return_full_text else ""
        # The answer's text leaves special tokens out, but the list of its tokens shows them.
        self._detokenizer = Detokenizer(choice.token_bytes, skip_special_tokens=False)

    def text_and_details(self) -> tuple[str, Json]:
        """The finished sequence's `generated_text` and `details`."""
        delta = self._choice.take()
        details = self._summary() | {
            "skipped_tokens": 0,
            "prefill": self._prefill(),
            "tokens": self._tokens(delta),
        }
        return self._text + delta.text, details

    def events(self, delta: Delta) -> Iterator[Json]:
        """An event for each of a delta's tokens. The sequence's last also has the whole text."""
        self._text += delta.text
        for count, token in enumerate(self._tokens(delta), 1):
            event: Json = {"token": token, "generated_text": None, "details": None}
            if delta.finish_reason and count == len(delta.token_ids):
                event["generated_text"] = self._text
                if self._parameters.details:
                    event["details"] = self._summary()
            yield event

    def _summary(self) -> Json:
        """The part of `details` that a stream has too."""
        choice = self._choice
        if choice.finish_reason != "stop":
            finish_reason = "length"
        elif choice.stop_reason is None:
            finish_reason = "eos_token"
        else:
            finish_reason = "stop_sequence"
        return {
            "finish_reason": finish_reason,
            "prompt_tokens": len(choice.prompt),
            "generated_tokens": len(choice.token_ids),
            "seed": choice.query.sampling.seed,
        }

    def _prefill(self) -> Iterator[Json]:
        """The prompt's tokens with their logprobs, if those were asked for."""
        scored = self._choice.prompt_logprobs
        if scored is not None:
            logprobs = chain([None], scored.values())  # nothing predicts the first token
            yield from map(self._single_token, self._choice.prompt, logprobs)

    def _tokens(self, delta: Delta) -> Iterator[Json]:
        """A delta's tokens. Their texts join up: a character goes with the token that ends it.

        They are read from the logprobs, which every request asks for if its reply lists tokens.
        """
        for count, position in enumerate(delta.logprobs or (), 1):
            text = self._detokenizer.add(position.token_id)
            if delta.finish_reason and count == len(delta.token_ids):
                text += self._detokenizer.flush()
            token = {
                "id": position.token_id,
                "text": text,
                "logprob": position.logprob,
                "special": position.token_id in self._token_bytes.special_ids,
                "skipped": False,
            }
            if position.top:
                token["alternative_tokens"] = [
                    self._single_token(token_id, logprob)
                    for token_id, logprob in position.top.items()
                ]
            yield token

    def _single_token(self, token_id: int, logprob: float | None) -> Json:
        """A token whose text is decoded without its neighbours."""
        text = self._token_bytes[token_id].decode(errors="replace")
        return {"id": token_id, "text": text, "logprob": logprob}
