"""A mixture of experts on a CPU. A *site* is one projection of all experts."""

import numpy as np
import torch
from torch import Tensor

from manylora.ops.batch import Batch, Ints
from manylora.ops.reference.experts import ReferenceExperts, choose_experts
from manylora.ops.types import Routes
from manylora.spec.model import ExpertsSpec
from manylora.spec.model.shards import Site


class CpuExperts(ReferenceExperts):
    """The reference's loop over experts. With `CpuLinear`, its GEMMs take our kernels."""


class DeterministicCpuExperts(CpuExperts):
    """For `--deterministic`: routes each row, and adds its LoRA terms, apart from the other rows.

    Those two run in plain torch, whose rounding of a row depends on the batch; see `by_row.py`.
    """

    def route(self, logits: Tensor, bias: Tensor | None, spec: ExpertsSpec, batch: Batch) -> Routes:
        chosen = [choose_experts(row.clone(), bias, spec) for row in logits.split(1)]
        experts, weights = map(torch.cat, zip(*chosen, strict=True))
        return Routes(experts, weights, spec.count)  # a CPU's steps have no padding rows

    def _add_lora(self, x: Tensor, y: Tensor, row_adapters: Ints, site: Site, expert: int) -> None:
        # A row's several adapters are added in the request's order. The reference adds them by
        # address, and where an adapter lies in memory depends on earlier requests.
        for row, member in np.argwhere(row_adapters[..., 0] >= 0).tolist():
            one = slice(row, row + 1)
            adapter = row_adapters[one, member : member + 1]
            super()._add_lora(x[one], y[one], adapter, site, expert)
