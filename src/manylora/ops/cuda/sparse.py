"""Launches the kernels of experts, and those that add one vector's term at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton import next_power_of_2

from manylora.ops.cuda import experts, lone, lora
from manylora.ops.cuda.ops import CudaOps
from manylora.ops.cuda.packing import Packed
from manylora.ops.cuda.products import room_for
from manylora.ops.quantized import Quantized, Rounding
from manylora.ops.types import Activation, Batch, Routes
from manylora.spec.errors import ModelError
from manylora.spec.model import Experts
from manylora.spec.pages import ceil_div
from manylora.spec.shards import Site


class SparseOps(CudaOps):
    """All that a GPU runs."""

    kernels = (
        *CudaOps.kernels,
        *(experts.route, experts.sort, experts.grouped, experts.combine, lone.add_terms),
    )

    def route(self, logits: Tensor, bias: Tensor | None, how: Experts, batch: Batch) -> Routes:
        shape = len(logits), how.per_token
        chosen, weights = (self._empty(*shape, dtype=kind) for kind in (torch.int32, torch.float32))
        experts.route[(len(logits),)](
            logits, bias, batch.slot_mappings[0], chosen, weights, how.scale,
            E=how.count, K=how.per_token,
            SIGMOID=how.sigmoid, NORMALIZED=how.normalized,
            GROUPS=how.groups, KEPT=how.kept_groups, BEST=how.group_best,
            BE=next_power_of_2(how.count), BK=next_power_of_2(how.per_token),
            BG=next_power_of_2(how.groups), num_warps=1, **self._early,
        )  # fmt: skip
        return Routes(chosen, weights, how.count)

    def sort(self, routes: Routes, site: Site) -> Routes:
        assert site.experts is not None
        (rows, per_token), count = routes.experts.shape, len(site.experts)
        pairs, counts = (self._empty(count, n, dtype=torch.int32) for n in (rows, 1))
        block = 256 if rows <= 64 else 4096
        experts.sort[(count,)](
            routes.experts, pairs, counts, rows, site.experts.start,
            K=per_token, BP=block, num_warps=max(block // 512, 1), **self._early,
        )  # fmt: skip
        return replace(routes, lists=(pairs, counts))

    def pack_experts(
        self, matrices: Sequence[Tensor | Quantized]
    ) -> tuple[Packed, Rounding | None]:
        """As one tall matrix."""
        if len(dense := [each for each in matrices if isinstance(each, Tensor)]) == len(matrices):
            return self.pack(torch.cat(dense)), None
        parts = [each for each in matrices if isinstance(each, Quantized)]
        if all(part.rounding and part.rounding.scale for part in parts):  # the widest serves
            widest = max(
                (part.rounding for part in parts), key=lambda how: (how and how.scale) or 0
            )
            parts = [replace(part, rounding=widest) for part in parts]
        if dense or not all(map(parts[0].joins, parts[1:])):
            raise ModelError(
                "the experts of a layer differ in their format or in the order of their inputs "
                "(desc_act). On a GPU they must be alike; use a checkpoint in which they are."
            )
        return self.pack_quantized(Quantized.join(parts))

    def grouped(
        self, x: Activation, packed: Packed, routes: Routes, site: Site, batch: Batch
    ) -> Tensor:
        assert site.experts is not None
        (rows, per_token), count, width = routes.experts.shape, len(site.experts), site.bounds[-1]
        inputs, scales, pairs = self._multiply.reorder(x.value, packed), None, rows * per_token
        if packed.rounding:
            inputs, scales, _ = x.rounded or self._multiply.round(
                inputs, room_for(inputs, len(inputs), packed.inputs, packed.rounding)
            )
        # The host cannot know how many pairs stay on this rank, so it goes by an even share.
        tuned = self._tuning.grouped(pairs / routes.of, packed.depth)
        out, tiles = self._empty(pairs, width), min(pairs, count + pairs // tuned.most_rows)
        experts.grouped[ceil_div(width, tuned.columns), tiles](
            inputs, scales, packed.matrix, *routes.lists, out, rows, packed.format, E=count,
            PER_ROW=pairs // len(inputs), BE=next_power_of_2(count), BM=tuned.most_rows,
            BN=tuned.columns, BK=tuned.depth, STAGES=tuned.stages,
            num_warps=tuned.warps, num_stages=tuned.stages, **self._early,
        )  # fmt: skip
        if batch.shape.adapted:
            slices = len(site.slices)
            self._add_lone(
                x.value, out.view(rows, per_token, slices, -1), batch.everyone, site, routes.experts
            )
        return out

    def combine(self, y: Tensor, routes: Routes, site: Site) -> Tensor:
        assert site.experts is not None
        (rows, per_token), width = routes.experts.shape, y.shape[1]
        out = self._empty(rows, width)
        experts.combine[rows, ceil_div(width, 1024)](
            y, routes.experts, routes.weights, out, site.experts.start, site.experts.stop,
            N=width, K=per_token, BN=1024, **self._early,
        )  # fmt: skip
        return out

    def add_head_terms(
        self, x: Tensor, out: Tensor, site: Site, start: int, back: bool, batch: Batch
    ) -> None:
        step = site.bounds[-1] // x.shape[1]
        self._add_lone(
            x.flatten(0, 1), out[:, :, None], batch.members, site, None, back, start, step
        )

    def _add_lone(
        self, x: Tensor, out: Tensor, members: Tensor, site: Site, chosen: Tensor | None,
        back: bool = False, start: int = 0, step: int = 0,
    ) -> None:  # fmt: skip
        """`out` is [rows, vectors of a row, slices, outputs]."""
        rows, per_row, slices, width = out.shape
        columns, mine = min(next_power_of_2(width), 2048), site.experts or site.inputs
        lone.add_terms[rows * per_row, slices * ceil_div(width, columns)](
            x, out, lora.Pool(self.items, self.words), members, chosen, site.index,
            mine.start, mine.stop, X_STRIDE=x.stride(0), PER_ROW=per_row,
            PER_X=rows * per_row // len(x), MEMBERS=members.shape[1], K=x.shape[1], N=width,
            SLICES=slices, BACK=back, B_START=start, B_STEP=step,
            BK=min(next_power_of_2(x.shape[1]), 1024), BN=columns,
            num_warps=min(max(columns // 256, 2), 8), **self._early,
        )  # fmt: skip
