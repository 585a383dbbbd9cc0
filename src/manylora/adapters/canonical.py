"""The one form that every adapter takes once it has been read and checked."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor


@dataclass(frozen=True)
class Lora:
    """Adds `scale * (x @ a.T) @ b` to a module's output. An embedding's x is one-hot."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [rank, outputs]: PEFT's B, transposed
    scale: float


@dataclass(frozen=True)
class Adapter:
    digest: str  # SHA-256, in hex
    modules: dict[str, Lora]  # by the paths of `Sites.modules`; finite, in the engine's dtype

    @property
    def rank(self) -> int:
        return max(len(lora.a) for lora in self.modules.values())


class _Header(msgspec.Struct):
    digest: str
    dtype: str
    modules: dict[str, tuple[int, int, int, float]]  # rank, inputs, outputs, scale


def encode(adapter: Adapter) -> list[memoryview]:
    """A header, and all weights in one buffer, to send to another process."""
    loras = adapter.modules.values()
    weights = torch.cat([side.reshape(-1) for lora in loras for side in (lora.a, lora.b)])
    shapes = {
        path: (len(lora.a), lora.a.shape[1], lora.b.shape[1], lora.scale)
        for path, lora in adapter.modules.items()
    }
    header = _Header(adapter.digest, str(weights.dtype).removeprefix("torch."), shapes)
    return [memoryview(msgspec.msgpack.encode(header)), weights.view(torch.uint8).numpy().data]


def decode(frames: Sequence[memoryview]) -> Adapter:
    """The reverse of `encode`. The tensors are views of the second frame."""
    header = msgspec.msgpack.decode(frames[0], type=_Header)
    weights = torch.frombuffer(frames[1], dtype=getattr(torch, header.dtype))
    sizes = [rank * width for rank, *widths, _ in header.modules.values() for width in widths]
    sides = iter(weights.split(sizes))
    modules = {
        path: Lora(next(sides).view(rank, -1), next(sides).view(rank, -1), scale)
        for path, (rank, _, _, scale) in header.modules.items()
    }
    return Adapter(header.digest, modules)
