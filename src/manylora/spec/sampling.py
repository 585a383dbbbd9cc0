"""How one request chooses its tokens, and when it stops."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from manylora.spec.errors import RequestError

# Ceilings. A server applies its own, lower `Quotas`.
MAX_N = 4096
MAX_LOGPROBS = 1024
MAX_STOPS = 1024
MAX_STOP_CHARS = 1024
MAX_LISTED_IDS = 1024  # in each field that lists token ids
MAX_ALLOWED_IDS = 2**16
MAX_BAD_WORDS = 256
MAX_BAD_WORD_TOKENS = 32
MAX_MASK_IDS = 2**24  # in all sampling masks of one prompt's `n` answers
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")

_MAX_TOKEN_ID = 2**31 - 1
_MAX_BIAS = 1e30
_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow
#: The lowest and the highest value of each number.
_INTEGER_RANGES = {
    "max_tokens": (0, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "routed_experts_prompt_start": (0, 2**31 - 1),
    "n": (1, MAX_N),
    "top_k": (-1, 2**63 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_REAL_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (1e-6, 1e6),
}
_MAY_BE_NONE = ("max_tokens", "seed", "logprobs", "prompt_logprobs")
_FLAGS = (
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "penalize_prompt",
    "return_sampling_mask",
    "return_routed_experts",
)
#: The types that each field may have. An error names the last of them.
_COLLECTION_TYPES: dict[str, tuple[type, ...]] = {
    "logit_bias": (dict,),
    "stop_token_ids": (list, tuple),
    "logprob_token_ids": (list, tuple),
    "allowed_token_ids": (list, tuple),
    "bad_words": (list, tuple),
    "stop": (str, list, tuple),
}
_MAX_ENTRIES = {"stop": MAX_STOPS, "allowed_token_ids": MAX_ALLOWED_IDS, "bad_words": MAX_BAD_WORDS}
_CONSTRAINT_TYPES: dict[str, tuple[type, ...]] = {
    "json_schema": (dict, str),
    "regex": (str,),
    "choice": (tuple, list),
    "grammar": (str,),
}


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's sampling parameters, as vLLM's `SamplingParams`. A wrong one is a `RequestError`.

    Bias and penalties apply first, then temperature, top-k, top-p and min-p.
    """

    max_tokens: int | None = 256  # None: the rest of the context
    min_tokens: int = 0
    n: int = 1
    temperature: float = 1.0  # 0: greedy
    top_k: int = 0  # 0 or -1: off
    top_p: float = 1.0  # the likeliest token always stays, so 0 is greedy
    min_p: float = 0.0
    presence_penalty: float = 0.0  # counts the output only
    frequency_penalty: float = 0.0  # counts the output only
    repetition_penalty: float = 1.0
    penalize_prompt: bool = True  # whether `repetition_penalty` counts the prompt beside the output
    logit_bias: Mapping[int, float] = {}
    allowed_token_ids: Sequence[int] = ()  # if there are any, no other token is sampled
    bad_words: Sequence[str] = ()  # the answer never has the tokens of one of these in a row
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # alternatives for each new token
    # Whether those are the model's own, or under the distribution that was sampled. None leaves it
    # to the engine's setting. A prompt's are always the model's own.
    logprobs_mode: str | None = None
    return_sampling_mask: bool = False  # for each new token, the ids that the filters kept
    return_routed_experts: bool = False  # for each token but the last, its experts in each layer
    routed_experts_prompt_start: int = 0  # the prompt's tokens before this one are left out of that
    prompt_logprobs: int | None = None  # alternatives for each prompt token
    logprob_token_ids: Sequence[int] = ()  # more tokens to report, wherever there are logprobs
    # Constraints. The answer follows one of these four at most.
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark as llguidance reads it, or GBNF

    def __post_init__(self) -> None:
        self._check_scalars()
        self._check_collections()
        self._check_constraint()
        self._check_reports()

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def has_sampling_mask(self) -> bool:
        """Whether tokens are drawn from a part of the vocabulary that a filter has kept."""
        return not self.is_greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def stops(self) -> tuple[str, ...]:
        """The stop strings, whether `stop` is one or several."""
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def constraint(self) -> str | None:
        """The name of the field that the answer must follow."""
        return next((name for name in _CONSTRAINT_TYPES if getattr(self, name) is not None), None)

    @property
    def penalized(self) -> bool:
        """Whether any penalty applies, so that the sampler has to count tokens."""
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def _check_scalars(self) -> None:
        for name in (*_INTEGER_RANGES, *_REAL_RANGES):
            value = getattr(self, name)
            if getattr(value, "shape", None) == ():  # a scalar of numpy or torch
                msgspec.structs.force_setattr(self, name, value.item())
        for name, (low, high) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is not None or name not in _MAY_BE_NONE:
                _check_number(name, value, (int,), low, high)
        for name, (least, most) in _REAL_RANGES.items():
            _check_number(name, getattr(self, name), (int, float), least, most)
        for name in _FLAGS:
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false.", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).",
                "min_tokens",
            )

    def _check_collections(self) -> None:
        for name, types in _COLLECTION_TYPES.items():
            value = getattr(self, name)
            _check_type(name, value, types)
            limit = _MAX_ENTRIES.get(name, MAX_LISTED_IDS)
            if not isinstance(value, str) and len(value) > limit:
                raise RequestError(f"{name} has {len(value)} entries; the limit is {limit}.", name)
        for name in ("logit_bias", "stop_token_ids", "logprob_token_ids", "allowed_token_ids"):
            _check_numbers(name, getattr(self, name), (int,), 0, _MAX_TOKEN_ID, "a token id")
        biases = self.logit_bias.values()
        _check_numbers("logit_bias", biases, (int, float), -_MAX_BIAS, _MAX_BIAS, "a value")
        for stop in self.stops:
            if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_CHARS:
                raise RequestError(
                    f"each stop must be a string of 1 to {MAX_STOP_CHARS} characters.", "stop"
                )
        for word in self.bad_words:
            if not isinstance(word, str) or not word.strip() or len(word) > MAX_STOP_CHARS:
                raise RequestError(
                    f"each bad word must be text of 1 to {MAX_STOP_CHARS} characters.", "bad_words"
                )

    def _check_reports(self) -> None:
        """Check the fields that ask for data beside the tokens: experts, logprobs and masks."""
        if self.routed_experts_prompt_start and not self.return_routed_experts:
            name = "routed_experts_prompt_start"
            raise RequestError(f"{name} needs return_routed_experts to be true.", name)
        if self.logprobs_mode not in (None, *LOGPROBS_MODES):
            modes = " or ".join(LOGPROBS_MODES)
            message = f"logprobs_mode must be {modes}, not {self.logprobs_mode!r:.40}."
            raise RequestError(message, "logprobs_mode")
        if self.return_sampling_mask and not self.has_sampling_mask:
            raise RequestError(
                "return_sampling_mask needs a temperature above 0, and top_k, top_p or min_p. "
                "Without them, no token is filtered out.",
                "return_sampling_mask",
            )

    def _check_constraint(self) -> None:
        given = [name for name in _CONSTRAINT_TYPES if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"give {given[0]} or {given[1]}, not both.", given[1])
        for name in given:
            _check_type(name, getattr(self, name), _CONSTRAINT_TYPES[name])
        if self.choice is not None and set(map(type, self.choice)) != {str}:
            raise RequestError("choice must hold one or more strings.", "choice")


def _check_type(name: str, value: Any, types: tuple[type, ...]) -> None:
    if not isinstance(value, types):
        raise RequestError(f"{name} must be a {types[-1].__name__}.", name)


def _check_numbers(
    name: str, values: Collection[Any], types: tuple[type, ...], low: float, high: float, what: str
) -> None:
    """Check each number in the field `name`. `what` says in an error what such a number is."""
    if not values:
        return
    # Every sequence of a batch is checked again in the engine, so good values pass with no loop in
    # Python. NaN can hide from `min` and `max`, but not from the sum.
    right_types = set(map(type, values)).issubset(types)
    if right_types and low <= min(values) and max(values) <= high and not math.isnan(sum(values)):
        return
    for value in values:
        _check_number(name, value, types, low, high, f"{what} in {name}")


def _check_number(
    name: str, value: float, types: tuple[type, ...], low: float, high: float, what: str = ""
) -> None:
    """`type` and not `isinstance`, because `True` is no number here. NaN is in no range."""
    if type(value) not in types or not low <= value <= high:
        kind = "number" if float in types else "whole number"
        raise RequestError(
            f"{what or name} must be a {kind} from {low} to {high}, not {value!r:.40}.", name
        )
