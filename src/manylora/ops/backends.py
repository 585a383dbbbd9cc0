"""Which ops a device gets. Triton and Numba are imported only where they run."""

import torch

from manylora.ops.plain import Ops


def ops_for(device: torch.device) -> type[Ops]:
    if device.type == "cuda":
        from manylora.ops.cuda.sparse import SparseOps

        return SparseOps
    if device.type == "cpu":
        from manylora.ops.cpu.ops import CpuOps

        return CpuOps
    return Ops
