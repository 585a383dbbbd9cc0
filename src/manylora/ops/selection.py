"""Chooses the back end for a device. Triton and Numba are imported only where they run."""

from manylora.ops.backend import Backend
from manylora.ops.config import BackendConfig
from manylora.ops.reference.backend import ReferenceBackend


def make_backend(config: BackendConfig) -> Backend:
    if config.device.type == "cuda":
        from manylora.ops.cuda.backend import CudaBackend

        return CudaBackend(config)
    if config.device.type == "cpu":
        from manylora.ops.cpu.backend import CpuBackend

        return CpuBackend(config)
    return ReferenceBackend(config)
