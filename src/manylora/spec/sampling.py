"""How one request chooses its tokens, and when it stops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from manylora.spec.errors import RequestError

# Ceilings. A server applies its own, lower `Quotas`.
MAX_N = 4096
MAX_LOGPROBS = 1024
MAX_STOPS = 1024
MAX_STOP_CHARS = 1024
MAX_LISTED_IDS = 1024  # in each field that lists token ids

_INTEGERS = {
    "max_tokens": (0, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "n": (1, MAX_N),
    "top_k": (-1, 2**63 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_OPTIONAL = ("max_tokens", "seed", "logprobs", "prompt_logprobs")
_REALS = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (1e-6, 1e6),
}
_FLAGS = ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "penalize_prompt")
_CONSTRAINTS = {
    "json_schema": (dict, str),
    "regex": (str,),
    "choice": (tuple, list),
    "grammar": (str,),
}


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Bias and penalties apply first, then temperature, top-k, top-p and min-p."""

    max_tokens: int | None = 256  # None: the rest of the context
    min_tokens: int = 0
    n: int = 1
    temperature: float = 1.0  # 0: greedy
    top_k: int = 0  # 0 or -1: off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # these two count the output only
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the output
    penalize_prompt: bool = True  # and the prompt
    logit_bias: Mapping[int, float] = {}
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # alternatives for each new token, from the raw distribution
    prompt_logprobs: int | None = None  # the same for each prompt token
    logprob_token_ids: Sequence[int] = ()  # reported wherever those two report
    # The answer follows one of these four at most.
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark as llguidance reads it, or GBNF

    def __post_init__(self) -> None:
        for name in (*_INTEGERS, *_REALS):
            if getattr(value := getattr(self, name), "shape", None) == ():  # numpy's or torch's
                msgspec.structs.force_setattr(self, name, value.item())
        for name, (low, high) in _INTEGERS.items():
            if getattr(self, name) is not None or name not in _OPTIONAL:
                _check(name, getattr(self, name), (int,), low, high)
        for name, (least, most) in _REALS.items():
            _check(name, getattr(self, name), (int, float), least, most)
        for name in _FLAGS:
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false.", name)
        if self.top_p == 0:
            raise RequestError("top_p must be above 0.", "top_p")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).",
                "min_tokens",
            )
        self._check_collections()
        self._check_constraint()

    def _check_constraint(self) -> None:
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"give {given[0]} or {given[1]}, not both.", given[1])
        for name in given:
            if not isinstance(getattr(self, name), kinds := _CONSTRAINTS[name]):
                raise RequestError(f"{name} must be a {kinds[-1].__name__}.", name)
        if self.choice is not None and {*map(type, self.choice)} != {str}:
            raise RequestError("choice must hold one or more strings.", "choice")

    def _check_collections(self) -> None:
        for name, kinds, most in (
            ("logit_bias", (dict,), MAX_LISTED_IDS),
            ("stop_token_ids", (list, tuple), MAX_LISTED_IDS),
            ("logprob_token_ids", (list, tuple), MAX_LISTED_IDS),
            ("stop", (str, list, tuple), MAX_STOPS),
        ):
            value = getattr(self, name)
            if not isinstance(value, kinds):
                raise RequestError(f"{name} must be a {kinds[-1].__name__}.", name)
            if not isinstance(value, str) and len(value) > most:
                raise RequestError(f"{name} has {len(value)} entries; the limit is {most}.", name)
        for name in ("logit_bias", "stop_token_ids", "logprob_token_ids"):
            for token in getattr(self, name):
                _check(name, token, (int,), 0, 2**31 - 1, f"a token id in {name}")
        for bias in self.logit_bias.values():
            _check("logit_bias", bias, (int, float), -1e30, 1e30, "a value in logit_bias")
        for stop in self.stops:
            if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_CHARS:
                raise RequestError(
                    f"each stop must be a string of 1 to {MAX_STOP_CHARS} characters.", "stop"
                )

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def constraint(self) -> str | None:
        """The name of the field that the answer must follow."""
        return next((name for name in _CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _check(
    name: str, value: float, kinds: tuple[type, ...], low: float, high: float, what: str = ""
) -> None:
    if type(value) not in kinds or not (low <= value <= high and math.isfinite(value)):
        kind = "number" if float in kinds else "whole number"
        raise RequestError(
            f"{what or name} must be a {kind} from {low} to {high}, not {value!r:.40}.", name
        )
