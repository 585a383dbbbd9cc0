"""Every op in plain torch. This is what the kernels must equal, and what other devices run."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops import plain_sampling
from manylora.ops.types import Batch, Ints, Pending, Rotation, Shape, Spans
from manylora.spec.pages import (
    A_ROWS,
    B_ROWS,
    ENTRY_WORDS,
    PAGE_TOKENS,
    RANK_BOUNDS,
    SCALES,
    UNIT,
    PageLayout,
    ceil_div,
)
from manylora.spec.plan import Limits
from manylora.spec.sites import Site, Sites


class Ops:
    """A faster backend is a subclass that overrides what it has kernels for."""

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
        self.attach(torch.zeros(1, layout.page_bytes, dtype=torch.uint8, device=device))

    def attach(self, pool: Tensor) -> None:
        """Work on this pool, [pages, bytes], from now on."""
        self.pool = pool
        self.items, self.words = pool.view(self.dtype).view(-1), pool.view(torch.int32).view(-1)
        used = torch.Size(self.layout.kv_shape).numel()
        self.kv = pool.view(self.dtype)[:, :used].unflatten(1, self.layout.kv_shape)

    def compiled(self) -> int:
        """How many kernels have been compiled or loaded so far."""
        return 0

    def capacity(self, shape: Shape) -> dict[str, int]:
        """The most words in each list that `work` returns."""
        return {}

    def work(self, shape: Shape, spans: Spans) -> dict[str, Ints]:
        """Lists that tell kernels what to do in this step."""
        return {}

    def pack(self, matrix: Tensor) -> Any:
        """A dense weight, [outputs, inputs], in the form that `matmul` wants."""
        return matrix

    def matmul(self, x: Tensor, packed: Any) -> Tensor:
        return F.linear(x, packed)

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
        delta = torch.zeros_like(y)
        for adapter, row, size, *_ in batch.spans.segments().tolist():
            self._term(x[row : row + size], adapter, site, delta[row : row + size])
        return Pending(y, site, batch, bias, delta)

    def resolve(self, pending: Pending) -> Tensor:
        y = pending.base if pending.delta is None else pending.base + pending.delta
        return y if pending.bias is None else y + pending.bias

    def add_norm(
        self, pending: Pending, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The normed sum, and the sum, which may take the place of `residual`."""
        total = self.resolve(pending) if residual is None else self.resolve(pending) + residual
        return _norm(total, weight, eps), total

    def silu_mul(self, pending: Pending) -> Tensor:
        gate, up = self.resolve(pending).chunk(2, 1)
        return F.silu(gate) * up

    def rotate_store(self, pending: Pending, rotation: Rotation, layer: int) -> Tensor:
        """Turn queries and keys, cache keys and values, and return queries [rows, heads, dim]."""
        batch, heads, kv_heads = pending.batch, self.sites.heads, self.sites.kv_heads
        qkv = self.resolve(pending).unflatten(1, (heads + 2 * kv_heads, -1))
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
        if rotation.norms is not None:
            q = _norm(q, rotation.norms[0], rotation.eps)
            k = _norm(k, rotation.norms[1], rotation.eps)
        angles = rotation.table[batch.positions]
        q, k = (_turn(x, angles, rotation.interleaved) for x in (q, k))
        live = int(batch.spans.size.sum())
        pages, offsets = batch.cells[:live] // PAGE_TOKENS, batch.cells[:live] % PAGE_TOKENS
        self.kv[:, layer][pages, :, :, offsets] = torch.stack([k, v], 2)[:live]
        return q

    def attend(self, q: Tensor, layer: int, window: int | None, batch: Batch) -> Tensor:
        """Causal attention over the cache, with this step's keys in it: [rows, heads * dim]."""
        out = torch.zeros_like(q)
        for row, size, start, table in zip(*(x.tolist() for x in batch.spans[:4]), strict=True):
            end = start + size
            first = max(start + 1 - window, 0) // PAGE_TOKENS if window else 0
            pages = batch.pages[table + first : table + ceil_div(end, PAGE_TOKENS)]
            cached = self.kv[:, layer][pages].permute(2, 1, 0, 3, 4).flatten(2, 3)
            k, v = cached[:, None, :, : end - first * PAGE_TOKENS]  # [1, kv heads, tokens, dim]
            positions = torch.arange(first * PAGE_TOKENS, end, device=q.device)
            back = positions[-size:, None] - positions
            seen = (back >= 0) & (back < (window or end))
            mine = q[None, row : row + size].transpose(1, 2)
            result = F.scaled_dot_product_attention(mine, k, v, seen, enable_gqa=True)
            out[row : row + size] = result[0].transpose(0, 1)
        return out.flatten(1)

    def sample(self, logits: Tensor, choices: Tensor) -> Tensor:
        """A token for each row, as int32; -1 where the logits hold a NaN or no finite maximum."""
        return plain_sampling.sample(logits, choices)

    def _term(self, x: Tensor, adapter: int, site: Site, out: Tensor) -> None:
        at = adapter * UNIT // 4 + site.index * ENTRY_WORDS
        entry = self.words[at : at + ENTRY_WORDS].tolist()
        ranks = entry[RANK_BOUNDS : RANK_BOUNDS + len(site.slices) + 1]
        if not (total := ranks[-1]):
            return
        embedding, head = site is self.sites.embedding, site is self.sites.head
        a = self._rows(entry[A_ROWS], total, slice(None), len(site.inputs), embedding)
        scales = self.words[entry[SCALES] * UNIT // 4 :][:total].view(torch.float32)
        low = ((a[:, x].T if embedding else x @ a.T) * scales).to(self.dtype)
        for index, part in enumerate(site.slices):
            rows = slice(ranks[index], ranks[index + 1])
            b = self._rows(entry[B_ROWS], total, rows, len(part.outputs), head)
            out[:, site.bounds[index] : site.bounds[index + 1]] = low[:, rows] @ b

    def _rows(self, address: int, total: int, rows: slice, width: int, in_pieces: bool) -> Tensor:
        """Gather some of the `total` rank rows that a list names: [rows, width]."""
        piece = self.layout.piece if in_pieces else width
        pieces = []
        for index, start in enumerate(range(0, width, piece)):
            addresses = self.words[address * UNIT // 4 + index * total :][:total][rows]
            windows = self.items.unfold(0, min(piece, width - start), UNIT // self.dtype.itemsize)
            pieces.append(windows[addresses])
        return torch.cat(pieces, 1)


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
