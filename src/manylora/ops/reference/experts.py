"""A mixture of experts in plain torch, one expert at a time.

A *pair* is a row (a token) and one of its top-k experts; pair p belongs to row p // top-k.

A *site* is one projection of the *local* experts, those that this rank holds. Its *slices* are the
modules fused in it, such as gate and up, whose columns start at `site.bounds`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from manylora.ops.batch import Batch, Ints
from manylora.ops.interfaces import ExpertOps, LinearOps
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.ops.reference.directory import DirectoryReader, rows_by_adapter
from manylora.ops.types import Activation, PackedWeight, Routes
from manylora.spec.model import ExpertsSpec
from manylora.spec.model.shards import Run, Site


class ReferenceExperts(ExpertOps):
    def __init__(self, linear: LinearOps, directories: DirectoryReader) -> None:
        self._linear = linear
        self._directories = directories

    def route(self, logits: Tensor, bias: Tensor | None, spec: ExpertsSpec, batch: Batch) -> Routes:
        experts, weights = choose_experts(logits, bias, spec)
        # A padding row has no KV slot. It gets the expert -1, so that no expert computes it.
        is_token = batch.slot_mappings[0][:, None] >= 0
        return Routes(experts.where(is_token, -1), weights, spec.count)

    def sort(self, routes: Routes, site: Site) -> Routes:
        """List (index among the local experts, its pairs) for each one that has any pairs."""
        local = site.experts or Run.whole(routes.num_experts)
        sorted_experts, order = routes.experts.flatten().sort(stable=True)
        experts, counts = sorted_experts.unique_consecutive(return_counts=True)
        lists = [
            (expert - local.start, pairs)
            for expert, pairs in zip(experts.tolist(), order.split(counts.tolist()), strict=True)
            if local.start <= expert < local.stop
        ]
        return replace(routes, pairs_by_expert=lists)

    def pack(
        self, matrices: Sequence[Tensor | Quantized]
    ) -> tuple[PackedWeight, ActivationQuant | None]:
        """Keep a list with each expert's weight and activation quantization."""
        weights = []
        for matrix in matrices:
            if isinstance(matrix, Quantized):
                weights.append(self._linear.pack_quantized(matrix))
            else:
                weights.append((self._linear.pack(matrix), None))
        return weights, None

    def grouped_matmul(
        self,
        x: Activation,
        weight: PackedWeight,
        bias: Tensor | None,
        routes: Routes,
        site: Site,
        batch: Batch,
    ) -> Tensor:
        rows, top_k = routes.experts.shape
        out = x.value.new_zeros(rows * top_k, site.bounds[-1])
        # x has either one input for each row, which its top-k pairs share, or one for each pair.
        pairs_per_input = len(out) // len(x.value)
        row_adapters = batch.gathered_row_adapters.cpu().numpy()
        for expert, pairs in routes.pairs_by_expert:
            inputs = x.value[pairs // pairs_per_input]
            matrix, quant = weight[expert]
            y = self._linear.matmul_quantized(inputs, matrix, quant, None)
            if bias is not None:
                y += bias[expert]
            if batch.key.has_expert_adapters:
                pair_adapters = row_adapters[(pairs // top_k).cpu().numpy()]
                self._add_lora(inputs, y, pair_adapters, site, expert)
            out[pairs] = y
        return out

    def combine(self, y: Tensor, routes: Routes, site: Site) -> Tensor:
        by_row = y.view(*routes.experts.shape, -1)  # pairs of other ranks' experts are zero here
        return (by_row * routes.weights[..., None]).sum(1).to(y.dtype)

    def _add_lora(self, x: Tensor, y: Tensor, row_adapters: Ints, site: Site, expert: int) -> None:
        """Add the LoRA terms of one expert to its output y, for each row's adapters.

        A row may mix several adapters, each with a weight. `combine` applies the router's weights.
        """
        for adapter, rows, mix_weights in rows_by_adapter(row_adapters):
            for index, (left, right) in enumerate(pairwise(site.bounds)):
                factors = self._directories.factors(
                    adapter, site, expert * len(site.slices) + index
                )
                if factors is not None:
                    a, b = (factor.to(y.dtype) for factor in factors)
                    y[rows, left:right] += (x[rows] @ a.T * mix_weights.to(y)) @ b


def choose_experts(logits: Tensor, bias: Tensor | None, spec: ExpertsSpec) -> tuple[Tensor, Tensor]:
    """Return each row's experts and their weights, both [rows, top-k]."""
    scores = logits.float().sigmoid() if spec.sigmoid else logits.float().softmax(1)
    ranking = scores if bias is None else scores + bias
    if spec.groups > 1:  # As in DeepSeek, only the experts of the best groups may be chosen.
        by_group = ranking.unflatten(1, (spec.groups, -1))
        group_scores = by_group.topk(spec.group_best).values.sum(2)  # [rows, groups]
        kept = group_scores.topk(spec.kept_groups).indices
        penalty = torch.full_like(group_scores, -torch.inf).scatter_(1, kept, 0)
        ranking = (by_group + penalty[..., None]).flatten(1)
    experts = ranking.topk(spec.per_token).indices
    weights = scores.gather(1, experts)
    if spec.normalized:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return experts.int(), weights * spec.scale
