"""A weight is an object that multiplies. How it is stored is its own business."""

from typing import Protocol

from torch import Tensor

from manylora.ops.plain import Ops


class Weight(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""


class DenseWeight:
    def __init__(self, ops: Ops, matrix: Tensor) -> None:
        self._ops, self._packed = ops, ops.pack(matrix)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.matmul(x, self._packed)


class LookupWeight:
    """An embedding: its x is token ids, which stand for one-hot rows."""

    def __init__(self, table: Tensor) -> None:
        self.table = table  # [vocabulary, hidden]

    def __call__(self, x: Tensor) -> Tensor:
        return self.table.index_select(0, x)
