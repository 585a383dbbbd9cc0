"""Launches the Numba kernels.

The dtype is that of weights, adapters and the KV cache. Activations are always float32.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops.cpu import fused, products, sampling
from manylora.ops.cpu.launch import Kernel
from manylora.ops.cpu.memory import Arena, prefer_huge_pages
from manylora.ops.cpu.tiles import DOTS, PANEL, TILE_ROWS
from manylora.ops.cpu.vectors import CONVERTS_FLOAT16, LANES
from manylora.ops.plain import Ops
from manylora.ops.types import GELU, Batch, Ints, Pending, Rotation, Rounded, Shape, Spans
from manylora.spec.errors import ModelError
from manylora.spec.messages import MAX_MIX
from manylora.spec.pages import UNIT, PageLayout, ceil_div
from manylora.spec.plan import Limits
from manylora.spec.shards import Site
from manylora.spec.sites import Sites

_FEW_ROWS = 8  # up to here a product waits for memory, and bfloat16 instructions gain nothing
#: With AMX, torch fills a row's last tile from the next row and multiplies that by 0. Unless rows
#: are whole tiles, one request's NaN or infinity therefore reaches another.
_AMX_INPUTS = 32
_X_ITEMS = 2**16  # of the rows that one task multiplies, which should stay in a core's own cache
_TOY_MATRIX = 2**17
_TASK_PRODUCTS = 2**22


def multiplies_bfloat16() -> bool:
    """Whether torch's products can use bfloat16 instructions here. All with AMX have these."""
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


