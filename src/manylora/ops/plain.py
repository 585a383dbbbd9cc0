"""Every op in plain torch. This is what the kernels must equal, and what other devices run."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops import plain_experts, plain_sampling
from manylora.ops.quantized import FP8, Quantized, Rounding, to_fp8
from manylora.ops.types import (
    Activation,
    Batch,
    Ints,
    Pending,
    Rotation,
    Rounded,
    Routes,
    Shape,
    Spans,
)
from manylora.parallel.group import Group
from manylora.spec.model import Experts
from manylora.spec.pages import (
    A_ROWS,
    B_ROWS,
    ENTRY_WORDS,
    EXPERT_BOUNDS,
    GAINS,
    OWN_ROWS,
    PAGE_TOKENS,
    RANK_BOUNDS,
    SCALES,
    SHIFTS,
    UNIT,
    PageLayout,
    ceil_div,
)
from manylora.spec.plan import Limits
from manylora.spec.shards import Site
from manylora.spec.sites import Sites


class Ops:
    """A faster backend is a subclass that overrides what it has kernels for."""

    group: Group | None = None  # the ranks, if this is one of several
    emulates_rounding = False  # whether products without FP8 kernels round their inputs as those do

    def __init__(
        self,
        sites: Sites,
        layout: PageLayout,
        limits: Limits,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.sites, self.layout, self.limits = sites, layout, limits
        self.device, self.dtype = device, dtype
        self.activations = dtype
        self.attach(torch.zeros(1, layout.page_bytes, dtype=torch.uint8, device=device))

    def attach(self, pool: Tensor) -> None:
        """Work on this pool, [pages, bytes], from now on."""
        self.pool = pool
        self.items, self.words = pool.view(self.dtype).view(-1), pool.view(torch.int32).view(-1)
        pages = pool.view(FP8 if self.layout.kv_bytes == 1 else self.dtype)
        #: For each layer, [pages, KV heads, key or value, token, head dimension].
        self.kv = [
            pages.narrow(1, layer.offset, math.prod(layer.shape)).unflatten(1, layer.shape)
            for layer in self.layout.layers
        ]

    def compiled(self) -> int:
        """How many kernels have been compiled or loaded so far."""
        return 0

    def capacity(self, shape: Shape) -> dict[str, int]:
        """The most words in each list that `work` returns."""
        return {}

    def work(self, shape: Shape, spans: Spans) -> dict[str, Ints]:
        """Lists that tell kernels what to do in this step."""
        return {}

    def pack(self, matrix: Tensor, logits: bool = False) -> Any:
        """A dense weight, [outputs, inputs], in the form that `matmul` wants.

        If its products are `logits`, they keep the whole precision of the activations.
        """
        return matrix

    def matmul(self, x: Tensor, packed: Any) -> Tensor:
        return F.linear(x, packed)

    def pack_quantized(
        self, matrix: Quantized, logits: bool = False
    ) -> tuple[Any, Rounding | None]:
        """The form that `matmul_quantized` wants, and how it will round its inputs."""
        dense = matrix.dequantize().to(self.device, self.dtype)
        return self.pack(dense, logits), matrix.rounding if self.emulates_rounding else None

    def matmul_quantized(
        self, x: Tensor, packed: Any, rounding: Rounding | None, rounded: Rounded | None
    ) -> Tensor:
        return self.matmul(rounding(x) if rounding else x, packed)

    def room_to_round(self, pending: Pending, width: int, how: Rounding | None) -> Rounded | None:
        """If this is not None, the op that finishes `pending` fills it, when it is given it."""
        return None

    def project(
        self,
        x: Tensor,
        base: Callable[[Tensor], Tensor],
        site: Site,
        bias: Tensor | None,
        batch: Batch,
    ) -> Pending:
        """`base(x)`, with each row's adapter's term. The embedding's x is token ids."""
        y = base(x)
        if not batch.shape.adapted:
            return Pending(y, site, batch, bias)
        self._use_own_rows(x, site, batch, y)
        delta, segments = torch.zeros_like(y), batch.spans.segments()
        fields = segments.adapter, segments.weight.view(np.float32), segments.row, segments.size
        for adapter, weight, row, size in zip(*(each.tolist() for each in fields), strict=True):
            self._term(x[row : row + size], adapter, weight, site, delta[row : row + size])
        return Pending(y, site, batch, bias, delta, own=batch.shape.special)

    def resolve(self, pending: Pending) -> Tensor:
        y = pending.base if pending.delta is None else pending.base + pending.delta
        if pending.own:
            y = self._use_own_vectors(y.clone(), pending.site, pending.batch)
        return y if pending.bias is None else y + pending.bias

    def total(self, pending: Pending) -> Tensor:
        """Resolved, and summed over the ranks."""
        y = self.resolve(pending)
        return self.group.sum(y) if self.group and not pending.whole else y

    def scaled(self, pending: Pending, scale: float) -> Pending:
        if scale == 1:
            return pending
        return Pending(self.resolve(pending) * scale, pending.site, pending.batch)

    def add_norm(
        self,
        pending: Pending,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        entry: int = 0,
        rounded: Rounded | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The normed sum, of all ranks, and the sum, which may take the place of `residual`.

        `entry` is the norm's, in the directories of adapters that have their own weight for it.
        """
        if self.group and self.group.sums and not pending.whole:
            pending = Pending(self.total(pending), pending.site, pending.batch)
        return self._add_norm(pending, residual, weight, eps, entry, rounded)

    def _add_norm(
        self,
        pending: Pending,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        entry: int,
        rounded: Rounded | None,
    ) -> tuple[Tensor, Tensor]:
        total = self.resolve(pending) if residual is None else self.resolve(pending) + residual
        return _norm(total, self._norm_weights(weight, entry, pending.batch), eps), total

    def gate_mul(
        self, pending: Pending, rounded: Rounded | None = None, gelu: bool = False
    ) -> Tensor:
        gate, up = self.resolve(pending).chunk(2, 1)
        return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up

    def rotate_store(self, pending: Pending, rotation: Rotation, layer: int) -> Tensor:
        """Turn queries and keys, cache keys and values, and return queries [rows, heads, dim]."""
        batch, heads, kv_heads = pending.batch, self.sites.heads, self.sites.kv_heads
        kv = self.kv[layer]
        qkv = self.resolve(pending).unflatten(1, (-1, kv.shape[-1]))
        q, k, *v = qkv.split([heads, *[kv_heads] * kv.shape[2]], 1)
        if rotation.norms is not None:
            q, k = (
                _norm(
                    x, self._norm_weights(weight, rotation.entry + i, batch)[:, None], rotation.eps
                )
                for i, (x, weight) in enumerate(zip((q, k), rotation.norms, strict=True))
            )
        angles = rotation.table[batch.positions]
        q, k = (_turn(x, angles, rotation.interleaved) for x in (q, k))
        live = int(batch.spans.size.sum())
        slots = batch.slot_mappings[self.layout.layers[layer].table][:live]
        new = torch.stack([k, *v], 2)[:live]
        new = to_fp8(new) if kv.dtype == FP8 else new.to(self.dtype)
        kv[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = new
        return q

    def attend(
        self, q: Tensor, layer: int, window: int | None, batch: Batch, scale: float | None = None
    ) -> Tensor:
        """Causal attention over the cache, with this step's keys in it: [rows, heads * dim]."""
        out = torch.zeros_like(q)
        table_starts = batch.table_starts[self.layout.layers[layer].table].tolist()
        for row, size, start, sequence in zip(*(x.tolist() for x in batch.spans[:4]), strict=True):
            table = table_starts[sequence]
            end = start + size
            first = max(start + 1 - window, 0) // PAGE_TOKENS if window else 0
            pages = batch.pages[table + first : table + ceil_div(end, PAGE_TOKENS)]
            cached = self.kv[layer][pages].to(q.dtype).permute(2, 1, 0, 3, 4).flatten(2, 3)
            k, v = cached[[0, -1], None, :, : end - first * PAGE_TOKENS]  # [1, heads, tokens, dim]
            positions = torch.arange(first * PAGE_TOKENS, end, device=q.device)
            back = positions[-size:, None] - positions
            seen = (back >= 0) & (back < (window or end))
            mine = q[None, row : row + size].transpose(1, 2)
            result = F.scaled_dot_product_attention(mine, k, v, seen, scale=scale, enable_gqa=True)
            out[row : row + size] = result[0].transpose(0, 1)
        return out.flatten(1)

    def sample(self, logits: Tensor, choices: Tensor) -> Tensor:
        """A token for each row, as int32; -1 where the logits hold a NaN or no finite maximum."""
        return plain_sampling.sample(logits, choices)

    # Experts and latent attention

    def route(self, logits: Tensor, bias: Tensor | None, how: Experts, batch: Batch) -> Routes:
        experts, weights = plain_experts.route(logits, bias, how)
        return Routes(experts.where(batch.slot_mappings[0][:, None] >= 0, -1), weights, how.count)

    def sort(self, routes: Routes, site: Site) -> Routes:
        return replace(routes, lists=plain_experts.sort(routes, site))

    def pack_experts(self, matrices: Sequence[Tensor | Quantized]) -> tuple[Any, Rounding | None]:
        """The form that `grouped` wants, and how the op before it should round for it."""
        return [
            self.pack_quantized(each) if isinstance(each, Quantized) else (self.pack(each), None)
            for each in matrices
        ], None

    def grouped(
        self, x: Activation, packed: Any, routes: Routes, site: Site, batch: Batch
    ) -> Tensor:
        """Each pair's product with its expert, adapters' terms included: [pairs, outputs]."""

        def multiply(rows: Tensor, expert: int) -> Tensor:
            matrix, rounding = packed[expert]
            return self.matmul_quantized(rows, matrix, rounding, None)

        return plain_experts.grouped(x.value, multiply, self._factors, routes, site, batch)

    def combine(self, y: Tensor, routes: Routes, site: Site) -> Tensor:
        """The weighted sum of each row's pairs, of those with this rank's experts."""
        by_row = y.view(*routes.experts.shape, -1)
        return (by_row * routes.weights[..., None]).sum(1).to(y.dtype)

    def add_head_terms(
        self, x: Tensor, out: Tensor, site: Site, start: int, back: bool, batch: Batch
    ) -> None:
        """Add x @ A.T @ B.T, or if `back` x @ B @ A, with each head's outputs from `start` on."""
        plain_experts.add_head_terms(x, out, self._factors, site, start, back, batch)

    def _factors(self, adapter: int, site: Site, index: int) -> tuple[Tensor, Tensor] | None:
        """A, scaled, and B transposed, of one slice; those of experts follow each other."""
        entry = self._words(adapter, site.index * ENTRY_WORDS, ENTRY_WORDS).tolist()
        start, stop = entry[RANK_BOUNDS : RANK_BOUNDS + 2]
        if entry[EXPERT_BOUNDS] >= 0:
            start, stop = self._words(entry[EXPERT_BOUNDS], index, 2).tolist()
        if start == stop:
            return None
        a, b, scales = (
            self._words(entry[f], start, stop - start) for f in (A_ROWS, B_ROWS, SCALES)
        )
        a = self._gather(a, len(site.inputs)) * scales.view(torch.float32)[:, None]
        return a, self._gather(b, site.bounds[1])

    def _term(self, x: Tensor, adapter: int, weight: float, site: Site, out: Tensor) -> None:
        entry = self._words(adapter, site.index * ENTRY_WORDS, ENTRY_WORDS).tolist()
        ranks = entry[RANK_BOUNDS : RANK_BOUNDS + len(site.slices) + 1]
        if not (total := ranks[-1]):
            return
        embedding, head = site is self.sites.embedding, site is self.sites.head
        a = self._rows(entry[A_ROWS], total, slice(None), len(site.inputs), embedding)
        scales = self._words(entry[SCALES], 0, total).view(torch.float32) * weight
        low = ((a[:, x].T if embedding else x @ a.T) * scales).to(self.dtype)
        for index, part in enumerate(site.slices):
            rows = slice(ranks[index], ranks[index + 1])
            b = self._rows(entry[B_ROWS], total, rows, len(part.outputs), head)
            out[:, site.bounds[index] : site.bounds[index + 1]] += low[:, rows] @ b

    def _rows(self, address: int, total: int, rows: slice, width: int, in_pieces: bool) -> Tensor:
        """Gather some of the `total` rank rows that a list names: [rows, width]."""
        piece = self.layout.piece if in_pieces else width
        pieces = []
        for index, start in enumerate(range(0, width, piece)):
            addresses = self._words(address, index * total, total)[rows]
            pieces.append(self._gather(addresses, min(piece, width - start)))
        return torch.cat(pieces, 1)

    def _words(self, address: int, skip: int, count: int) -> Tensor:
        return self.words[address * UNIT // 4 + skip :][:count]

    def _gather(self, addresses: Tensor, width: int) -> Tensor:
        return self.items.unfold(0, width, UNIT // self.dtype.itemsize)[addresses]

    # What special adapters have of their own

    def _own(
        self, batch: Batch, index: int, field: int, width: int, in_pieces: bool = False
    ) -> Iterator[tuple[slice, Tensor]]:
        """Rows, and the int32 vector that their adapter has in this field of this entry."""
        if not batch.shape.special:
            return
        segments, piece = batch.spans.segments(), self.layout.piece if in_pieces else width
        for adapter, row, size in np.stack(
            [segments.adapter, segments.row, segments.size], 1
        ).tolist():
            if (address := int(self._words(adapter, index * ENTRY_WORDS + field, 1))) >= 0:
                pieces = self._words(address, 0, ceil_div(width, piece)).tolist()
                parts = [
                    self._words(at, 0, min(piece, width - i * piece)) for i, at in enumerate(pieces)
                ]
                yield slice(row, row + size), torch.cat(parts)

    def _use_own_rows(self, x: Tensor, site: Site, batch: Batch, y: Tensor) -> None:
        if site is self.sites.embedding:
            for rows, addresses in self._own(batch, site.index, OWN_ROWS, len(site.inputs), True):
                own = (found := addresses[x[rows]]) >= 0
                y[rows][own] = self._gather(found[own], y.shape[1]).to(y.dtype)
        elif site is self.sites.head:
            for rows, addresses in self._own(batch, site.index, OWN_ROWS, y.shape[1], True):
                for own in (addresses >= 0).nonzero()[:, 0].split(4096):  # to bound the copy
                    lines = self._gather(addresses[own], x.shape[1]).to(y.dtype)
                    y[rows, own] = x[rows].to(y.dtype) @ lines.T

    def _use_own_vectors(self, y: Tensor, site: Site, batch: Batch) -> Tensor:
        for field, use in ((GAINS, Tensor.mul_), (SHIFTS, Tensor.add_)):
            for rows, bits in self._own(
                batch, site.index, field, y.shape[1], site is self.sites.head
            ):
                use(y[rows], bits.view(torch.float32))
        return y

    def _norm_weights(self, weight: Tensor, entry: int, batch: Batch) -> Tensor:
        """[rows or 1, width]"""
        if not (own := list(self._own(batch, entry, GAINS, len(weight)))):
            return weight[None]
        weights = weight.float().repeat(batch.shape.rows, 1)
        for rows, bits in own:
            weights[rows] = bits.view(torch.float32)
        return weights


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def _turn(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    cos, sin = angles[:, :, None].unbind(1)  # [rows, 1, pairs]
    dims = 2 * cos.shape[-1]
    halves = slice(0, dims // 2), slice(dims // 2, dims)
    first, second = (slice(0, dims, 2), slice(1, dims, 2)) if interleaved else halves
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out
