"""Launches the kernels of a mixture of experts.

A *pair* is a row (a token) and one of its top-k experts. The *local* experts are those that this
GPU holds. The routes never leave the GPU, so every grid is sized for the worst case.

A *site* is one projection of all local experts, `site.experts`. Its *slices* are the modules fused
in it, such as gate and up, and `site.bounds[-1]` is one expert's outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from triton import next_power_of_2

from manylora.ops.batch import Batch
from manylora.ops.cuda.kernels.experts import combine, grouped_matmul, route, sort_pairs
from manylora.ops.cuda.launch import LaunchContext
from manylora.ops.cuda.linear import CudaLinear
from manylora.ops.cuda.lora import CudaLora
from manylora.ops.cuda.packing import CudaWeight
from manylora.ops.cuda.tuning import ExpertShape
from manylora.ops.interfaces import ExpertOps
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.ops.types import Activation, Routes
from manylora.spec.errors import ModelError
from manylora.spec.model import ExpertsSpec
from manylora.spec.model.shards import Site
from manylora.spec.pages import ceil_div

T = TypeVar("T")


class CudaExperts(ExpertOps):
    """The Triton implementation of `ExpertOps`, which documents each method and its shapes."""

    def __init__(self, context: LaunchContext, linear: CudaLinear, lora: CudaLora) -> None:
        self._context = context
        self._linear = linear
        self._lora = lora
        self._counters = context.new_counters()
        self._stream = None  # there is none in Triton's interpreter
        if context.config.device.type == "cuda":
            self._stream = torch.cuda.Stream(context.config.device)

    def run_both(
        self, routed: Callable[[], Tensor], shared: Callable[[], T], batch: Batch
    ) -> tuple[Tensor, T]:
        if self._stream is None or not self._context.tuning.overlaps_experts(batch.key):
            return super().run_both(routed, shared, batch)
        # The routed experts take the side stream, since they share no scratch with linear layers.
        # Their memory is reused only in that stream, after it has waited for the main one again.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            routed_sum = routed()
        shared_result = shared()
        torch.cuda.current_stream().wait_stream(self._stream)
        return routed_sum, shared_result

    def route(self, logits: Tensor, bias: Tensor | None, spec: ExpertsSpec, batch: Batch) -> Routes:
        rows = len(logits)
        experts = self._context.empty(rows, spec.per_token, dtype=torch.int32)
        weights = self._context.empty(rows, spec.per_token, dtype=torch.float32)
        route[(rows,)](
            logits=logits,
            bias=bias,
            slot_mapping=batch.slot_mappings[0],  # only marks padding rows, so any table will do
            experts=experts,
            weights=weights,
            scale=spec.scale,
            NUM_EXPERTS=spec.count,
            TOP_K=spec.per_token,
            SIGMOID=spec.sigmoid,
            NORMALIZE=spec.normalized,
            NUM_GROUPS=spec.groups,
            KEPT_GROUPS=spec.kept_groups,
            GROUP_TOP_K=spec.group_best,
            BLOCK_E=next_power_of_2(spec.count),
            BLOCK_K=next_power_of_2(spec.per_token),
            BLOCK_G=next_power_of_2(spec.groups),
            num_warps=1,
            **self._context.pdl,
        )
        return Routes(experts, weights, spec.count)

    def sort(self, routes: Routes, site: Site) -> Routes:
        assert site.experts is not None
        rows, top_k = routes.experts.shape
        local_experts = len(site.experts)
        pairs = self._context.empty(local_experts, rows, dtype=torch.int32)
        counts = self._context.empty(local_experts, 1, dtype=torch.int32)
        block_p = 256 if rows <= 64 else 4096
        sort_pairs[(local_experts,)](
            experts=routes.experts,
            pairs=pairs,
            counts=counts,
            num_rows=rows,
            expert_start=site.experts.start,
            TOP_K=top_k,
            BLOCK_P=block_p,
            num_warps=max(block_p // 512, 1),
            **self._context.pdl,
        )
        return replace(routes, pairs_by_expert=(pairs, counts))

    def pack(
        self, matrices: Sequence[Tensor | Quantized]
    ) -> tuple[CudaWeight, ActivationQuant | None]:
        """Stack the experts into one tall matrix.

        The second result says how the op before may quantize this matrix's input, if at all.
        """
        dense = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
        quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
        if not quantized:
            return self._linear.pack(torch.cat(dense)), None
        quantized = _share_static_scale(quantized)
        if dense or not all(quantized[0].joins(other) for other in quantized[1:]):
            raise ModelError(
                "the experts of a layer differ in their format or in the order of their inputs "
                "(desc_act). On a GPU they must be alike; use a checkpoint in which they are."
            )
        return self._linear.pack_quantized(Quantized.join(quantized))

    def grouped_matmul(
        self,
        x: Activation,
        weight: CudaWeight,
        bias: Tensor | None,
        routes: Routes,
        site: Site,
        batch: Batch,
    ) -> Tensor:
        assert site.experts is not None
        rows, top_k = routes.experts.shape
        num_pairs = rows * top_k
        local_experts = len(site.experts)
        width = site.bounds[-1]
        inputs = self._linear.permute_inputs(x.value, weight)
        x_scales = None
        if weight.input_quant:
            # An FP8 weight's inputs are never permuted, so a copy that was quantized earlier fits.
            inputs, x_scales, _ = x.quantized or self._linear.quantize(inputs, weight.input_quant)

        shape = ExpertShape(
            routes.num_experts, top_k, width, weight.inputs, weight.block_k, weight.bits
        )
        sizes = self._context.tuning.grouped_matmul(rows, shape)
        block_m = sizes.max_block_m
        # Each expert may add one tile that is not full, and no tile is empty.
        max_tiles = min(num_pairs // block_m + local_experts, num_pairs)
        pairs, counts = routes.pairs_by_expert
        out = self._context.empty(num_pairs, width)
        partials = None
        if sizes.split_k > 1:
            partials = self._context.empty(sizes.split_k, num_pairs, width, dtype=torch.float32)
        grouped_matmul[ceil_div(width, sizes.block_n), max_tiles, sizes.split_k](
            x=inputs,
            x_scales=x_scales,
            w=weight.tensors,
            bias=bias,
            pairs=pairs,
            counts=counts,
            out=out,
            partials=partials,
            counters=self._counters,
            num_pairs=num_pairs,
            num_rows=rows,
            FORMAT=weight.format,
            NUM_EXPERTS=local_experts,
            PAIRS_PER_INPUT=num_pairs // len(inputs),
            BLOCK_E=next_power_of_2(local_experts),
            BLOCK_M=block_m,
            BLOCK_N=sizes.block_n,
            BLOCK_K=sizes.block_k,
            SPLIT_K=sizes.split_k,
            WARP_SPLITS=sizes.warp_splits,
            STAGES=sizes.stages,
            num_warps=sizes.warps,
            num_stages=sizes.stages,
            **self._context.pdl,
        )
        if batch.key.has_expert_adapters:
            by_slice = out.view(rows, top_k, len(site.slices), -1)
            self._lora.bgmv(x.value, by_slice, batch.gathered_row_adapters, site, routes.experts)
        return out

    def combine(self, y: Tensor, routes: Routes, site: Site) -> Tensor:
        assert site.experts is not None
        rows, top_k = routes.experts.shape
        width = y.shape[1]
        out = self._context.empty(rows, width)
        block_n = 1024
        combine[rows, ceil_div(width, block_n)](
            y=y,
            experts=routes.experts,
            weights=routes.weights,
            out=out,
            expert_start=site.experts.start,
            expert_end=site.experts.stop,
            N=width,
            TOP_K=top_k,
            BLOCK_N=block_n,
            **self._context.pdl,
        )
        return out


def _share_static_scale(experts: list[Quantized]) -> list[Quantized]:
    """If all experts have static activation scales, give them all the largest.

    Their input is quantized once for all of them, and with the largest scale none saturates sooner.
    """
    quants = [expert.input_quant for expert in experts if expert.input_quant]
    if len(quants) < len(experts) or not all(quant.scale for quant in quants):
        return experts
    largest = max(quants, key=lambda quant: quant.scale or 0.0)
    return [replace(expert, input_quant=largest) for expert in experts]
