"""Launch sizes, by rule from the shapes and the card. Measured on an H100."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import next_power_of_2

from manylora.ops.cuda.work import LONG, Plan
from manylora.ops.types import Shape


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1
    ranks: int = 16  # rank rows in one step of a fused expand


class Shrink(NamedTuple):
    depth: int  # inputs in one step of the loop
    programs: int  # K is split until about this many have work
    most_parts: int
    grid: int
    warps: int
    stages: int
    early: bool = False


class Expand(NamedTuple):
    columns: int
    grid: int
    warps: int
    stages: int
    early: bool = False


@dataclass(frozen=True)
class Tuning:
    processors: int
    shared_bytes: int  # the most that one program may have
    item_bytes: int
    early: bool  # programmatic dependent launch

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Tuning":
        if device.type != "cuda":  # the interpreter
            return cls(4, 227 * 1024, dtype.itemsize, False)
        card = torch.cuda.get_device_properties(device)
        shared = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(card.multi_processor_count, shared, dtype.itemsize, card.major >= 9)

    def shrink(self, shape: Shape, plan: Plan) -> Shrink:
        if plan is LONG:
            depth = (256 if self.shared_bytes > 160 * 1024 else 128) // self.item_bytes
            return Shrink(depth, 2 * self.processors, 8, 2 * self.processors, 4, 3)
        return Shrink(256 // self.item_bytes, 4 * self.processors, 16, 8 * self.processors, 4, 4)

    def expand(self, shape: Shape) -> Expand:
        return Expand(256, 16 * self.processors, 4, 1)

    def silu(self, shape: Shape) -> Tile:
        return self.resolve(shape)

    def resolve(self, shape: Shape) -> Tile:
        if shape.adapted and shape.prefill:
            return Tile(LONG.tokens, 64, 4)
        return Tile(1, 1024, 4)

    def rotary(self, shape: Shape) -> Tile:
        if shape.adapted and shape.prefill:
            return Tile(LONG.tokens, 0, 4)
        return Tile(16, 0, 4) if shape.rows > 16 else Tile(4, 0, 1)

    def norm(self, width: int) -> Tile:
        columns = next_power_of_2(width)
        return Tile(1, columns, min(max(columns // 512, 1), 16))

    def decode(self, group: int, dim: int) -> Tile:
        return Tile(max(16, next_power_of_2(group)), self._keys(64, dim, 3, 16), 4, 3)

    def prefill(self, group: int, dim: int) -> Tile:
        rows = max(128 if dim * self.item_bytes <= 256 else 32, next_power_of_2(group))
        return Tile(rows, self._keys(128, dim, 3, rows), 8 if rows >= 128 else 4, 3)

    def spare_parts(self, kv_heads: int) -> int:
        return max(2 * self.processors // kv_heads, 2)

    def _keys(self, most: int, dim: int, stages: int, queries: int) -> int:
        """The longest block of keys whose pipeline fits in shared memory."""
        room = self.shared_bytes // (next_power_of_2(dim) * self.item_bytes) - queries
        return max(min(most, next_power_of_2(room // (2 * stages) + 1) // 2), 16)
