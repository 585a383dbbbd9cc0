"""From the adapter names in a query to the digests and weights that the engine applies.

A *digest* identifies an adapter by its content. A *mix* is several adapters applied at once, each
with a weight. An *activated LoRA* applies only from its *invocation*, a fixed sequence of tokens.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from manylora.adapters.registry.registry import Entry
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.prompts import check_ids
from manylora.spec.errors import RequestError
from manylora.spec.pooling import TaskHead


@dataclass(frozen=True)
class Selection:
    """The adapters that one query runs with, and the tokenizer that goes with them."""

    tokenizer_info: TokenizerInfo
    adapters: tuple[tuple[str, float], ...] = ()  # digests and weights; none for the base model
    invocation: tuple[int, ...] = ()  # of an activated LoRA
    start: int = 0  # the first token of the prompt that the adapters apply to
    task_head: TaskHead | None = None  # of a classifier or an embedding adapter

    @property
    def digest(self) -> str | None:
        """The adapter's digest, or a digest of the whole mix. None for the base model.

        Replies report it as `adapter_digest`, so that a caller knows which weights answered.
        """
        match self.adapters:
            case ():
                return None
            case ((digest, 1.0),):
                return digest
        return hashlib.sha256(msgspec.msgpack.encode(("mix", self.adapters))).hexdigest()

    def invoked_by(self, prompt: list[int], base_vocab: int) -> "Selection":
        """Return the selection for this prompt.

        An activated LoRA applies from its last invocation on, and without one not at all.
        """
        if not self.invocation:
            return self
        start = _find_last(prompt, self.invocation)
        # The base model alone reads the tokens before the invocation, so they must be its tokens.
        # Without an invocation `start` is None, and the slice is the whole prompt.
        check_ids(prompt[:start], base_vocab, "prompt")
        if start is None:
            return Selection(self.tokenizer_info)
        return replace(self, start=start)


def select(
    requested: str | Mapping[str, float] | None,
    resolved: Mapping[str, tuple[Entry, TokenizerInfo]],
    base: TokenizerInfo,
) -> Selection:
    """Return the selection for a name, for a mix of names, or with None for the base model.

    `resolved` has the registry's entry and the tokenizer for each requested name.
    """
    if isinstance(requested, str):
        entry, tokenizer_info = resolved[requested]
        adapters = ((entry.digest, 1.0),)
        invocation = tuple(entry.invocation)
        return Selection(tokenizer_info, adapters, invocation, task_head=entry.task_head)

    # Several names may point to one adapter, and then their weights add up.
    weights_by_digest: dict[str, list[float]] = {}
    for name, weight in (requested or {}).items():
        if weight != 0:
            entry, tokenizer_info = resolved[name]
            _check_mixable(name, entry, tokenizer_info, base)
            weights_by_digest.setdefault(entry.digest, []).append(weight)

    # Sorting, and an exact sum, make a mix the same in whatever order its names came.
    members = []
    for digest, weights in sorted(weights_by_digest.items()):
        total = math.fsum(weights)
        if total != 0:
            members.append((digest, total))
    return Selection(base, tuple(members))


def _find_last(tokens: Sequence[int], wanted: Sequence[int]) -> int | None:
    """Return the index at which `wanted` last starts in `tokens`, if it is there."""
    # Searching the ids as text runs in C, and does not slow down on repetitive tokens.
    text = f",{','.join(map(str, tokens))},"
    offset = text.rfind(f",{','.join(map(str, wanted))},")
    if offset < 0:
        return None
    return text.count(",", 0, offset)


def _check_mixable(
    name: str, entry: Entry, tokenizer_info: TokenizerInfo, base: TokenizerInfo
) -> None:
    if entry.task_head is not None:
        reason = "is a classifier or an embedding, with a head of its own"
    elif entry.has_extras:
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
