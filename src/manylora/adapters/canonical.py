"""The one form that every adapter takes once it has been read and checked.

With an adapter, a module computes `gain * (base(x) + lora(x)) + bias + shift`, where `base` has
the adapter's own `rows` in place of the model's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from manylora.adapters.pacing import paced

_ALIGN = 16  # bytes


@dataclass(frozen=True)
class Lora:
    """`scale * (x @ a.T) @ b`. An embedding's x is one-hot."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [rank, outputs]: PEFT's B, transposed
    scale: float
    ranks: tuple[int, ...] = ()  # for routed experts, each one's: their rows follow each other

    @property
    def rank(self) -> int:
        return max(self.ranks, default=len(self.a))

    def of_experts(self, first: int, end: int) -> "Lora":
        rows = slice(sum(self.ranks[:first]), sum(self.ranks[:end]))
        return Lora(self.a[rows], self.b[rows], self.scale, self.ranks[first:end])


@dataclass(frozen=True)
class Rows:
    """Tokens whose rows in the embedding or the head are the adapter's own."""

    ids: Tensor  # [tokens], int32, ascending
    values: Tensor  # [tokens, hidden]


@dataclass(frozen=True)
class Adapter:
    """Keys are the paths of `Sites.modules` or `Sites.norms`. All values are finite.

    Matrices are in the engine's dtype, and vectors in float32. Along the vocabulary they are
    `vocab` long, and both ends have rows for every token past the base's.
    """

    digest: str  # SHA-256, in hex
    modules: dict[str, Lora]
    gains: dict[str, Tensor] = field(default_factory=dict)  # [outputs]: DoRA's magnitude / norm
    shifts: dict[str, Tensor] = field(default_factory=dict)  # [outputs]: added to the base's bias
    norms: dict[str, Tensor] = field(default_factory=dict)  # weights in place of the base's
    rows: dict[str, Rows] = field(default_factory=dict)
    vocab: int | None = None  # if it differs from the base's; at most `Sites.vocab`
    # The front alone needs these two.
    invocation: tuple[int, ...] = ()  # activated LoRA: it applies from their last occurrence on
    text: dict[str, bytes] = field(default_factory=dict)  # its tokenizer's files, by name

    @property
    def rank(self) -> int:
        return max((lora.rank for lora in self.modules.values()), default=0)

    @property
    def special(self) -> bool:
        """Whether it does more to the model than add low-rank terms."""
        return bool(self.gains or self.shifts or self.norms or self.rows or self.vocab)

    def tensors(self) -> Iterator[Tensor]:
        for lora in self.modules.values():
            yield from (lora.a, lora.b)
        for vectors in (self.gains, self.shifts, self.norms):
            yield from vectors.values()
        for rows in self.rows.values():
            yield from (rows.ids, rows.values)


class _Header(msgspec.Struct):
    digest: str
    vocab: int | None
    scales: dict[str, tuple[float, tuple[int, ...]]]  # with the ranks
    paths: tuple[list[str], list[str], list[str], list[str]]  # gains, shifts, norms, rows
    tensors: list[tuple[int, str, list[int]]]  # as `Adapter.tensors` yields them: byte, type, shape


def encode(adapter: Adapter) -> list[memoryview]:
    """A header, and all tensors in one buffer, to send to an engine."""
    tensors = list(adapter.tensors())
    weights, starts = _in_one_buffer(list({id(tensor): tensor for tensor in tensors}.values()))
    header = _Header(
        adapter.digest,
        adapter.vocab,
        {path: (lora.scale, lora.ranks) for path, lora in adapter.modules.items()},
        (list(adapter.gains), list(adapter.shifts), list(adapter.norms), list(adapter.rows)),
        [(starts[id(t)], str(t.dtype).removeprefix("torch."), list(t.shape)) for t in tensors],
    )
    return [memoryview(msgspec.msgpack.encode(header)), weights.numpy().data]


def _in_one_buffer(tensors: list[Tensor]) -> tuple[Tensor, dict[int, int]]:
    """Bytes, and where each tensor starts. Those that lie close together are not copied."""
    if tensors and all(t.is_contiguous() for t in tensors):
        storage = tensors[0].untyped_storage()
        starts = {id(t): t.data_ptr() - storage.data_ptr() for t in tensors}
        first = min(starts.values()) // _ALIGN * _ALIGN
        end = max(starts[id(t)] + t.nbytes for t in tensors)
        shared = all(t.untyped_storage().data_ptr() == storage.data_ptr() for t in tensors)
        if shared and end - first <= sum(t.nbytes + 4 * _ALIGN for t in tensors):
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            return whole[first:end], {key: start - first for key, start in starts.items()}
    parts, starts, end = [np.zeros(_ALIGN, np.uint8)], {}, _ALIGN
    for tensor in paced(tensors):
        starts[id(tensor)], gap = end, -tensor.nbytes % _ALIGN
        parts += [tensor.reshape(-1).view(torch.uint8).numpy(), parts[0][:gap]]
        end += tensor.nbytes + gap
    # numpy asks for huge pages, which are much quicker to touch first.
    return torch.from_numpy(np.concatenate(parts)), starts


def decode(frames: Sequence[memoryview]) -> Adapter:
    """The reverse of `encode`. The tensors are views of the second frame."""
    header = msgspec.msgpack.decode(frames[0], type=_Header)
    made: dict[Any, Tensor] = {}  # what was one tensor is one again, and is stored once

    def tensor(start: int, kind: str, shape: list[int]) -> Tensor:
        dtype, count = getattr(torch, kind), torch.Size(shape).numel()
        if not count:  # a rank's share can be empty
            return torch.empty(shape, dtype=dtype)
        view = torch.frombuffer(frames[1], dtype=dtype, count=count, offset=start).view(shape)
        return made.setdefault((start, kind, *shape), view)

    tensors = (tensor(*each) for each in paced(header.tensors))
    modules = {path: Lora(next(tensors), next(tensors), *s) for path, s in header.scales.items()}
    gains, shifts, norms = ({path: next(tensors) for path in paths} for paths in header.paths[:3])
    rows = {path: Rows(next(tensors), next(tensors)) for path in header.paths[3]}
    return Adapter(header.digest, modules, gains, shifts, norms, rows, header.vocab)
