"""Corrects Triton's interpreter where it differs from a GPU."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

FP8 = torch.float8_e4m3fn


def cast_fp8_as_a_gpu_does(monkeypatch):
    """Use torch's casts. The interpreter's lose the carry in rounding, and the smallest values."""
    convert = interpreter._convert_float

    def exact(values, source, target, rounding):
        if target == tl.float8e4nv:
            return torch.from_numpy(np.array(values)).to(FP8).view(torch.uint8).numpy()
        if source == tl.float8e4nv:
            wide = torch.from_numpy(np.array(values)).view(FP8).float().numpy()
            return wide.astype(f"float{target.primitive_bitwidth}")
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", exact)
