"""One sequence, as the engine's outputs build it up."""

from msgspec.structs import replace

from manylora.frontend.query import Query
from manylora.frontend.results import Delta, Finish, Result, TokenLogprob
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.answer_parser import AnswerParser, join_parts
from manylora.frontend.text.detokenizer import Detokenizer, StopStrings
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.messages import Logprob, Output


class Choice:
    def __init__(
        self,
        index: int,
        query: Query,
        prompt: list[int],
        tokenizer: Tokenizer | None,
        adapter_digest: str | None = None,
        layout: AnswerFormat | None = None,
    ) -> None:
        self.index = index
        self.query = query
        self.prompt = prompt
        self.tokenizer = tokenizer
        self.pieces = pieces = tokenizer.token_bytes if tokenizer else None
        self.adapter_digest = adapter_digest
        self.token_ids: list[int] = []
        self.cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprob] | None = None
        self.finish_reason: Finish | None = None
        self.stop_reason: str | int | None = None
        self._sampling = sampling = query.sampling
        self._logprobs: list[TokenLogprob] | None = None if sampling.logprobs is None else []
        self._texts: list[str] = []  # one for each token
        self._taken = 0
        self._reader = AnswerParser(layout) if layout else None
        self._thoughts_taken = self._parts_taken = 0
        markers = layout.markers if layout else ()
        self._detokenizer = (
            None if pieces is None else Detokenizer(pieces, sampling.skip_special_tokens, markers)
        )
        keep_match = sampling.include_stop_str_in_output
        self._stops = StopStrings(sampling.stops, keep_match) if sampling.stops else None

    def add(self, output: Output) -> None:
        """Afterwards, `finish_reason` may be set although the engine has not finished."""
        if output.cached_tokens is not None:
            self.cached_tokens = output.cached_tokens
        if output.prompt_logprobs is not None:
            self.prompt_logprobs = list(map(self._logprob, self.prompt[1:], output.prompt_logprobs))
        self.finish_reason = output.finish
        if (token := output.token) is None:
            return
        self.token_ids.append(token)
        if self._logprobs is not None and output.logprob is not None:
            self._logprobs.append(self._logprob(token, output.logprob))
        if output.finish == "stop" and token in self._sampling.stop_token_ids:
            self.stop_reason = token
        if self._detokenizer is not None:
            text = self._text(self._detokenizer, token)
            if reader := self._reader:
                text = reader.add(text, last=bool(self.finish_reason))
                if reader.done:
                    self.finish_reason = self.finish_reason or "stop"
            self._texts.append(text)

    def abort(self) -> None:
        """Finish now, and release the text that was held back."""
        self.finish_reason = "abort"
        text = self._detokenizer.flush() if self._detokenizer else ""
        text = self._stops.flush() + text if self._stops else text
        self._texts.append(self._reader.add(text, last=True) if self._reader else text)

    def _text(self, detokenizer: Detokenizer, token: int) -> str:
        hidden = self.finish_reason == "stop" and not self._sampling.include_stop_str_in_output
        text = "" if hidden else detokenizer.add(token)
        if self.finish_reason:
            text += detokenizer.flush()
        if self._stops is None or len(self.token_ids) <= self._sampling.min_tokens:
            return text
        text = self._stops.add(text)
        if self._stops.match is not None:
            self.finish_reason, self.stop_reason = "stop", self._stops.match
        return text + self._stops.flush() if self.finish_reason else text

    def take(self) -> Delta:
        """All that is new since the last call."""
        start, self._taken = self._taken, len(self.token_ids)
        delta = Delta(
            index=self.index,
            text="".join(self._texts[start:]),
            token_ids=self.token_ids[start:],
            logprobs=None if self._logprobs is None else self._logprobs[start:],
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            adapter_digest=self.adapter_digest,
        )
        if (reader := self._reader) is None:
            return delta
        thoughts, parts = reader.thoughts[self._thoughts_taken :], reader.parts[self._parts_taken :]
        self._thoughts_taken, self._parts_taken = len(reader.thoughts), len(reader.parts)
        return replace(delta, reasoning="".join(thoughts), tool_calls=join_parts(parts))

    def result(self) -> Result:
        assert self.finish_reason, "not finished"
        return Result(
            text="".join(self._texts),
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            adapter=self.query.adapter,
            adapter_digest=self.adapter_digest,
            prompt_token_ids=self.prompt,
            cached_tokens=self.cached_tokens,
            logprobs=self._logprobs,
            prompt_logprobs=self.prompt_logprobs,
            reasoning="".join(self._reader.thoughts) if self._reader else "",
            tool_calls=join_parts(self._reader.parts) if self._reader else (),
        )

    def _logprob(self, token: int, found: Logprob) -> TokenLogprob:
        return TokenLogprob(
            token_id=token,
            logprob=found.value,
            top=dict(zip(found.top_ids, found.top_values, strict=True)),
            rank=found.rank,
            listed=dict(zip(self._sampling.logprob_token_ids, found.listed, strict=True)),
        )
