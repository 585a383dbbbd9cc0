"""Which ops a device gets. Triton and Numba are imported only where they run."""

import os

import torch

from manylora.ops.plain import Ops


def ops_for(device: torch.device) -> type[Ops]:
    # Triton's interpreter runs the GPU's kernels on a CPU, slowly, for debugging.
    if device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
        from manylora.ops.cuda.ops import CudaOps

        return CudaOps
    return Ops
