"""A sequence in LoRAX's shapes."""

from collections.abc import AsyncIterator, Sequence
from statistics import fmean
from typing import Any

from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.results import Delta, TokenLogprob
from manylora.frontend.text.detokenizer import Detokenizer
from manylora.server.api.lorax.request import LoraxBody
from manylora.spec.errors import GenerationError

Json = dict[str, Any]


def whole(body: LoraxBody, choices: Sequence[Choice]) -> tuple[Json, Choice]:
    """The reply, and the sequence that it is of: of several, the one with the likeliest tokens."""
    answers = [_Answer(body, choice) for choice in choices]
    for answer in answers:
        answer.add(answer.choice.take())
    if len(answers) > 1:
        answers.sort(key=lambda each: -fmean(token["logprob"] for token in each.tokens))
    best, *others = answers
    reply: Json = {"generated_text": best.text}
    if body.parameters.details or body.parameters.decoder_input_details:
        reply["details"] = best.details()
        if others:
            rest = [{"generated_text": other.text} | other.details() for other in others]
            reply["details"]["best_of_sequences"] = rest
    return reply, best.choice


async def events(body: LoraxBody, generation: Generation) -> AsyncIterator[Json]:
    answer = _Answer(body, generation.choices[0])
    async for delta in generation:
        for token in (tokens := answer.add(delta)):
            last = delta.finish_reason and token is tokens[-1]
            yield {
                "token": token,
                "generated_text": answer.text if last else None,
                "details": answer.summary() if last and body.parameters.details else None,
            }


class _Answer:
    def __init__(self, body: LoraxBody, choice: Choice) -> None:
        assert choice.pieces is not None  # its prompt was text
        self.choice, self._pieces = choice, choice.pieces
        self.text = body.inputs if body.parameters.return_full_text else ""
        self.tokens: list[Json] = []
        self._spelling = Detokenizer(choice.pieces, skip_special_tokens=False)

    def add(self, delta: Delta) -> list[Json]:
        """Its new tokens."""
        if delta.finish_reason not in (None, "stop", "length"):
            raise GenerationError("the request was aborted.")
        self.text += delta.text
        tokens = [*map(self._token, delta.logprobs or ())]
        if tokens and delta.finish_reason:
            tokens[-1]["text"] += self._spelling.flush()
        self.tokens += tokens
        return tokens

    def summary(self) -> Json:
        choice = self.choice
        stop = "eos_token" if choice.stop_reason is None else "stop_sequence"
        return {
            "finish_reason": stop if choice.finish_reason == "stop" else "length",
            "prompt_tokens": len(choice.prompt),
            "generated_tokens": len(choice.token_ids),
            "seed": choice.query.sampling.seed,
        }

    def details(self) -> Json:
        prefill = []
        if (scored := self.choice.prompt_logprobs) is not None:
            logprobs = [None, *(at.logprob for at in scored)]
            prefill = [*map(self._alone, self.choice.prompt, logprobs)]
        return self.summary() | {"skipped_tokens": 0, "prefill": prefill, "tokens": self.tokens}

    def _token(self, at: TokenLogprob) -> Json:
        token = {
            "id": at.token_id,
            "text": self._spelling.add(at.token_id),
            "logprob": at.logprob,
            "special": at.token_id in self._pieces.special,
            "skipped": False,
        }
        if at.top:
            token["alternative_tokens"] = [self._alone(*each) for each in at.top.items()]
        return token

    def _alone(self, token_id: int, logprob: float | None) -> Json:
        text = self._pieces[token_id].decode(errors="replace")
        return {"id": token_id, "text": text, "logprob": logprob}
