"""What a generation gives back."""

from collections.abc import Sequence
from typing import Literal

import msgspec

Finish = Literal["stop", "length", "abort"]


class TokenLogprob(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One position, in the model's raw distribution: before bias, penalties and temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest token ids, best first
    rank: int  # of this token; the likeliest has 1
    listed: dict[int, float]  # of `Sampling.logprob_token_ids`


class Tokens(msgspec.Struct, frozen=True):
    """A tokenized text. The two last lists are empty unless they were asked for."""

    text: str  # of a chat, what the template wrote
    ids: list[int]
    spans: list[tuple[int, int]] = []  # each token's characters; (0, 0) if the tokenizer added it
    names: list[str] = []  # as the vocabulary spells them


class CallPart(msgspec.Struct, frozen=True, gc=False):
    """A call of a tool, or in a delta what is new of one."""

    index: int  # among the answer's calls
    name: str | None  # in its first part only
    arguments: str  # JSON


class Delta(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What one sequence has gained since its last delta. Joined, its deltas equal its result."""

    index: int  # prompt * n + sample
    text: str  # lags behind the tokens while it may be half a character or a stop string
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish_reason: Finish | None  # set in the last delta only
    stop_reason: str | int | None
    adapter_digest: str | None  # as in `Result`
    reasoning: str = ""
    tool_calls: Sequence[CallPart] = ()


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """One finished sequence."""

    text: str
    token_ids: list[int]  # with the end token, or the tokens of the stop string
    finish_reason: Finish
    stop_reason: str | int | None  # the entry of `stop` or `stop_token_ids` that ended it
    adapter: str | dict[str, float] | None  # as it was asked for
    adapter_digest: str | None  # of the version or the mix that made it; None for the base model
    prompt_token_ids: list[int]
    cached_tokens: int  # prompt tokens that came from the prefix cache
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob] | None  # from the prompt's second token on
    reasoning: str = ""  # what a chat's answer thought before its text
    tool_calls: Sequence[CallPart] = ()
