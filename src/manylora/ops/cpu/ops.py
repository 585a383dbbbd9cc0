"""Launches the Numba kernels.

The dtype is that of weights, adapters and the KV cache. Activations are always float32.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops.cpu import fused, products, sampling
from manylora.ops.cpu.launch import Kernel
from manylora.ops.cpu.tiles import DOTS, PANEL, TILE_ROWS
from manylora.ops.cpu.vectors import CONVERTS_FLOAT16, LANES
from manylora.ops.plain import Ops
from manylora.ops.types import Batch, Ints, Pending, Rotation, Shape, Spans
from manylora.spec.errors import ModelError
from manylora.spec.pages import UNIT, PageLayout, ceil_div
from manylora.spec.plan import Limits
from manylora.spec.sites import Site, Sites

_FEW_ROWS = 8  # up to here a product waits for memory, and bfloat16 instructions gain nothing
_X_ITEMS = 2**16  # of the rows that one task multiplies, which should stay in a core's own cache
_TOY_MATRIX = 2**17
_DEPTH = 2**20


def multiplies_bfloat16() -> bool:
    """Whether torch's products can use bfloat16 instructions here. All with AMX have these."""
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


class Packed(NamedTuple):
    data: Tensor  # panels, or the matrix as it came
    outputs: int
    inputs: int
    kernel: Kernel


