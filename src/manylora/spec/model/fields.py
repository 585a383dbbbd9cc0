"""The fields of a config.json, checked as they are taken."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec

from manylora.spec.errors import ModelError
from manylora.spec.model.structure import Experts
from manylora.spec.rope import read_rope


class Fields(dict[str, Any]):
    def size(self, key: str, default: int | None = None) -> int:
        value = self[key] if default is None else self.get(key) or default
        if type(value) is not int or value < 1:
            raise ModelError(f"config.json: {key} is {value!r}, not a positive whole number.")
        return value

    def number(self, key: str, default: float = 1.0) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ModelError(f"config.json: {key} is {value!r}, not a positive number.")
        return float(value)

    def one_of(self, key: str, *known: Any) -> Any:
        """The first is also what a missing or null field means."""
        if (value := known[0] if self.get(key) is None else self[key]) not in known:
            others = " or ".join(map(repr, known))
            raise ModelError(f"config.json: {key} {value!r} is not supported, only {others}.")
        return value

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    @property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers"))

    def rotary(self, dims: int, partial: bool = False, interleaved: bool = False) -> dict[str, Any]:
        """A `ModelSpec`'s rope and context."""
        rope, context = read_rope(self, dims, partial)
        return {"rope": msgspec.structs.replace(rope, interleaved=interleaved), "context": context}

    def experts(self, count: str, width: str, layers: Iterable[int], **rest: Any) -> Experts | None:
        """`count` and `width` are keys, and `rest` is as in `Experts`."""
        if not (sparse := frozenset(layers)):
            return None
        total, chosen = self.size(count), self.size("num_experts_per_tok")
        made = Experts(
            count=total, per_token=chosen, intermediate=self.size(width), layers=sparse, **rest
        )
        group, rest_over = divmod(total, made.groups)
        if rest_over or group < made.group_best or made.kept_groups > made.groups:
            raise ModelError(
                f"config.json: {total} experts do not make n_group {made.groups} equal groups of "
                f"at least {made.group_best}, with topk_group {made.kept_groups} of them to keep."
            )
        if chosen > group * made.kept_groups:
            raise ModelError(
                f"config.json: num_experts_per_tok is {chosen}, but a token has "
                f"{group * made.kept_groups} experts to choose from."
            )
        return made
