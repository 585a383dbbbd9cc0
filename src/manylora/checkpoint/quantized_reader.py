"""The steps that reading a quantized matrix takes in every format of `formats.py`.

A matrix is [outputs, inputs]: its rows are outputs and its columns inputs. A reader returns only
the rows and columns that one tensor-parallel rank holds.

A *code* is one quantized weight. A *word* is a stored integer that packs several codes. A *block*
is a rectangle of weights that share a scale, and an input's *group* is the column of blocks that it
belongs to. With act-order (`desc_act`), the inputs of a group are not side by side.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.checkpoint.stored import StoredTensors
from manylora.ops.quantized import Quantized
from manylora.spec.errors import ModelError
from manylora.spec.model.quantization import Scheme
from manylora.spec.pages import ceil_div

Shape = tuple[int, int]  # outputs, inputs
INDEX_DTYPES = ("I32", "I64")


def group_inputs(groups: Tensor, columns: slice) -> tuple[Tensor, slice]:
    """Narrow every input's group, [inputs], to some columns.

    Returns each column's group and the range of groups whose scales must be kept. The returned
    groups count from the start of that range.
    """
    column_groups = groups[columns]
    act_order = (groups.diff() < 0).any()
    if act_order:  # any group may occur among the columns
        return column_groups, slice(0, int(groups.max()) + 1)
    if len(column_groups) == 0:
        return column_groups, slice(0, 0)
    kept = slice(int(column_groups[0]), int(column_groups[-1]) + 1)
    return column_groups - kept.start, kept


@dataclass
class QuantizedReader(ABC):
    """Reads one module's matrix. A `name` is that of a tensor within the module, like "scales"."""

    stored: StoredTensors
    module: str
    scheme: Scheme
    device: torch.device

    @abstractmethod
    def present(self) -> bool:
        """Whether the module is stored in this format."""

    @abstractmethod
    def shape(self) -> Shape:
        """The matrix's shape according to the stored tensors."""

    @abstractmethod
    def read(self, shape: Shape, rows: slice, columns: slice) -> Quantized:
        """Copy a part of the matrix to the device. The whole must have the given `shape`."""

    def has(self, name: str) -> bool:
        return f"{self.module}.{name}" in self.stored

    def dtype(self, name: str) -> str:
        return self.stored.dtype(f"{self.module}.{name}")

    def take(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
        """Memory-map a tensor. It must have one of the `dtypes`, and of the `shapes` if any."""
        return self.stored.take(f"{self.module}.{name}", dtypes, *shapes)

    def require(self, holds: object, name: str, problem: str) -> None:
        """Refuse the checkpoint unless `holds` is true."""
        if not holds:
            raise ModelError(f"{self.module}.{name} {problem}.")

    def ignore_if_zero(self, *names: str) -> None:
        """Accept tensors that some writers store without need, as long as they are all zeros.

        One with other values stays unread, and a checkpoint with unread tensors is refused.
        """
        for name in names:
            if self.has(name):
                self.stored.ignore_if_zero(f"{self.module}.{name}")

    def finite_floats(self, name: str, values: Tensor) -> Tensor:
        """Copy values of the tensor `name` to the device as float32, refusing NaN and infinity."""
        values = values.to(self.device, copy=True).float().contiguous()
        self.require(values.isfinite().all(), name, "holds values that are not finite")
        return values

    def word_count(self, codes: int) -> int:
        """The number of 32-bit words that so many codes take."""
        return ceil_div(codes * self.scheme.bits, 32)

    def block_counts(self, shape: Shape) -> Shape:
        """The number of blocks along the outputs, and along the inputs."""
        outputs, inputs = shape
        height, width = self.scheme.block  # 0 stands for the whole dimension
        return ceil_div(outputs, height or outputs), ceil_div(inputs, width or inputs)

    def column_groups(self, shape: Shape, columns: slice, name: str = "") -> tuple[Tensor, slice]:
        """Each column's group and the range of groups to keep, as `group_inputs` gives them.

        `name` is the tensor in which the format may list every input's group. With act-order
        (`scheme.shuffled`), that tensor must exist.
        """
        _, inputs = shape
        group_size = self.scheme.block[1] or inputs
        groups = torch.arange(inputs) // group_size  # [inputs]
        if name and (self.has(name) or self.scheme.shuffled):
            listed = self.take(name, INDEX_DTYPES, (inputs,)).long()
            # A writer that has no use for the list may leave it filled with -1.
            if self.scheme.shuffled or (listed != -1).any():
                _, count = self.block_counts(shape)
                in_range = (listed >= 0) & (listed < count)
                self.require(in_range.all(), name, f"names groups outside 0 to {count - 1}")
                groups = listed
        groups, kept = group_inputs(groups, columns)
        return groups.to(self.device), kept

    def read_per_row(
        self, name: str, dtypes: Collection[str], shape: Shape, rows: slice, kept: slice
    ) -> Tensor:
        """Read scales or zero points, stored once a block, as [rows, kept groups] in float32.

        `kept` is the range of groups that `column_groups` returns.
        """
        row_blocks, group_count = self.block_counts(shape)
        shapes: list[tuple[int, ...]] = [(row_blocks, group_count)]
        if group_count == 1:  # then a vector will do, or one number for the whole matrix
            shapes += [(row_blocks,), (), (1,), (1, 1)]
        by_block = self.take(name, dtypes, *shapes).reshape(-1, group_count)
        height = self.scheme.block[0] if len(by_block) > 1 else shape[0]
        first_block = rows.start // height
        stop_block = ceil_div(rows.stop, height)
        values = self.finite_floats(name, by_block[first_block:stop_block, kept])
        block_of_row = torch.arange(rows.start, rows.stop, device=self.device) // height
        return values[block_of_row - first_block]

    def unpack(self, words: Tensor, span: slice, order: Collection[int] = ()) -> Tensor:
        """Unpack a span of the codes in each row of `words`, as [rows, span] in uint8.

        A word's first code is in its lowest bits, unless `order` lists each code's position.
        """
        per_word = words.element_size() * 8 // self.scheme.bits
        first_word = span.start // per_word
        stop_word = ceil_div(span.stop, per_word)
        words = words[:, first_word:stop_word].to(self.device)
        codes = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        if self.scheme.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
        if order:
            by_word = codes.unflatten(1, (stop_word - first_word, per_word))
            codes = by_word[..., list(order)].flatten(1)
        skipped = first_word * per_word
        return codes[:, span.start - skipped : span.stop - skipped].contiguous()
