"""What generating, embedding, classifying and tokenizing give back to their caller."""

from collections.abc import Iterator, Sequence
from typing import Literal, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from manylora.spec.messages import Logprob

Finish = Literal["stop", "length", "abort"]


class TokenLogprob(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """The log-probabilities at one position. `Sampling.logprobs_mode` says of what."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest token ids, best first
    rank: int  # of this token; the likeliest has 1
    listed: dict[int, float]  # of `Sampling.logprob_token_ids`


class PackedLogprobs(Sequence[TokenLogprob]):
    """The logprobs of a run of tokens, kept as the engine sent them and unpacked one at a time.

    Unpacked, they take about ten times the memory, and making millions at once takes seconds.
    """

    def __init__(
        self, token_ids: list[int], packed: list[Logprob], listed_ids: Sequence[int]
    ) -> None:
        """`packed` has an entry for each token. `listed_ids` is `Sampling.logprob_token_ids`."""
        self._token_ids = token_ids
        self._packed = packed
        self._listed_ids = listed_ids

    def values(self) -> Iterator[float]:
        """Each token's log-probability, without the work of unpacking its alternatives."""
        return (position.value for position in self._packed)

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[TokenLogprob]:
        return map(self._unpack, self._token_ids, self._packed)

    @overload
    def __getitem__(self, index: int) -> TokenLogprob: ...

    @overload
    def __getitem__(self, index: slice) -> "PackedLogprobs": ...

    def __getitem__(self, index: int | slice) -> "TokenLogprob | PackedLogprobs":
        if isinstance(index, slice):
            return PackedLogprobs(self._token_ids[index], self._packed[index], self._listed_ids)
        return self._unpack(self._token_ids[index], self._packed[index])

    def _unpack(self, token_id: int, position: Logprob) -> TokenLogprob:
        return TokenLogprob(
            token_id=token_id,
            logprob=position.value,
            top=dict(zip(position.top_ids, position.top_values, strict=True)),
            rank=position.rank,
            listed=dict(zip(self._listed_ids, position.listed, strict=True)),
        )


class _Pooled(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that an embedding and a classification share with a `Result`."""

    adapter: str | dict[str, float] | None
    adapter_digest: str | None
    prompt_token_ids: list[int]
    cached_tokens: int


class Embedding(_Pooled, frozen=True):
    embedding: list[float]


class Classification(_Pooled, frozen=True):
    """A token classifier gives a list in the first two fields, with an entry for each token."""

    label: str | list[str]  # the one with the highest value
    probs: list[float] | list[list[float]]  # one for each of `labels`, or logits if asked for
    labels: tuple[str, ...]


class Tokens(msgspec.Struct, frozen=True):
    """A tokenized text. `spans` and `names` are empty unless they were asked for."""

    text: str  # of a chat, what the template wrote
    ids: list[int]
    spans: list[tuple[int, int]] = []  # each token's characters; (0, 0) if the tokenizer added it
    names: list[str] = []  # as the vocabulary spells them


class CallPart(msgspec.Struct, frozen=True, gc=False):
    """A tool call. In a delta, it is only what is new of that call."""

    index: int  # among the answer's calls
    name: str | None  # in its first part only
    arguments: str  # JSON


class Delta(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What one sequence has gained since its last delta. Joined, its deltas equal its result."""

    index: int  # prompt * n + sample
    text: str  # lags behind the tokens while it may be half a character or a stop string
    token_ids: list[int]
    logprobs: Sequence[TokenLogprob] | None  # from `LLM.stream`, a list
    finish_reason: Finish | None  # set in the last delta only
    stop_reason: str | int | None
    adapter_digest: str | None  # as in `Result`
    reasoning: str = ""
    tool_calls: Sequence[CallPart] = ()
    sampling_mask: list[list[int]] | None = None  # as in `Result`
    routed_experts: NDArray[np.int16] | None = None  # as in `Result`, in the last delta only


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """One finished sequence."""

    text: str
    token_ids: list[int]  # with the end token, or the tokens of the stop string
    finish_reason: Finish
    stop_reason: str | int | None  # the entry of `stop` or `stop_token_ids` that ended it
    adapter: str | dict[str, float] | None  # as it was asked for
    #: A hash of the content of the adapter, or of the weighted adapters, that made it. None for the
    #: base model.
    adapter_digest: str | None
    prompt_token_ids: list[int]
    cached_tokens: int  # prompt tokens that came from the prefix cache
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob] | None  # from the prompt's second token on
    reasoning: str = ""  # what a chat's answer thought before its text
    tool_calls: Sequence[CallPart] = ()
    #: For each of `token_ids`, the ids that it was drawn from, if they were asked for.
    sampling_mask: list[list[int]] | None = None
    #: If asked for, [tokens, layers, experts of a token] for the prompt and all but the last of
    #: `token_ids`, which no layer has seen. A layer without experts has zeros.
    routed_experts: NDArray[np.int16] | None = None
