"""Copies between the host and the device that wait for neither."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy an array to the device without waiting for the work that is queued there."""
    host = torch.from_numpy(values)
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host.

    On a GPU, the result is valid only after `Runner.result` has waited for the step's CUDA event.
    """
    return tensor.to("cpu", non_blocking=tensor.is_cuda)
