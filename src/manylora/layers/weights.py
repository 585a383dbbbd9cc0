"""A weight is an object that multiplies. How it is stored is its own business."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from manylora.ops.plain import Ops
from manylora.ops.quantized import Quantized, Rounding
from manylora.ops.types import Rounded


class Weight(Protocol):
    #: How it rounds its inputs. The kernel that makes them may do so on its behalf.
    rounding: Rounding | None

    def __call__(self, x: Tensor, rounded: Rounded | None = None) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""


class DenseWeight:
    rounding: Rounding | None = None

    def __init__(self, ops: Ops, matrix: Tensor, logits: bool = False) -> None:
        self._ops, self.packed = ops, ops.pack(matrix, logits)

    def __call__(self, x: Tensor, rounded: Rounded | None = None) -> Tensor:
        return self._ops.matmul(x, self.packed)


class QuantizedWeight:
    """It stays as small as in the checkpoint, where the device has kernels for that."""

    def __init__(self, ops: Ops, matrix: Quantized, logits: bool = False) -> None:
        self._ops = ops
        self.packed, self.rounding = ops.pack_quantized(matrix, logits)

    def __call__(self, x: Tensor, rounded: Rounded | None = None) -> Tensor:
        return self._ops.matmul_quantized(x, self.packed, self.rounding, rounded)


class JoinedWeight:
    """For fused modules that were quantized in different ways, or not all of them."""

    rounding: Rounding | None = None

    def __init__(self, parts: Sequence[Weight]) -> None:
        self._parts = parts

    def __call__(self, x: Tensor, rounded: Rounded | None = None) -> Tensor:
        return torch.cat([part(x) for part in self._parts], 1)


class LookupWeight:
    """An embedding: its x is token ids, which stand for one-hot rows."""

    rounding: Rounding | None = None

    def __init__(self, table: Tensor) -> None:
        self.table = table  # [vocabulary, hidden]

    def __call__(self, x: Tensor, rounded: Rounded | None = None) -> Tensor:
        return self.table.index_select(0, x)
