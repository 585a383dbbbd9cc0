"""From what a query names, one adapter or a mix, to what the engine applies."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from manylora.adapters.registry.registry import Entry
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.prompts import check_ids
from manylora.spec.errors import RequestError


@dataclass(frozen=True)
class Selection:
    tokenizer_info: TokenizerInfo
    adapters: tuple[tuple[str, float], ...] = ()  # as in `Request`
    invocation: tuple[int, ...] = ()
    start: int = 0  # the first token that they apply to

    @property
    def digest(self) -> str | None:
        match self.adapters:
            case ():
                return None
            case ((digest, 1.0),):
                return digest
        return hashlib.sha256(msgspec.msgpack.encode(("mix", self.adapters))).hexdigest()

    def invoked_by(self, prompt: list[int], base_vocab: int) -> "Selection":
        """An activated LoRA applies from its last invocation on, and without one not at all."""
        if not self.invocation:
            return self
        # As text, the search takes linear time whatever the tokens are.
        text, wanted = (f",{','.join(map(str, ids))}," for ids in (prompt, self.invocation))
        at = text.rfind(wanted)
        start = len(prompt) if at < 0 else text.count(",", 0, at)
        check_ids(prompt[:start], base_vocab, "prompt")  # the base model reads these
        return Selection(self.tokenizer_info) if at < 0 else replace(self, start=start)


def select(
    named: str | Mapping[str, float] | None,
    held: Mapping[str, tuple[Entry, TokenizerInfo]],
    base: TokenizerInfo,
) -> Selection:
    if isinstance(named, str):
        entry, tokenizer_info = held[named]
        return Selection(tokenizer_info, ((entry.digest, 1.0),), tuple(entry.invocation))
    weights: dict[str, list[float]] = {}
    for name, weight in (named or {}).items():
        if weight:
            entry, tokenizer_info = held[name]
            _check_member(name, entry, tokenizer_info, base)
            weights.setdefault(entry.digest, []).append(weight)
    sums = sorted((digest, math.fsum(each)) for digest, each in weights.items())
    return Selection(base, tuple(member for member in sums if member[1]))


def _check_member(
    name: str, entry: Entry, tokenizer_info: TokenizerInfo, base: TokenizerInfo
) -> None:
    if entry.special:
        reason = "holds more than low-rank terms (DoRA, biases, saved modules or tokens)"
    elif entry.invocation:
        reason = "is an activated LoRA, which applies to only a part of a prompt"
    elif tokenizer_info != base:
        reason = "has a tokenizer, chat template or end tokens that differ from the base model's"
    else:
        return
    raise RequestError(
        f'adapter "{name}" cannot be in a mix: it {reason}. Use it alone.', "adapters"
    )
