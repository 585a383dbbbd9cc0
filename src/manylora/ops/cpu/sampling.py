"""Launches the sampling kernel, with one task for each row of logits."""

import torch
from torch import Tensor

from manylora.ops.cpu.kernels.sampling import sample
from manylora.ops.cpu.kernels.vectors import LANES
from manylora.ops.cpu.launch import KernelSet
from manylora.ops.cpu.memory import empty_floats
from manylora.ops.reference.sampling import ReferenceSampling
from manylora.spec.pages import ceil_div


class CpuSampling(ReferenceSampling):
    def __init__(self, kernels: KernelSet) -> None:
        self._kernel = kernels.get(sample)

    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        """Choose a token for each row. `sampling_params.py` says what its `params` hold."""
        rows, vocab = logits.shape
        padded_vocab = ceil_div(vocab, LANES) * LANES
        out = torch.empty(rows, dtype=torch.int32)
        scratch = empty_floats(rows, 2, padded_vocab)  # each row's logits, and their probabilities
        self._kernel(rows, out, logits.float().contiguous(), params, scratch, vocab, padded_vocab)
        return out