class Packed(NamedTuple):
    data: Tensor  # panels, or if `native` the matrix with its rows padded
    native: bool  # many rows are multiplied by torch, with bfloat16 instructions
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
        self.activations = torch.float32
        self._native = dtype == torch.bfloat16 and multiplies_bfloat16()
        # A toy model's kernels end before a second thread has woken.
        self._threads = max(len(s.inputs) * s.bounds[-1] for s in sites) > _TOY_MATRIX
        self._kernels: dict[tuple[Callable[..., None], torch.dtype], Kernel] = {}
        self._add_terms = self._kernel(products.add_terms, dtype)
        self._norm = self._kernel(fused.add_norm, torch.float32)
        self._gate_mul = self._kernel(fused.gate_mul, torch.float32)
        self._rotate_store = self._kernel(fused.rotate_store, dtype)
        self._attend = self._kernel(fused.attend, dtype)
        self._sample = self._kernel(sampling.sample, torch.float32)
        self._arena = Arena()
        self._empty = torch.empty(0, dtype=torch.float32).new_empty  # half the time of torch.empty
        self._states = self._empty(limits.tokens, sites.heads, 2)

    def attach(self, pool: Tensor) -> None:
        prefer_huge_pages(pool)
        super().attach(pool)

    def compiled(self) -> int:
        return len(self._kernels)

    def capacity(self, shape: Shape) -> dict[str, int]:
        members = MAX_MIX if shape.special else shape.adapted
        return {"runs": 4 * shape.rows, "tiles": 4 * shape.rows * members}

    def work(self, shape: Shape, spans: Spans) -> dict[str, Ints]:
        runs = [
            (row + at, min(fused.ROWS, size - at), start + at, sequence)
            for row, size, start, sequence in np.stack(spans[:4], 1).tolist()
            for at in reversed(range(0, size, fused.ROWS))  # the longest tasks first
        ]
        lists = {"runs": _padded(runs, shape.rows, 4)}
        if shape.adapted:
            # A list for each place in a mix, since tasks of one launch must not share rows.
            tiles: list[list[tuple[int, ...]]] = [[] for _ in range(_most_members(spans))]
            for adapter, _, weight, member, row, size, *_ in np.transpose(
                spans.segments()
            ).tolist():
                tiles[member] += [
                    (adapter, row + at, min(products.TERM_ROWS, size - at), weight)
                    for at in range(0, size, products.TERM_ROWS)
                ]
            lists["tiles"] = np.concatenate([_padded(each, shape.rows, 4) for each in tiles])
        return lists

    def pack(self, matrix: Tensor, logits: bool = False) -> Packed:
        # torch's products round to bfloat16. Done to the logits, that errs twice as much as all
        # other rounding together, so they stay with our kernel.
        native = self._native and not logits
        # They cannot read panels either, and a second copy would double the model's size.
        data = self._arena.keep(_whole_tiles(matrix) if native else products.to_panels(matrix))
        task = products.multiply_plain if native else products.multiply_panels
        outputs, inputs = matrix.shape
        return Packed(data, native, outputs, inputs, self._kernel(task, data.dtype))

    def matmul(self, x: Tensor, packed: Packed) -> Tensor:
        (data, native, outputs, inputs, kernel), rows = packed, x.shape[0]
        if not native:
            tasks, padded, *block = _blocks(rows, inputs, outputs, torch.get_num_threads())
            out = self._empty(rows, padded)
            kernel(tasks, out, x.float(), data, rows, inputs, padded, data.shape[2], *block)
        elif rows <= _FEW_ROWS:
            out = self._empty(rows, padded := ceil_div(outputs, DOTS) * DOTS)
            tasks = ceil_div(outputs, products.PLAIN_COLUMNS)
            kernel(tasks, out, _whole_tiles(x.float()), data, rows, data.shape[1], outputs)
        else:
            return F.linear(_whole_tiles(x.bfloat16()), data).float()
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
        y, special = base(x).float(), batch.shape.special
        if special:
            self._use_own_rows(x, site, batch, y)
        for member in range(_most_members(batch.spans) if special else batch.shape.adapted):
            tiles = batch.work["tiles"][4 * len(y) * member :] if member else batch.work["tiles"]
            bounds, slices, piece = site.bounds, len(site.slices), self.layout.piece
            lookup = site is self.sites.embedding
            self._add_terms(
                _most_tiles(batch, products.TERM_ROWS) * slices,
                y, None if lookup else x.float(), x if lookup else None,
                self.items, self.words, tiles, site.index, slices,
                len(site.inputs), bounds[-1], bounds[1], bounds[-1] - bounds[-2],
                piece * lookup, piece if site is self.sites.head else bounds[-1],
                UNIT // self.layout.item_bytes,
            )  # fmt: skip
        if special:
            self._use_own_vectors(y, site, batch)
        return Pending(y if bias is None else y.add_(bias), site, batch)

    def _add_norm(
        self,
        pending: Pending,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        entry: int,
        rounded: Rounded | None,
    ) -> tuple[Tensor, Tensor]:
        if pending.batch.shape.special:  # each row may have its own weight
            return super()._add_norm(pending, residual, weight, eps, entry, rounded)
        x = self.resolve(pending)
        rows, width = x.shape
        out, total = self._empty(rows, width), x if residual is None else residual
        tasks = ceil_div(rows, fused.ROWS)
        self._norm(tasks, out, x, total, weight.float(), rows, width, residual is not None, eps)
        return out, total

    def gate_mul(
        self, pending: Pending, rounded: Rounded | None = None, gelu: bool = False
    ) -> Tensor:
        rows, width = len(pending.base), pending.site.bounds[1]
        out = self._empty(rows, width)
        self._gate_mul(rows, out, self.resolve(pending), width, *(GELU if gelu else (1, 0)))
        return out

    def rotate_store(self, pending: Pending, rotation: Rotation, layer: int) -> Tensor:
        own_norms = pending.batch.shape.special and rotation.norms is not None
        if own_norms or self.kv[layer].dtype != self.dtype:
            return super().rotate_store(pending, rotation, layer).contiguous()
        batch, sites, cache = pending.batch, self.sites, self.layout.layers[layer]
        _, planes, _, dim = cache.shape
        norms = None if rotation.norms is None else rotation.norms.float()
        queries = self._empty(batch.shape.rows, sites.heads, dim)
        self._rotate_store(
            batch.shape.rows, queries, self.resolve(pending), rotation.table, batch.positions,
            norms, self.items, batch.slot_mappings[cache.table], cache.offset,
            self.layout.page_items, sites.heads, sites.kv_heads, planes, dim,
            rotation.table.shape[2], rotation.interleaved, rotation.norms is not None, rotation.eps,
        )  # fmt: skip
        return queries

    def attend(
        self, q: Tensor, layer: int, window: int | None, batch: Batch, scale: float | None = None
    ) -> Tensor:
        if self.kv[layer].dtype != self.dtype:  # no CPU has FP8 instructions
            return super().attend(q, layer, window, batch, scale)
        rows, heads, dim = q.shape
        cache = self.layout.layers[layer]
        out, kv_heads = self._empty(rows, heads * dim), self.sites.kv_heads
        self._attend(
            _most_tiles(batch, fused.ROWS) * kv_heads, out, q, self._states, self.items,
            batch.pages, batch.table_starts[cache.table], batch.work["runs"], cache.offset,
            self.layout.page_items,
            heads, kv_heads, cache.shape[1], dim, window or self.limits.length,
            scale or dim**-0.5,
        )  # fmt: skip
        return out

    def sample(self, logits: Tensor, choices: Tensor) -> Tensor:
        rows, vocab = logits.shape
        out, padded = torch.empty(rows, dtype=torch.int32), ceil_div(vocab, LANES) * LANES
        self._sample(
            rows,
            out,
            logits.float().contiguous(),
            choices,
            self._empty(rows, 2, padded),
            vocab,
            padded,
        )
        return out

    def _kernel(self, task: Callable[..., None], item: torch.dtype) -> Kernel:
        if (task, item) not in self._kernels:
            self._kernels[task, item] = Kernel(task, item, self._threads)
        return self._kernels[task, item]


@lru_cache(maxsize=64)
def _blocks(rows: int, inputs: int, outputs: int, threads: int) -> tuple[int, int, int, int]:
    """A product with panels: its tasks, its padded outputs, and a task's height and width."""
    parts = ceil_div(rows, max(_X_ITEMS // inputs, 8 * TILE_ROWS))
    height, panels = ceil_div(rows, parts * TILE_ROWS) * TILE_ROWS, ceil_div(outputs, PANEL)
    # Each task starts a new stream from memory, but long tasks end at different times.
    width = min(ceil_div(panels, 2 * threads), ceil_div(_TASK_PRODUCTS, height * inputs * PANEL))
    return ceil_div(rows, height) * ceil_div(panels, width), panels * PANEL, height, width * PANEL


def _whole_tiles(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, missing)) if (missing := -rows.shape[1] % _AMX_INPUTS) else rows


def _padded(entries: Sequence[tuple[int, ...]], rows: int, words: int) -> Ints:
    """A list with an entry for each row. Those that are not needed are empty."""
    padded = np.zeros((rows, words), np.int32)
    padded[: len(entries)] = np.reshape(entries, (-1, words))
    return padded.ravel()


def _most_members(spans: Spans) -> int:
    return int(np.bincount(spans.members[:, 0], minlength=1).max(initial=1))


def _most_tiles(batch: Batch, size: int) -> int:
    spans = len(batch.spans.row)
    return spans + (batch.shape.rows - spans) // size
