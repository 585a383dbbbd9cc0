"""LoRA in plain torch: one shrink and one expand for each run of rows with the same adapter.

An adapter's *extras* are applied here too: its replaced rows of the embedding and the LM head, its
DoRA gains and its biases.

A *site* is a linear layer, and its *slices* are the modules fused in it, such as q, k and v. Its
output is a `Pending`, whose parts `resolve` adds up. An adapter is named by the address of its
*directory*, a table in device memory whose *entry* for a site points at the weights. Anything as
long as the vocabulary is stored in *pieces*.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from manylora.ops.batch import Batch
from manylora.ops.config import BackendConfig
from manylora.ops.interfaces import LoraOps
from manylora.ops.reference.directory import DirectoryReader, rows_by_adapter
from manylora.ops.types import Pending
from manylora.spec.model.shards import Site
from manylora.spec.pages import A_ROWS, B_ROWS, GAINS, RANK_BOUNDS, REPLACED_ROWS, SCALES, SHIFTS

_GATHERED_HEAD_ROWS = 4096  # at a time, which bounds the copy when an adapter replaces all of them


class ReferenceLora(LoraOps):
    def __init__(self, config: BackendConfig, directories: DirectoryReader) -> None:
        self._config = config
        self._sites = config.sites
        self._directories = directories

    def project(
        self,
        x: Tensor,
        base: Callable[[Tensor], Tensor],
        site: Site,
        bias: Tensor | None,
        batch: Batch,
    ) -> Pending:
        y = base(x)
        if not batch.key.has_adapters:
            return Pending(y, site, batch, bias)
        self._apply_replaced_rows(x, site, batch, y)
        delta = torch.zeros_like(y)
        segments = batch.spans.segments()
        fields = segments.adapter, segments.weight.view(np.float32), segments.row, segments.size
        for adapter, weight, row, size in zip(*(each.tolist() for each in fields), strict=True):
            rows = slice(row, row + size)
            self._add_term(x[rows], adapter, weight, site, delta[rows])
        return Pending(y, site, batch, bias, delta, needs_extras=batch.key.has_mixes_or_extras)

    def resolve(self, pending: Pending) -> Tensor:
        y = pending.base
        if pending.delta is not None:
            y = y + pending.delta
        if pending.needs_extras:
            y = y.clone()
            self._apply_gains_and_biases(y, pending.site, pending.batch)
        if pending.bias is not None:
            y = y + pending.bias
        return y

    def add_head_terms(
        self, x: Tensor, out: Tensor, site: Site, start: int, transposed: bool, batch: Batch
    ) -> None:
        """Add the LoRA term of MLA's absorbed `kv_b_proj` to `out`, for each attention head.

        A head uses its share of B's outputs from `start` on. `transposed` is for the queries, whose
        term is `x @ B @ A`. `LoraOps` gives the shapes.
        """
        heads = x.shape[1]
        width = x.shape[2] if transposed else out.shape[2]
        for adapter, rows, weights in rows_by_adapter(batch.row_adapters.cpu().numpy()):
            factors = self._directories.factors(adapter, site, 0)
            if factors is None:
                continue
            a, b = (factor.to(x.dtype) for factor in factors)
            b = b.unflatten(1, (heads, -1))[..., start : start + width]  # [rank, heads, width]
            if transposed:
                term = torch.einsum("thd,rhd,rk->thk", x[rows], b, a)
            else:
                term = torch.einsum("thk,rk,rhd->thd", x[rows], a, b)
            out[rows] += term * weights.to(out)[..., None]

    def _add_term(self, x: Tensor, adapter: int, weight: float, site: Site, out: Tensor) -> None:
        """Add one adapter's `weight * scale * x @ A.T @ B.T` to `out`, slice by slice."""
        reader = self._directories
        entry = reader.entry(adapter, site.index)
        rank_bounds = entry[RANK_BOUNDS : RANK_BOUNDS + len(site.slices) + 1]
        total_rank = rank_bounds[-1]
        if not total_rank:
            return
        is_embedding = site is self._sites.embedding
        is_head = site is self._sites.head

        a = reader.rank_rows(entry[A_ROWS], total_rank, slice(None), len(site.inputs), is_embedding)
        scales = reader.words(entry[SCALES], 0, total_rank).view(torch.float32) * weight
        # At the embedding x is token ids, which stand for one-hot rows.
        shrunk = a[:, x].T if is_embedding else x @ a.T  # [rows, total rank]
        shrunk = (shrunk * scales).to(self._config.dtype)
        for index, part in enumerate(site.slices):
            ranks = slice(rank_bounds[index], rank_bounds[index + 1])
            b = reader.rank_rows(entry[B_ROWS], total_rank, ranks, len(part.outputs), is_head)
            out[:, site.bounds[index] : site.bounds[index + 1]] += shrunk[:, ranks] @ b

    def _apply_replaced_rows(self, x: Tensor, site: Site, batch: Batch, y: Tensor) -> None:
        """Overwrite the base's output y for the tokens whose weights a row's adapter replaces."""
        reader = self._directories
        if site is self._sites.embedding:
            vocab = len(site.inputs)
            tables = reader.extras(batch, site.index, REPLACED_ROWS, vocab, in_pieces=True)
            for rows, table in tables:
                addresses = table[x[rows]]
                replaced = addresses >= 0
                y[rows][replaced] = reader.gather(addresses[replaced], y.shape[1]).to(y.dtype)
        elif site is self._sites.head:
            vocab = y.shape[1]
            tables = reader.extras(batch, site.index, REPLACED_ROWS, vocab, in_pieces=True)
            for rows, table in tables:
                replaced_tokens = (table >= 0).nonzero()[:, 0]
                for tokens in replaced_tokens.split(_GATHERED_HEAD_ROWS):
                    weights = reader.gather(table[tokens], x.shape[1]).to(y.dtype)
                    y[rows, tokens] = self._replaced_logits(x[rows].to(y.dtype), weights)

    def _replaced_logits(self, x: Tensor, weights: Tensor) -> Tensor:
        """The CPU back end overrides this, to go row by row under `--deterministic`."""
        return x @ weights.T

    def _apply_gains_and_biases(self, y: Tensor, site: Site, batch: Batch) -> None:
        """Multiply y in place by each row's adapter's gains, and then add its biases."""
        reader = self._directories
        in_pieces = site is self._sites.head
        for rows, bits in reader.extras(batch, site.index, GAINS, y.shape[1], in_pieces):
            y[rows].mul_(bits.view(torch.float32))
        for rows, bits in reader.extras(batch, site.index, SHIFTS, y.shape[1], in_pieces):
            y[rows].add_(bits.view(torch.float32))
