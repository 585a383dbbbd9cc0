"""One generated sequence, as the engine's outputs build it up.

A `Query` is the caller's prompt with its sampling parameters. `adapter_digest`, the hash of the
adapter's content, tells the caller which version of the adapter has answered.
"""

from array import array

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from manylora.frontend.query import Chat, Query
from manylora.frontend.results import Delta, Finish, PackedLogprobs, Result
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.structured.answer_parser import AnswerParser, join_parts
from manylora.frontend.text.detokenizer import Detokenizer, StopStrings
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.messages import Logprob, Output


class Choice:
    """One sample of one prompt: its tokens, its text and why it finished.

    Each token goes through the detokenizer, then the stop strings, and then the parser that takes
    reasoning and tool calls out of the text. Each of them may hold text back for a while.
    """

    def __init__(
        self,
        index: int,
        query: Query,
        prompt: list[int],
        tokenizer: Tokenizer | None,
        adapter_digest: str | None = None,
        answer_format: AnswerFormat | None = None,
        route_shape: tuple[int, int] | None = None,
    ) -> None:
        """`index` numbers the sequences of one call. Without a tokenizer there is no text.

        `route_shape` is (layers, experts per token), if the query asks for its routed experts.
        """
        self.index = index
        self.query = query
        self.prompt = prompt
        # The APIs' replies use these two to echo the prompt and to name the tokens in logprobs.
        self.tokenizer = tokenizer
        self.token_bytes = tokenizer.token_bytes if tokenizer else None
        self.adapter_digest = adapter_digest
        self.token_ids: list[int] = []
        self.cached_tokens = 0
        self.reasoning_tokens = 0  # the answer's tokens up to the last that added to its reasoning
        self.prompt_logprobs: PackedLogprobs | None = None  # from the prompt's second token on
        self.finish_reason: Finish | None = None
        self.stop_reason: str | int | None = None

        sampling = query.sampling
        self._sampling = sampling
        self._logprobs: list[Logprob] = []  # one for each token, if they were asked for
        self._sampling_masks: list[bytes] = []  # likewise, each as int32
        self._route_shape = route_shape
        self._routes: list[bytes] = []  # from each output
        self._texts: list[str] = []  # one for each token, and one more after an abort
        self._parser = AnswerParser(answer_format) if answer_format else None
        self._detokenizer: Detokenizer | None = None
        if self.token_bytes is not None:
            markers = self._parser.markers if self._parser else ()
            self._detokenizer = Detokenizer(self.token_bytes, sampling.skip_special_tokens, markers)
        self._stops: StopStrings | None = None
        if sampling.stops:
            self._stops = StopStrings(sampling.stops, sampling.include_stop_str_in_output)
        # How much `take` has handed out so far.
        self._tokens_taken = 0
        self._thoughts_taken = 0
        self._call_parts_taken = 0

    def add(self, output: Output) -> None:
        """Take in one of the engine's outputs.

        A stop string or the parser may set `finish_reason` although the engine has not finished.
        """
        if output.cached_tokens is not None:
            self.cached_tokens = output.cached_tokens
        if output.prompt_logprobs is not None:
            self.prompt_logprobs = PackedLogprobs(
                self.prompt[1:], output.prompt_logprobs, self._sampling.logprob_token_ids
            )
        if output.routes:
            self._routes.append(output.routes)
        self.finish_reason = output.finish
        token = output.token
        if token is None:
            return
        self.token_ids.append(token)
        if output.logprob is not None:
            self._logprobs.append(output.logprob)
        if output.sampling_mask is not None:
            self._sampling_masks.append(output.sampling_mask)
        if output.finish == "stop" and token in self._sampling.stop_token_ids:
            self.stop_reason = token
        if self._detokenizer is None:
            return
        text = self._new_text(self._detokenizer, token)
        if self._parser is not None:
            text = self._parse(self._parser, text)
        self._texts.append(text)

    def abort(self) -> None:
        """Finish now, and release the text that was held back."""
        self.finish_reason = "abort"
        text = ""
        if self._stops is not None:
            text += self._stops.flush()
        if self._detokenizer is not None:
            text += self._detokenizer.flush()
        if self._parser is not None:
            text = self._parser.add(text, last=True)
        self._texts.append(text)

    def take(self) -> Delta:
        """All that is new since the last call."""
        start = self._tokens_taken
        self._tokens_taken = len(self.token_ids)
        delta = Delta(
            index=self.index,
            text="".join(self._texts[start:]),
            token_ids=self.token_ids[start:],
            logprobs=self.logprobs(start),
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            adapter_digest=self.adapter_digest,
            sampling_mask=self.sampling_mask(start),
            routed_experts=self._routed_experts() if self.finish_reason else None,
        )
        parser = self._parser
        if parser is None:
            return delta
        reasoning = "".join(parser.thoughts[self._thoughts_taken :])
        tool_calls = join_parts(parser.parts[self._call_parts_taken :])
        self._thoughts_taken = len(parser.thoughts)
        self._call_parts_taken = len(parser.parts)
        return replace(delta, reasoning=reasoning, tool_calls=tool_calls)

    def logprobs(self, start: int = 0) -> PackedLogprobs | None:
        """Those of the generated tokens from `start` on, or None if none were asked for."""
        if self._sampling.logprobs is None:
            return None
        listed_ids = self._sampling.logprob_token_ids
        return PackedLogprobs(self.token_ids[start:], self._logprobs[start:], listed_ids)

    def sampling_mask(self, start: int = 0) -> list[list[int]] | None:
        """For each token from `start` on, the ids that it was drawn from, if that was asked for."""
        if not self._sampling.return_sampling_mask:
            return None
        return [array("i", mask).tolist() for mask in self._sampling_masks[start:]]

    def result(self) -> Result:
        """The whole sequence, once it has finished."""
        assert self.finish_reason, "not finished"
        logprobs = self.logprobs()
        return Result(
            text="".join(self._texts),
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            adapter=self.query.adapter,
            adapter_digest=self.adapter_digest,
            prompt_token_ids=self.prompt,
            cached_tokens=self.cached_tokens,
            logprobs=None if logprobs is None else list(logprobs),
            prompt_logprobs=None if self.prompt_logprobs is None else list(self.prompt_logprobs),
            reasoning="".join(self._parser.thoughts) if self._parser else "",
            tool_calls=join_parts(self._parser.parts) if self._parser else (),
            sampling_mask=self.sampling_mask(),
            routed_experts=self._routed_experts(),
        )

    def _routed_experts(self) -> NDArray[np.int16] | None:
        """The experts that the routers chose, if asked for: [tokens, layers, experts per token]."""
        if self._route_shape is None:
            return None
        return np.frombuffer(bytearray().join(self._routes), np.int16).reshape(
            -1, *self._route_shape
        )

    def _parse(self, parser: AnswerParser, text: str) -> str:
        """Take reasoning and calls out of the latest token's text. This may finish the choice."""
        thoughts_before = len(parser.thoughts)
        text = parser.add(text, last=bool(self.finish_reason))
        if any(parser.thoughts[thoughts_before:]):
            self.reasoning_tokens = len(self.token_ids)
        if not self.finish_reason:
            chat = self.query.prompt
            budget = chat.max_reasoning_tokens if isinstance(chat, Chat) else None
            if parser.done:
                self.finish_reason = "stop"
            elif budget is not None and self.reasoning_tokens > budget:
                self.finish_reason = "length"
                text += parser.add("", last=True)
        return text

    def _new_text(self, detokenizer: Detokenizer, token: int) -> str:
        """The text that this token releases. If it completes a stop string, the choice finishes."""
        is_end_token = self.finish_reason == "stop"
        if is_end_token and not self._sampling.include_stop_str_in_output:
            text = ""
        else:
            text = detokenizer.add(token)
        if self.finish_reason:
            text += detokenizer.flush()
        # Stop strings do not count until `min_tokens` tokens have been generated.
        if self._stops is None or len(self.token_ids) <= self._sampling.min_tokens:
            return text
        text = self._stops.add(text)
        if self._stops.match is not None:
            self.finish_reason = "stop"
            self.stop_reason = self._stops.match
        if self.finish_reason:
            text += self._stops.flush()
        return text