class CpuOps(Ops):
    def __init__(
        self,
        sites: Sites,
        layout: PageLayout,
        limits: Limits,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        if dtype == torch.float16 and not CONVERTS_FLOAT16:
            raise ModelError("this processor has no float16 instructions; use --dtype float32.")
        super().__init__(sites, layout, limits, device, dtype)
        self._native = dtype == torch.bfloat16 and multiplies_bfloat16()
        # A toy model's kernels end before a second thread has woken.
        self._threads = max(len(s.inputs) * s.bounds[-1] for s in sites) > _TOY_MATRIX
        self._kernels: dict[tuple[Callable[..., None], torch.dtype], Kernel] = {}
        self._add_terms = self._kernel(products.add_terms, dtype)
        self._add_norm = self._kernel(fused.add_norm, dtype)
        self._silu_mul = self._kernel(fused.silu_mul, torch.float32)
        self._rotate_store = self._kernel(fused.rotate_store, dtype)
        self._attend = self._kernel(fused.attend, dtype)
        self._sample = self._kernel(sampling.sample, torch.float32)
        self._layer_items = torch.Size(layout.kv_shape[1:]).numel()
        self._states = _empty(limits.tokens, sites.heads, 2)

    def compiled(self) -> int:
        return len(self._kernels)

    def capacity(self, shape: Shape) -> dict[str, int]:
        return {"runs": 4 * shape.rows, "tiles": 3 * shape.rows * shape.adapted}

    def work(self, shape: Shape, spans: Spans) -> dict[str, Ints]:
        runs = [
            (row + at, min(fused.ROWS, size - at), start + at, table)
            for row, size, start, table in np.stack(spans[:4], 1).tolist()
            for at in reversed(range(0, size, fused.ROWS))  # the longest tasks first
        ]
        lists = {"runs": _padded(runs, shape.rows, 4)}
        if shape.adapted:
            tiles = [
                (adapter, row + at, min(products.TERM_ROWS, size - at))
                for adapter, row, size, *_ in spans.segments().tolist()
                for at in range(0, size, products.TERM_ROWS)
            ]
            lists["tiles"] = _padded(tiles, shape.rows, 3)
        return lists

    def pack(self, matrix: Tensor) -> Packed:
        # torch's products cannot read panels, and a second copy would double the model's size.
        data = matrix if self._native else products.to_panels(matrix)
        task = products.multiply_plain if self._native else products.multiply_panels
        return Packed(data, matrix.shape[0], matrix.shape[1], self._kernel(task, data.dtype))

    def matmul(self, x: Tensor, packed: Packed) -> Tensor:
        (data, outputs, inputs, kernel), rows = packed, x.shape[0]
        if self._native and rows > _FEW_ROWS:
            return F.linear(x.bfloat16(), data).float()
        step = DOTS if self._native else PANEL
        padded, blocks = ceil_div(outputs, step) * step, ceil_div(outputs, products.BLOCK_COLUMNS)
        out = _empty(rows, padded)
        if self._native:
            kernel(blocks, out, x.float(), data, rows, inputs, outputs)
        else:
            parts = ceil_div(rows, max(_X_ITEMS // inputs, 8 * TILE_ROWS))
            height = ceil_div(rows, parts * TILE_ROWS) * TILE_ROWS
            kernel(
                blocks * ceil_div(rows, height), out, x.float(), data,
                rows, inputs, padded, data.shape[2], height, _DEPTH,
            )  # fmt: skip
        return out if padded == outputs else out[:, :outputs].contiguous()

    def project(
        self,
        x: Tensor,
        base: Callable[[Tensor], Tensor],
        site: Site,
        bias: Tensor | None,
        batch: Batch,
    ) -> Pending:
        """Nothing runs beside the base product here, so its output gets all terms at once."""
        y = base(x).float()
        if batch.shape.adapted:
            bounds, slices, piece = site.bounds, len(site.slices), self.layout.piece
            lookup = site is self.sites.embedding
            self._add_terms(
                _most_tiles(batch, products.TERM_ROWS) * slices,
                y, None if lookup else x.float(), x if lookup else None,
                self.items, self.words, batch.work["tiles"], site.index, slices,
                len(site.inputs), bounds[-1], bounds[1], bounds[-1] - bounds[-2],
                piece * lookup, piece if site is self.sites.head else bounds[-1],
                UNIT // self.layout.item_bytes,
            )  # fmt: skip
        return Pending(y if bias is None else y.add_(bias), site, batch)

    def add_norm(
        self, pending: Pending, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        x = self.resolve(pending)
        rows, width = x.shape
        out, total = _empty(rows, width), x if residual is None else residual
        tasks = ceil_div(rows, fused.ROWS)
        self._add_norm(tasks, out, x, total, weight, rows, width, residual is not None, eps)
        return out, total

    def silu_mul(self, pending: Pending) -> Tensor:
        rows, width = pending.batch.shape.rows, pending.site.bounds[1]
        out = _empty(rows, width)
        self._silu_mul(rows, out, self.resolve(pending), width)
        return out

    def rotate_store(self, pending: Pending, rotation: Rotation, layer: int) -> Tensor:
        batch, sites, dim = pending.batch, self.sites, self.layout.kv_shape[-1]
        queries = _empty(batch.shape.rows, sites.heads, dim)
        self._rotate_store(
            batch.shape.rows, queries, self.resolve(pending), rotation.table, batch.positions,
            rotation.norms, self.items, batch.cells, layer * self._layer_items,
            self.layout.page_items, sites.heads, sites.kv_heads, dim, rotation.table.shape[2],
            rotation.interleaved, rotation.norms is not None, rotation.eps,
        )  # fmt: skip
        return queries

    def attend(self, q: Tensor, layer: int, window: int | None, batch: Batch) -> Tensor:
        rows, heads, dim = q.shape
        out, kv_heads = _empty(rows, heads * dim), self.sites.kv_heads
        self._attend(
            _most_tiles(batch, fused.ROWS) * kv_heads, out, q, self._states, self.items,
            batch.pages, batch.work["runs"], layer * self._layer_items, self.layout.page_items,
            heads, kv_heads, dim, window or self.limits.length,
        )  # fmt: skip
        return out

    def sample(self, logits: Tensor, choices: Tensor) -> Tensor:
        rows, vocab = logits.shape
        out, padded = torch.empty(rows, dtype=torch.int32), ceil_div(vocab, LANES) * LANES
        self._sample(rows, out, logits.float(), choices, _empty(rows, 2, padded), vocab, padded)
        return out

    def _kernel(self, task: Callable[..., None], item: torch.dtype) -> Kernel:
        if (task, item) not in self._kernels:
            self._kernels[task, item] = Kernel(task, item, self._threads)
        return self._kernels[task, item]


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def _padded(entries: Sequence[tuple[int, ...]], rows: int, words: int) -> Ints:
    """A list with an entry for each row. Those that are not needed are empty."""
    padded = np.zeros((rows, words), np.int32)
    padded[: len(entries)] = np.reshape(entries, (-1, words))
    return padded.ravel()


def _most_tiles(batch: Batch, size: int) -> int:
    spans = len(batch.spans.row)
    return spans + (batch.shape.rows - spans) // size
