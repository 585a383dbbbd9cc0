"""Launches the products with base weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import next_power_of_2

from manylora.ops.cuda import matmul, rounding
from manylora.ops.cuda.packing import Packed
from manylora.ops.cuda.tuning import Matmul, Tuning
from manylora.ops.quantized import FP8, Rounding
from manylora.ops.types import Rounded
from manylora.spec.pages import ceil_div


class Products:
    def __init__(self, tuning: Tuning, arrived: Tensor) -> None:
        self._tuning, self._arrived = tuning, arrived
        self._early: dict[str, Any] = {"EARLY": tuning.early, "launch_pdl": tuning.early}

    def __call__(self, x: Tensor, w: Packed, rounded: Rounded | None) -> Tensor:
        rows, tuning = len(x), self._tuning
        if w.rounding:
            rounded = rounded or self.round(x, room_for(x, rows, w.inputs, w.rounding))
            codes, scales, _ = rounded
            if tuned := tuning.matmul_fp8(rows, w.outputs, w.inputs, w.group, w.rounding.group):
                return self._launch(codes, scales, w, tuned, x.dtype)
            return torch._scaled_mm(
                codes,
                w.matrix.data.T,
                scales,
                w.matrix.scales,
                out_dtype=x.dtype,
                use_fast_accum=True,
            )
        if not w.bits:
            tuned = tuning.matmul(rows, w.outputs, w.inputs)
            return self._launch(x, None, w, tuned, x.dtype) if tuned else F.linear(x, w.matrix.data)
        x = self.reorder(x, w)
        if tuned := tuning.matmul_codes(rows, w.outputs, w.inputs, w.depth):
            return self._launch(x, None, w, tuned, x.dtype)
        dense = x.new_empty(w.outputs, w.inputs)
        grid = ceil_div(w.inputs, w.depth), ceil_div(w.outputs, 64)
        matmul.unpack[grid](w.matrix, dense, w.format, BN=64)
        return F.linear(x, dense)

    def round(self, x: Tensor, rounded: Rounded) -> Rounded:
        tile = self._tuning.norm(x.shape[1])
        rounding.round_rows[(len(x),)](
            x, **into(rounded), N=x.shape[1], BN=tile.columns, num_warps=tile.warps, **self._early
        )
        return rounded

    def reorder(self, x: Tensor, w: Packed) -> Tensor:
        if w.order is None:
            return x
        out = x.new_empty(len(x), w.inputs)
        matmul.reorder[len(x), ceil_div(w.inputs, 1024)](
            x, w.order, out, K=x.shape[1], N=w.inputs, BN=1024, **self._early
        )
        return out

    def _launch(
        self, x: Tensor, scales: Tensor | None, w: Packed, tuned: Matmul, dtype: torch.dtype
    ) -> Tensor:
        rows = len(x)
        block = min(max(next_power_of_2(rows), tuned.least_rows), tuned.most_rows)
        out, partial = x.new_empty(rows, w.outputs, dtype=dtype), None
        if tuned.parts > 1:
            partial = x.new_empty(tuned.parts, block, w.outputs, dtype=torch.float32)
        matmul.matmul[ceil_div(rows, block), ceil_div(w.outputs, tuned.columns) * tuned.parts](
            x, scales, w.matrix, out, partial, self._arrived, rows, w.format,
            BM=block, BN=tuned.columns, BK=tuned.depth, PARTS=tuned.parts, STAGES=tuned.stages,
            num_warps=tuned.warps, num_stages=tuned.stages, **self._early,
        )  # fmt: skip
        return out


def room_for(like: Tensor, rows: int, width: int, how: Rounding) -> Rounded:
    scales = like.new_empty(rows, ceil_div(width, how.group or width), dtype=torch.float32)
    return Rounded(like.new_empty(rows, width, dtype=FP8), scales, how)


def into(rounded: Rounded | None) -> dict[str, Any]:
    """The arguments that make a kernel round its rows too."""
    if rounded is None:
        return {"target": None, "GROUP": 0}
    codes, scales, how = rounded
    return {"target": rounding.Target(codes, scales, how.scale or 0.0), "GROUP": how.group}
