"""A linear layer's base weight, as an object that multiplies, however it is stored.

`packed` is a weight in the layout that the back end's kernels read. `ModelWeights` takes ownership
of its tensors, so that it can count their memory, give it up and take it back.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from manylora.ops.interfaces import LinearOps
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.ops.types import QuantizedInput


class Matrix(Protocol):
    #: How it quantizes its input, if it does. The op that makes the input may do that for it.
    input_quant: ActivationQuant | None

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        """[rows, inputs] to [rows, outputs]. `quantized` is x under `input_quant`, if at hand.

        A matrix whose `input_quant` is None has no use for `quantized`, and ignores it.
        """


class DenseMatrix:
    input_quant: ActivationQuant | None = None

    def __init__(self, ops: LinearOps, matrix: Tensor, logits: bool = False) -> None:
        """`logits` says that it is the LM head, whose products keep their whole precision."""
        self._ops = ops
        self.packed = ops.pack(matrix, logits)

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        return self._ops.matmul(x, self.packed)


class QuantizedMatrix:
    """It stays as small as in the checkpoint, where the device has kernels for that."""

    def __init__(self, ops: LinearOps, matrix: Quantized, logits: bool = False) -> None:
        self._ops = ops
        self.packed, self.input_quant = ops.pack_quantized(matrix, logits)

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        return self._ops.matmul_quantized(x, self.packed, self.input_quant, quantized)


class JoinedMatrix:
    """Fused modules that cannot be one GEMM, since they are not all quantized in the same way."""

    input_quant: ActivationQuant | None = None

    def __init__(self, parts: Sequence[Matrix]) -> None:
        self._parts = parts

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        return torch.cat([part(x) for part in self._parts], 1)


class EmbeddingTable:
    """Its x is token ids, [rows], which stand for one-hot rows."""

    input_quant: ActivationQuant | None = None

    def __init__(self, table: Tensor) -> None:
        self.table = table  # [vocabulary, hidden]

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        return self.table.index_select(0, x)
