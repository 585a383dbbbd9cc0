"""Launches the Triton kernels of dense layers. `sparse` adds those of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from manylora.ops.cuda import attention, fused, lora, matmul, own, rounding, sampling
from manylora.ops.cuda.packing import Packed, pack_codes, pack_dense, pack_fp8
from manylora.ops.cuda.products import Products, into, room_for
from manylora.ops.cuda.tuning import Tile, Tuning
from manylora.ops.cuda.work import LONG, QUERY_WORDS, SHORT, Plan, Work
from manylora.ops.plain import Ops
from manylora.ops.quantized import Quantized, Rounding
from manylora.ops.types import Batch, Ints, Pending, Rotation, Rounded, Shape, Spans
from manylora.spec.errors import ModelError
from manylora.spec.pages import PageLayout, ceil_div
from manylora.spec.plan import Limits
from manylora.spec.shards import Site
from manylora.spec.sites import MAX_SLICES, Sites


class CudaOps(Ops):
    kernels: tuple[Any, ...] = (
        matmul.matmul,
        matmul.unpack,
        matmul.reorder,
        rounding.round_rows,
        lora.shrink,
        lora.expand,
        own.embed,
        own.score,
        fused.resolve,
        fused.add_norm,
        fused.gate_mul,
        fused.rotate_store,
        attention.attend,
        sampling.sample,
    )

    def __init__(
        self,
        sites: Sites,
        layout: PageLayout,
        limits: Limits,
        device: torch.device,
        dtype: torch.dtype,
        tuning: Tuning | None = None,
    ) -> None:
        super().__init__(sites, layout, limits, device, dtype)
        self._tuning = tuning = tuning or Tuning.of(device, dtype)
        if layout.kv_bytes == 1 and not tuning.fp8:
            raise ModelError("this GPU has no FP8, which came with Ada; drop --kv-cache-dtype fp8.")
        self._early = {"EARLY": tuning.early, "launch_pdl": tuning.early}
        _, planes, _, self._dim = layout.layers[0].shape
        self._group = sites.heads // sites.kv_heads
        # A latent's first dimensions are its key's alone, and its heads are too many for a program.
        self._key_only = self._dim - len(sites.layers[0]["kv_b"].inputs) if planes == 1 else 0
        if self._key_only:
            self._group = max(n for n in range(1, 17) if not sites.heads % n)
        tokens = tuning.prefill(self._group, self._dim - self._key_only).rows // self._group
        self._work = Work(limits, tokens, tuning.spare_parts(sites.heads // self._group))
        # A kernel leaves its counters at 0. Kernels that may run at once have their own.
        most = Shape(max(limits.tokens, limits.sequences), True, False)
        programs = self.capacity(most)["decode"] // QUERY_WORDS * sites.heads // self._group
        self._arrived = {
            name: torch.zeros(programs + 64 * tuning.processors, dtype=torch.int32, device=device)
            for name in (SHORT, LONG, "attention", "matmul")
        }
        self._multiply = Products(tuning, self._arrived["matmul"])
        on_gpu = device.type == "cuda"
        self._streams = {plan: torch.cuda.Stream(device) for plan in (SHORT, LONG) if on_gpu}

    def compiled(self) -> int:
        caches = (getattr(kernel, "device_caches", {}).values() for kernel in self.kernels)
        return sum(len(cache[0]) for devices in caches for cache in devices)

    def capacity(self, shape: Shape) -> dict[str, int]:
        return self._work.capacity(shape)

    def work(self, shape: Shape, spans: Spans) -> dict[str, Ints]:
        return self._work.build(shape, spans)

    def pack(self, matrix: Tensor, logits: bool = False) -> Packed:
        return pack_dense(matrix)

    def matmul(self, x: Tensor, packed: Packed) -> Tensor:
        return self._multiply(x, packed, None)

    def pack_quantized(
        self, matrix: Quantized, logits: bool = False
    ) -> tuple[Packed, Rounding | None]:
        if matrix.rounding and self._tuning.fp8:
            return pack_fp8(matrix, self.device), matrix.rounding
        return pack_codes(matrix, self.device, self.dtype), None

    def matmul_quantized(
        self, x: Tensor, packed: Packed, rounding: Rounding | None, rounded: Rounded | None
    ) -> Tensor:
        return self._multiply(x, packed, rounded)

    def room_to_round(self, pending: Pending, width: int, how: Rounding | None) -> Rounded | None:
        return room_for(pending.base, len(pending.base), width, how) if how else None

    # Adapters' terms

    def project(
        self,
        x: Tensor,
        base: Callable[[Tensor], Tensor],
        site: Site,
        bias: Tensor | None,
        batch: Batch,
    ) -> Pending:
        shape = batch.shape
        if not shape.adapted:
            return Pending(base(x), site, batch, bias)
        plans = (SHORT, LONG)[: 1 + shape.prefill]
        # Scratch is allocated on the main stream and kept until the side streams have joined it.
        low = self._empty(self.limits.rank_tokens * MAX_SLICES)
        delta = self._empty(self._work.singles(shape), site.bounds[-1])
        sizes = [self._tuning.shrink(shape, p).programs * p.tokens * p.ranks for p in plans]
        partials = [self._empty(size, dtype=torch.float32) for size in sizes]
        streams = [self._streams[plan] for plan in plans if self._streams]
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for plan, partial in zip(plans, partials, strict=True):
            with torch.cuda.stream(self._streams.get(plan)):
                self._shrink(x, site, batch, plan, low, partial)
                if plan is SHORT:
                    self._expand(low, site, batch, delta)
        y = base(x)
        if shape.special:
            self._use_own_rows(x, site, batch, y)
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        return Pending(y, site, batch, bias, delta, low if shape.prefill else None, shape.special)

    def _use_own_rows(self, x: Tensor, site: Site, batch: Batch, y: Tensor) -> None:
        pool, width = lora.Pool(self.items, self.words), y.shape[1]
        sizes = {"SITE": site.index, "N": width, "PIECE": self.layout.piece}
        if site is self.sites.embedding:
            own.embed[(len(y),)](x, batch.owners, pool, y, BN=next_power_of_2(width), **sizes)
        elif site is self.sites.head:
            own.score[(ceil_div(width, 64),)](
                x, batch.work["short_tiles"], pool, y,
                K=x.shape[1], BM=SHORT.tokens, BN=64, BK=256 // self.dtype.itemsize, **sizes,
            )  # fmt: skip

    def _shrink(
        self, x: Tensor, site: Site, batch: Batch, plan: Plan, low: Tensor, partial: Tensor
    ) -> None:
        tuned, lookup = self._tuning.shrink(batch.shape, plan), site is self.sites.embedding
        parts = 1 if lookup else tuned.most_parts
        grid = min(tuned.grid, self._work.tiles(batch.shape, plan) * len(site.slices) * parts * 2)
        lora.shrink[(grid,)](
            x, lora.Pool(self.items, self.words), batch.work["items"], low, partial,
            self._arrived[plan], site.index, len(site.slices), tuned.programs, PLAN=plan.header,
            K=len(site.inputs), PIECE=self.layout.piece if lookup else 0,
            BM=plan.tokens, BR=plan.ranks, BK=tuned.depth,
            MOST_PARTS=parts, JOIN=8 if plan is SHORT else 2,
            num_warps=tuned.warps, num_stages=tuned.stages,
        )  # fmt: skip

    def _expand(self, low: Tensor, site: Site, batch: Batch, delta: Tensor) -> None:
        tuned, widths = self._tuning.expand(), [len(s.outputs) for s in site.slices]
        blocks = sum(ceil_div(width, tuned.columns) for width in widths)
        lora.expand[(min(tuned.grid, len(delta) * blocks),)](
            low, lora.Pool(self.items, self.words), batch.work["short_tiles"], delta, site.index,
            FIRST=widths[0], OTHER=widths[-1], SLICES=len(widths),
            PIECE=self.layout.piece if site is self.sites.head else 0,
            BM=SHORT.tokens, BN=tuned.columns, MIXED=batch.shape.special,
            num_warps=tuned.warps, num_stages=tuned.stages, **self._early,
        )  # fmt: skip

    # The kernels that finish a projection

    def resolve(self, pending: Pending) -> Tensor:
        if pending.delta is None and pending.bias is None:
            return pending.base
        return self._resolve(pending, None)

    def _resolve(self, pending: Pending, addend: Tensor | None) -> Tensor:
        """In place: in `addend`, or else in the base's output."""
        out, bounds = pending.base if addend is None else addend, pending.site.bounds
        tile = self._tuning.resolve(pending.batch.shape)
        for part, start in enumerate(bounds[:-1]):
            width = bounds[part + 1] - start
            fused.resolve[ceil_div(width, tile.columns), ceil_div(len(out), tile.rows)](
                *self._source(pending), addend, out, PART=part, START=start, N=width,
                WIDTH=bounds[-1], PIECE=self.layout.piece if pending.site is self.sites.head else 0,
                BM=tile.rows, BN=tile.columns, BR=tile.ranks, **self._options(tile),
            )  # fmt: skip
        return out

    def _add_norm(
        self,
        pending: Pending,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        entry: int,
        rounded: Rounded | None,
    ) -> tuple[Tensor, Tensor]:
        total = pending.base if residual is None else residual
        store: Tensor | None = total
        if pending.low is not None:
            # A product with B wants blocks of rows and a norm wants whole rows: one launch each.
            pending = Pending(self._resolve(pending, residual), pending.site, pending.batch)
            residual = store = None
        source, site, rows = self._source(pending)
        owners = pending.batch.owners if pending.batch.shape.special else None
        out, tile = torch.empty_like(total), self._tuning.norm(len(weight))
        fused.add_norm[(rows,)](
            source, site, residual, store, weight, eps, owners, entry, out,
            **into(rounded), N=len(weight), BN=tile.columns, **self._options(tile),
        )  # fmt: skip
        return out, total

    def gate_mul(
        self, pending: Pending, rounded: Rounded | None = None, gelu: bool = False
    ) -> Tensor:
        rows, width = len(pending.base), pending.site.bounds[1]
        shape = pending.batch.shape if pending.site.experts is None else Shape(rows, False, False)
        out, tile = self._empty(rows, width), self._tuning.silu(shape)
        whole = rounded if tile.rows == 1 else None  # a fused expand needs blocks of rows instead
        tile = self._tuning.norm(width) if whole else tile
        fused.gate_mul[ceil_div(width, tile.columns * tile.span), ceil_div(rows, tile.rows)](
            *self._source(pending), out, **into(whole),
            N=width, GELU=gelu, BM=tile.rows, BN=tile.columns, BR=tile.ranks,
            SPAN=tile.span, STAGES=tile.stages, **self._options(tile._replace(stages=1)),
        )  # fmt: skip
        if rounded and not whole:
            self._multiply.round(out, rounded)
        return out

    def rotate_store(self, pending: Pending, rotation: Rotation, layer: int) -> Tensor:
        batch, heads, kv_heads = pending.batch, self.sites.heads, self.sites.kv_heads
        rows, pairs = len(pending.base), rotation.table.shape[-1]
        queries, tile = self._empty(rows, heads, self._dim), self._tuning.rotary(batch.shape)
        rest, planes = self._dim - 2 * pairs, self.layout.layers[layer].shape[1]
        tile = tile._replace(rows=min(tile.rows, 4)) if planes == 1 else tile
        fused.rotate_store[heads + planes * kv_heads, ceil_div(rows, tile.rows)](
            *self._source(pending), rotation.table, batch.positions, rotation.norms, rotation.eps,
            rotation.entry, queries, self.kv[layer],
            batch.slot_mappings[self.layout.layers[layer].table],
            HEADS=heads, KV_HEADS=kv_heads, PLANES=planes, D=self._dim, PAIRS=pairs,
            INTERLEAVED=rotation.interleaved, PAGE_ITEMS=self.layout.page_items,
            BM=tile.rows, BP=_block(pairs), BREST=rest and _block(rest), BR=tile.ranks,
            **self._options(tile),
        )  # fmt: skip
        return queries

    def _source(self, pending: Pending) -> tuple[fused.Source, int, int]:
        work = pending.batch.work
        short = None if pending.delta is None else work["short_tiles"]
        long: tuple[Tensor | None, ...] = (None,) * 3
        if pending.low is not None:
            long = pending.low, work["long_tiles"], work["long_index"]
        owners = pending.batch.owners if pending.own else None
        terms = pending.delta, short, *long, owners, self.items, self.words
        source = fused.Source(pending.base, pending.bias, *terms)
        return source, pending.site.index, len(pending.base)

    # Attention and sampling

    def attend(
        self, q: Tensor, layer: int, window: int | None, batch: Batch, scale: float | None = None
    ) -> Tensor:
        out, teams, width = (
            torch.empty_like(q),
            self.sites.heads // self._group,
            self._dim - self._key_only,
        )
        table_starts = batch.table_starts[self.layout.layers[layer].table]
        group, dim = next_power_of_2(self._group), _block(width)
        for kind in ("decode", "prefill")[: 1 + batch.shape.prefill]:
            programs, partial = len(batch.work[kind]) // QUERY_WORDS * teams, None
            tile = self._tuning.prefill(self._group, width)
            if kind == "decode":
                tile = self._tuning.decode(self._group, width, programs, self.layout.kv_bytes)
                partial = self._empty(programs, group, dim + 4, dtype=torch.float32)
            cache = attention.Cache(
                self._dim, self._key_only, self._key_only and _block(self._key_only),
                self.layout.page_items, window or 0, scale or self._dim**-0.5,
            )  # fmt: skip
            attention.attend[(programs,)](
                q, self.kv[layer], batch.pages, table_starts, batch.work[kind], out, partial,
                self._arrived["attention"], cache, KV_HEADS=teams, GROUP=self._group, BM=tile.rows,
                BN=tile.columns, BD=dim, BG=group, JOIN=max(4096 // (group * dim), 1),
                **self._options(tile),
            )  # fmt: skip
        return out.flatten(1)

    def sample(self, logits: Tensor, choices: Tensor) -> Tensor:
        rows, vocab = logits.shape
        out, block = self._empty(rows, dtype=torch.int32), min(next_power_of_2(vocab), 8192)
        warps = max(block // 256, 1)
        sampling.sample[(rows,)](
            logits, choices, out, V=vocab, STRIDE=logits.stride(0), BN=block, num_warps=warps
        )
        return out

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def _options(self, tile: Tile) -> dict[str, Any]:
        return {"num_warps": tile.warps, "num_stages": tile.stages, **self._early}


def _block(size: int) -> int:
    return max(next_power_of_2(size), 16)
