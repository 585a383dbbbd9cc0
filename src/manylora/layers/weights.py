"""A weight is an object that multiplies. How it is stored is its own business."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from manylora.ops.backend import Backend
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.ops.types import QuantizedInput


class Weight(Protocol):
    #: How it quantizes its inputs. The kernel that makes them may do so on its behalf.
    input_quant: ActivationQuant | None

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""


class DenseWeight:
    input_quant: ActivationQuant | None = None

    def __init__(self, ops: Backend, matrix: Tensor, logits: bool = False) -> None:
        self._linear = ops.linear
        self.packed = ops.linear.pack(matrix, logits)

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        return self._linear.matmul(x, self.packed)


class QuantizedWeight:
    """It stays as small as in the checkpoint, where the device has kernels for that."""

    def __init__(self, ops: Backend, matrix: Quantized, logits: bool = False) -> None:
        self._linear = ops.linear
        self.packed, self.input_quant = ops.linear.pack_quantized(matrix, logits)

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        return self._linear.matmul_quantized(x, self.packed, self.input_quant, quantized)


class JoinedWeight:
    """For fused modules that were quantized in different ways, or not all of them."""

    input_quant: ActivationQuant | None = None

    def __init__(self, parts: Sequence[Weight]) -> None:
        self._parts = parts

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        return torch.cat([part(x) for part in self._parts], 1)


class LookupWeight:
    """An embedding: its x is token ids, which stand for one-hot rows."""

    input_quant: ActivationQuant | None = None

    def __init__(self, table: Tensor) -> None:
        self.table = table  # [vocabulary, hidden]

    def __call__(self, x: Tensor, quantized: QuantizedInput | None = None) -> Tensor:
        return self.table.index_select(0, x)
