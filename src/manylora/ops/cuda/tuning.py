"""Launch sizes, by rule from the shapes and the card. The rules were measured on an H100."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import next_power_of_2

from manylora.ops.cuda.work import LONG, Plan
from manylora.ops.types import Shape
from manylora.spec.pages import ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1
    ranks: int = 16  # rank rows in one step of a fused expand
    span: int = 1  # blocks of columns that one program takes


class Matmul(NamedTuple):
    columns: int
    depth: int
    warps: int
    stages: int
    parts: int  # of the inputs
    least_rows: int = 8
    most_rows: int = 64  # of one program


class Shrink(NamedTuple):
    depth: int  # inputs in one step of the loop
    programs: int  # K is split until about this many have work
    most_parts: int
    grid: int
    warps: int
    stages: int


class Expand(NamedTuple):
    columns: int
    grid: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tuning:
    processors: int
    shared_bytes: int  # the most that one program may have
    item_bytes: int
    early: bool  # programmatic dependent launch
    fp8: bool = True

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Tuning":
        if device.type != "cuda":  # the interpreter
            return cls(4, 227 * 1024, dtype.itemsize, False)
        card = torch.cuda.get_device_properties(device)
        shared = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
        fp8 = (card.major, card.minor) >= (8, 9)
        return cls(card.multi_processor_count, shared, dtype.itemsize, card.major >= 9, fp8)

    @property
    def _roomy(self) -> bool:
        """Whether two programs with deep pipelines fit in a multiprocessor's shared memory."""
        return self.item_bytes == 2 and self.shared_bytes > 220 * 1024

    def matmul(self, rows: int, outputs: int, inputs: int) -> Matmul | None:
        """None leaves the product to cuBLAS, which is better once arithmetic counts.

        All programs should run at once, with 5 to 15 MB of loads in flight between them.
        """
        if rows > 64 or not self._roomy:
            return None
        columns = 64 if rows > 16 else 32 if outputs >= 24 * self.processors else 16
        waves = ceil_div(outputs, columns) / self.processors
        parts = max(min(round(1 / waves), inputs // 2048), 1)
        if rows > 16:
            return Matmul(
                columns, *((128, 4, 4) if waves <= 1 else (64, 4, 3 if waves > 2 else 5)), parts
            )
        if waves > 4:
            return Matmul(columns, 128, 2, 3, parts)
        return Matmul(
            columns, 256, 4, 6 if waves <= 1 and inputs > 8192 else 4 if waves <= 2 else 3, parts
        )

    def matmul_codes(self, rows: int, outputs: int, inputs: int, depth: int) -> Matmul | None:
        """None unpacks the matrix for cuBLAS, which costs about one 16-bit read."""
        if rows > 256:
            return None
        stages = 3 if rows > 64 or not self._roomy else 4 if rows > 8 else 5
        if self._roomy and outputs >= 128 * self.processors:
            return Matmul(128, depth, 8 if rows > 64 else 4, stages, 1, most_rows=256)
        steps, most_rows = ceil_div(inputs, depth), 128 if self._roomy else 32
        most = self._parts(ceil_div(outputs, 64), steps, 3 if rows <= 16 else 2)
        parts = max(n for n in range(1, most + 1) if not steps % n) if rows <= most_rows else 1
        return Matmul(64, depth, 4, stages, parts, most_rows=most_rows)

    def matmul_fp8(self, rows: int, outputs: int, inputs: int, *groups: int) -> Matmul | None:
        """None leaves the product to torch, which takes a scale for each row of either side."""
        depth = math.gcd(*groups, 128)
        if rows <= 64:
            parts = self._parts(ceil_div(outputs, 64), ceil_div(inputs, depth), 2)
            return Matmul(64, depth, 4, 5 if self._roomy else 3, parts, 16)
        if any(groups) or outputs % 16 or inputs % 16 or not (self.early and self.item_bytes == 2):
            return Matmul(128, depth, 4, 3 if self._roomy else 2, 1)
        return None

    def grouped(self, share: float, depth: int) -> Matmul:
        """`share` is the pairs that an expert gets on average."""
        most = 32 if not self._roomy else 64 if depth else 128
        rows = min(max(next_power_of_2(math.ceil(1.5 * share)), 16), most)
        if rows > 32:
            return Matmul(128, depth or 64, 8 if rows > 64 else 4, 3 if depth else 4, 1, rows, rows)
        return Matmul(
            64, depth or 256 // self.item_bytes, 4, 4 if self._roomy else 2, 1, rows, rows
        )

    def _parts(self, blocks: int, steps: int, each: int) -> int:
        """So many that a multiprocessor has about `each` programs, of at least four steps."""
        return max(min(round(each * self.processors / blocks), steps // 4, 8), 1)

    def shrink(self, shape: Shape, plan: Plan) -> Shrink:
        if plan is LONG:
            return Shrink(128 // self.item_bytes, self.processors, 8, 2 * self.processors, 4, 6)
        programs = (3 if shape.rows <= 16 else 2 if shape.rows <= 128 else 4) * self.processors
        return Shrink(
            512 // self.item_bytes,
            programs,
            16,
            (4 if shape.rows <= 128 else 8) * self.processors,
            2,
            3,
        )

    def expand(self) -> Expand:
        return Expand(256, 32 * self.processors, 2, 3)

    def silu(self, shape: Shape) -> Tile:
        long = shape.prefill and shape.rows >= 512 and self._roomy
        if long and shape.adapted and not shape.special:
            return Tile(64, 64, 8, stages=3, ranks=32, span=8)
        if shape.adapted and shape.prefill:
            return Tile(32, 64, 4, ranks=32)
        return Tile(1, 1024, 4) if shape.rows <= 2**15 else Tile(32, 128, 4)  # a grid has a limit

    def resolve(self, shape: Shape) -> Tile:
        if shape.adapted and shape.prefill:
            return Tile(64, 64, 4, ranks=64)
        return Tile(1, 1024, 4)

    def rotary(self, shape: Shape) -> Tile:
        if shape.adapted and shape.prefill:
            return Tile(32, 0, 4, ranks=32)
        return Tile(16, 0, 4) if shape.rows > 16 else Tile(4, 0, 1)

    def norm(self, width: int) -> Tile:
        columns = next_power_of_2(width)
        return Tile(1, columns, min(max(columns // 512, 1), max(columns // 1024, 16), 32))

    def decode(self, group: int, dim: int, programs: int, kv_bytes: int) -> Tile:
        if dim > 256:
            return self._latent(16)
        if kv_bytes == 1 and programs >= 8 * self.processors and group <= 16 and dim <= 128:
            return Tile(16, 32, 1, 3)  # one warp converts keys from FP8 without waiting for others
        return Tile(max(16, next_power_of_2(group)), self._keys(64, dim, 3, 16), 4, 3)

    def prefill(self, group: int, dim: int) -> Tile:
        if dim > 256:
            return self._latent(32 if self._roomy else 16)
        rows = max(64 if dim * self.item_bytes <= 256 else 32, next_power_of_2(group))
        return Tile(rows, self._keys(64, dim, 3, rows), 4, 3)

    def _latent(self, rows: int) -> Tile:
        return Tile(rows, 32 if self._roomy else 16, 8, 2 if self.item_bytes == 2 else 1)

    def spare_parts(self, kv_heads: int) -> int:
        return max(2 * self.processors // kv_heads, 2)

    def _keys(self, most: int, dim: int, stages: int, queries: int) -> int:
        """The longest block of keys whose pipeline fits in shared memory."""
        room = self.shared_bytes // (next_power_of_2(dim) * self.item_bytes) - queries
        return max(min(most, next_power_of_2(room // (2 * stages) + 1) // 2), 16)
