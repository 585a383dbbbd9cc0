"""Launches the sampling kernel, with one program for each row of logits."""

import torch
from torch import Tensor
from triton import next_power_of_2

from manylora.ops.cuda.kernels.sampling import sample
from manylora.ops.cuda.launch import LaunchContext
from manylora.ops.interfaces import SamplingOps


class CudaSampling(SamplingOps):
    def __init__(self, context: LaunchContext) -> None:
        self._context = context

    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        """Choose a token for each row. `ops/sampling_params.py` defines a row of `params`."""
        rows, vocab = logits.shape
        out = self._context.empty(rows, dtype=torch.int32)
        block_n = min(next_power_of_2(vocab), 8192)
        sample[(rows,)](
            logits,
            params,
            out,
            VOCAB=vocab,
            STRIDE=logits.stride(0),
            BLOCK_N=block_n,
            num_warps=max(block_n // 256, 1),
        )
        return out
