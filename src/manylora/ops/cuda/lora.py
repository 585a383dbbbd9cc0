"""Launches the LoRA kernels, on side streams so that they run beside the base GEMM.

    main stream      the base GEMM
    decode stream    shrink (x @ A.T), then expand (@ B.T), for the decode rows
    prefill stream   shrink for the prefill rows

The kernel that reads the output next adds the decode rows' term, and does the prefill rows' expand.
Until then the output is a `Pending`.

A *site* is a linear layer, and its *slices* are the modules fused in it, such as q, k and v. A
*tile* is a few neighbouring rows with one adapter. A *mix* is several weighted adapters on one row,
and *extras* are what an adapter has besides A and B, such as its own rows of the embedding. Rows of
A or B.T that are as long as the vocabulary are stored in *pieces*.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from triton import next_power_of_2

from manylora.ops.batch import Batch
from manylora.ops.cuda.kernels.bgmv import bgmv
from manylora.ops.cuda.kernels.extras import replace_embeddings, replace_logits
from manylora.ops.cuda.kernels.lora import expand, shrink
from manylora.ops.cuda.kernels.pending import resolve
from manylora.ops.cuda.launch import LaunchContext
from manylora.ops.cuda.work_lists import (
    DECODE_TILES,
    PREFILL_TILES,
    CudaWorkLists,
    TileKind,
    tile_kinds,
)
from manylora.ops.interfaces import LoraOps
from manylora.ops.types import Pending
from manylora.spec.model.shards import Site
from manylora.spec.model.sites import MAX_SLICES
from manylora.spec.pages import ceil_div


class CudaLora(LoraOps):
    def __init__(self, context: LaunchContext, work_lists: CudaWorkLists) -> None:
        self._context = context
        self._config = context.config
        self._tuning = context.tuning
        self._work_lists = work_lists
        kinds = DECODE_TILES, PREFILL_TILES
        self._counters = {kind: context.new_counters() for kind in kinds}
        layers = self._config.sites.layers
        self._routers = {roles["router"].index for roles in layers if "router" in roles}
        self._streams: dict[TileKind, torch.cuda.Stream] = {}  # none in Triton's interpreter
        if self._config.device.type == "cuda":
            self._streams = {kind: torch.cuda.Stream(self._config.device) for kind in kinds}

    def project(
        self,
        x: Tensor,
        base: Callable[[Tensor], Tensor],
        site: Site,
        bias: Tensor | None,
        batch: Batch,
    ) -> Pending:
        key = batch.key
        # Most adapters leave routers and routed experts alone, so those have a flag of their own.
        is_adapted = key.has_expert_adapters if site.index in self._routers else key.has_adapters
        if not is_adapted:
            return Pending(base(x), site, batch, bias)
        kinds = tile_kinds(key)

        # torch reuses freed memory in the order of the stream that allocated it. So all scratch is
        # allocated on the main stream, and kept until that has waited for the side streams.
        # `rank_tokens` bounds the sum of all rows' ranks in a step.
        shrunk = self._context.empty(self._config.limits.rank_tokens * MAX_SLICES)
        delta = self._context.empty(self._work_lists.max_decode_rows(key), site.bounds[-1])
        partials = []
        for kind in kinds:
            size = self._tuning.shrink(key, kind).target_jobs * kind.rows * kind.ranks
            partials.append(self._context.empty(size, dtype=torch.float32))

        side_streams = [self._streams[kind] for kind in kinds if kind in self._streams]
        for stream in side_streams:
            stream.wait_stream(torch.cuda.current_stream())
        for kind, kind_partials in zip(kinds, partials, strict=True):
            with torch.cuda.stream(self._streams.get(kind)):
                self._shrink(x, site, batch, kind, shrunk, kind_partials)
                if kind is DECODE_TILES:
                    self._expand(shrunk, site, batch, delta)
        y = base(x)
        if key.has_mixes_or_extras:
            self._apply_replaced_rows(x, site, batch, y)
        for stream in side_streams:
            torch.cuda.current_stream().wait_stream(stream)

        return Pending(
            y,
            site,
            batch,
            bias,
            delta=delta,
            shrunk=shrunk if key.has_prefill else None,
            needs_extras=key.has_mixes_or_extras,
        )

    def resolve(self, pending: Pending) -> Tensor:
        # `project` sets `delta` wherever adapters may apply, so without it no LoRA term is due.
        if pending.delta is None and pending.bias is None:
            return pending.base
        return self.resolve_into(pending, None)

    def resolve_into(self, pending: Pending, residual: Tensor | None) -> Tensor:
        """Finish an output in place, or add it to `residual` in place, and return that tensor."""
        site = pending.site
        out = pending.base if residual is None else residual
        rows = len(pending.base)
        sizes = self._tuning.resolve(pending.batch.key)
        for index, part in enumerate(site.slices):
            width = len(part.outputs)
            resolve[ceil_div(width, sizes.block_n), ceil_div(rows, sizes.block_m)](
                pending=self._context.pending_pointers(pending),
                site=site.index,
                num_rows=rows,
                residual=residual,
                out=out,
                SLICE_INDEX=index,
                SLICE_START=site.bounds[index],
                N=width,
                WIDTH=site.bounds[-1],
                PIECE=self._output_piece(site),
                BLOCK_M=sizes.block_m,
                BLOCK_N=sizes.block_n,
                BLOCK_R=sizes.block_r,
                num_warps=sizes.warps,
                num_stages=sizes.stages,
                **self._context.pdl,
            )
        return out

    def add_head_terms(
        self, x: Tensor, out: Tensor, site: Site, start: int, transposed: bool, batch: Batch
    ) -> None:
        """Add the LoRA term of MLA's absorbed `kv_b_proj` to `out`, head by head.

        Each head uses its share of B's outputs from `start` on. `transposed` is for the queries.
        """
        heads = x.shape[1]
        self.bgmv(
            x.flatten(0, 1),
            out[:, :, None],
            batch.row_adapters,
            site,
            transposed=transposed,
            b_offset=start,
            b_head_stride=site.bounds[-1] // heads,
        )

    def bgmv(
        self,
        x: Tensor,  # [vectors or rows, inputs]
        out: Tensor,  # [rows, vectors of a row, slices, outputs]
        row_adapters: Tensor,
        site: Site,
        experts: Tensor | None = None,  # [rows, vectors of a row]
        transposed: bool = False,
        b_offset: int = 0,
        b_head_stride: int = 0,
    ) -> None:
        """Add the LoRA term of each vector (a token's expert, or its head in MLA) to `out`.

        The last three arguments are for MLA. Head h uses B's outputs from
        `b_offset + h * b_head_stride` on, and if `transposed` the term is `x @ B @ A`.
        """
        rows, vectors_per_row, slices, outputs = out.shape
        vectors = rows * vectors_per_row
        inputs = x.shape[1]
        block_n = min(next_power_of_2(outputs), 2048)
        bgmv[vectors, slices * ceil_div(outputs, block_n)](
            x=x,
            out=out,
            pool=self._context.pool_pointers(),
            row_adapters=row_adapters,
            experts=experts,
            site=site.index,
            expert_start=site.experts.start if site.experts else 0,
            expert_end=site.experts.stop if site.experts else 0,
            X_STRIDE=x.stride(0),
            VECTORS_PER_ROW=vectors_per_row,
            VECTORS_PER_INPUT=vectors // len(x),
            MAX_MEMBERS=row_adapters.shape[1],
            K=inputs,
            N=outputs,
            NUM_SLICES=slices,
            TRANSPOSED=transposed,
            B_OFFSET=b_offset,
            B_HEAD_STRIDE=b_head_stride,
            BLOCK_K=min(next_power_of_2(inputs), 1024),
            BLOCK_N=block_n,
            num_warps=min(max(block_n // 256, 2), 8),
            **self._context.pdl,
        )

    def _shrink(
        self, x: Tensor, site: Site, batch: Batch, kind: TileKind, shrunk: Tensor, partials: Tensor
    ) -> None:
        """Write the scaled `x @ A.T` of the decode or the prefill rows to `shrunk`.

        The kernel may split the sum over the inputs (split-K), with `partials` as its scratch.
        """
        sizes = self._tuning.shrink(batch.key, kind)
        is_embedding = site is self._config.sites.embedding
        max_splits = 1 if is_embedding else sizes.max_splits  # a look-up has no sum to split
        # Programs stride over the jobs, so the grid may be any size. A small step gets a small one,
        # with two programs for each slice and split of each tile that it can have.
        tiles = self._work_lists.max_tiles(batch.key, kind)
        programs = min(sizes.max_programs, tiles * len(site.slices) * max_splits * 2)
        shrink[(programs,)](
            x=x,
            pool=self._context.pool_pointers(),
            items=batch.work_lists["shrink_items"],
            shrunk=shrunk,
            partials=partials,
            counters=self._counters[kind],
            site=site.index,
            num_slices=len(site.slices),
            target_jobs=sizes.target_jobs,
            HEADER_OFFSET=kind.header_offset,
            K=len(site.inputs),
            PIECE=self._config.layout.piece if is_embedding else 0,
            BLOCK_M=kind.rows,
            BLOCK_R=kind.ranks,
            BLOCK_K=sizes.block_k,
            MAX_SPLITS=max_splits,
            UNROLL=8 if kind is DECODE_TILES else 2,
            EARLY=self._tuning.starts_early(batch.key),
            num_warps=sizes.warps,
            num_stages=sizes.stages,
        )

    def _expand(self, shrunk: Tensor, site: Site, batch: Batch, delta: Tensor) -> None:
        sizes = self._tuning.expand(batch.key)
        widths = [len(part.outputs) for part in site.slices]
        column_blocks = sum(ceil_div(width, sizes.block_n) for width in widths)
        programs = min(sizes.max_programs, len(delta) * column_blocks)
        expand[(programs,)](
            shrunk=shrunk,
            pool=self._context.pool_pointers(),
            tiles=batch.work_lists["decode_tiles"],
            delta=delta,
            site=site.index,
            FIRST_WIDTH=widths[0],
            LATER_WIDTH=widths[-1],  # all slices after the first are equally wide, as k and v are
            NUM_SLICES=len(widths),
            PIECE=self._output_piece(site),
            BLOCK_M=DECODE_TILES.rows,
            BLOCK_N=sizes.block_n,
            HAS_MIXES=batch.key.has_mixes_or_extras,
            num_warps=sizes.warps,
            num_stages=sizes.stages,
            **self._context.pdl,
        )

    def _apply_replaced_rows(self, x: Tensor, site: Site, batch: Batch, y: Tensor) -> None:
        """Overwrite the base's output y for the tokens whose weights a row's adapter replaces."""
        rows, width = y.shape
        if site is self._config.sites.embedding:
            replace_embeddings[(rows,)](
                tokens=x,
                adapters=batch.extras_adapters,
                pool=self._context.pool_pointers(),
                out=y,
                SITE=site.index,
                N=width,
                PIECE=self._config.layout.piece,
                BLOCK_N=next_power_of_2(width),
            )
        elif site is self._config.sites.head:
            block_n = 64
            replace_logits[(ceil_div(width, block_n),)](
                x=x,
                tiles=batch.work_lists["decode_tiles"],
                pool=self._context.pool_pointers(),
                out=y,
                SITE=site.index,
                N=width,
                K=x.shape[1],
                PIECE=self._config.layout.piece,
                BLOCK_M=DECODE_TILES.rows,
                BLOCK_N=block_n,
                BLOCK_K=256 // self._config.dtype.itemsize,
            )

    def _output_piece(self, site: Site) -> int:
        """Return the length of a piece of B's rows at the LM head, and 0 elsewhere."""
        return self._config.layout.piece if site is self._config.sites.head else 0
