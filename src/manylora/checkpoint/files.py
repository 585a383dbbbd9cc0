"""Where the layers get a base model's weights: from its checkpoint, or random ones for benchmarks.

Tensors are asked for by their canonical names (see `spec/model/names.py`). A `Run` is the range of
rows or columns that this rank holds, so that a rank reads only its share of each matrix.
"""

import zlib
from dataclasses import replace
from math import gcd
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from manylora.checkpoint.formats import READERS
from manylora.checkpoint.quantized_reader import QuantizedReader, Shape, group_inputs
from manylora.checkpoint.stored import FLOATS, StoredTensors
from manylora.ops.quantized import FP8, ActivationQuant, Quantized
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import EMBEDDING, HEAD, ROUTER, TensorNames, in_text_model
from manylora.spec.model.quantization import Quantization, Scheme
from manylora.spec.model.shards import Run

_CPU = torch.device("cpu")
_COMMON_NAMES = TensorNames()
_FP8_DEVIATION = 32  # the standard deviation of random FP8 codes, whose largest value is 448


class Tensors(Protocol):
    """A source of weights. `shape` is always that of the whole tensor, over all ranks."""

    def has_matrix(self, module: str) -> bool:
        """Whether a module's weight is stored, quantized or not."""

    def read(self, name: str, shape: tuple[int, ...], *part: Run) -> Tensor:
        """Read a part of a tensor: a `Run` for each leading dimension, and all of the others.

        A run may ask for padding, so that all ranks' parts have one size. The result has none of
        that padding. It may be a view of a file.
        """

    def matrix(self, module: str, shape: Shape, rows: Run, columns: Run) -> Tensor | Quantized:
        """Read a part of a module's weight: as `read` does, or as a `Quantized` on the device.

        Experts' routers and vision towers are never quantized. If the files hold them in a
        quantized format, they are dequantized here.
        """

    def skip(self, module: str) -> None:
        """Count all tensors in a module as read, because another rank holds that module."""

    def unread(self) -> list[str]:
        """The names of stored tensors that nothing has read, and that would be silently dropped."""


class Checkpoint:
    """The `Tensors` in a folder of safetensors files."""

    def __init__(
        self,
        folder: Path,
        quantization: Quantization | None = None,
        device: torch.device = _CPU,
        names: TensorNames = _COMMON_NAMES,
    ) -> None:
        self._stored = StoredTensors(folder, names)
        self._quantization = quantization
        self._device = device

    @classmethod
    def of(cls, model: ModelSpec, folder: Path, device: torch.device = _CPU) -> "Checkpoint":
        """Open a model's folder with that model's quantization and tensor names."""
        return cls(folder, model.quantization, device, model.names)

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self._stored or self._quantized_reader(module) is not None

    def read(self, name: str, shape: tuple[int, ...], *part: Run) -> Tensor:
        return self._stored.take(name, FLOATS, shape)[_slices(shape, part)]

    def matrix(self, module: str, shape: Shape, rows: Run, columns: Run) -> Tensor | Quantized:
        row_slice, column_slice = _slices(shape, (rows, columns))
        reader = self._quantized_reader(module)
        if reader:
            matrix = reader.read(shape, row_slice, column_slice)
            needs_floats = module.endswith(ROUTER) or not in_text_model(module)
            return matrix.dequantize() if needs_floats else matrix
        if not self._quantizes_at_load(module):
            return self.read(f"{module}.weight", shape, rows, columns)
        # Scales come from whole rows, so that the weights do not depend on the number of ranks.
        whole_rows = self.read(f"{module}.weight", shape, rows).to(self._device)
        matrix = Quantized.as_fp8(whole_rows)
        codes = matrix.codes.view(torch.uint8)[:, column_slice].contiguous().view(FP8)
        return replace(matrix, codes=codes, groups=matrix.groups[column_slice])

    def skip(self, module: str) -> None:
        self._stored.skip(module)

    def unread(self) -> list[str]:
        return self._stored.unread()

    def module_weight(self, path: str, kind: str = "weight") -> Tensor:
        """Read a module's whole weight or bias as floats, for adapters that depend on its values.

        `kind` is "bias", "weight" for the values that are served, or "original" for the weight
        before any quantization at load. Only "weight" gives a tied head the embedding's matrix.
        """
        rounds_to_fp8 = kind == "weight" and self._quantizes_at_load(path)
        parameter = "weight" if kind == "original" else kind
        if path == HEAD and kind == "weight" and not self.has_matrix(HEAD):
            path = EMBEDDING
        reader = self._quantized_reader(path) if parameter == "weight" else None
        if reader:
            shape = reader.shape()
            return reader.read(shape, *_slices(shape, ())).dequantize()
        tensor = self._stored.take(f"{path}.{parameter}", FLOATS)
        if rounds_to_fp8:
            return Quantized.as_fp8(tensor).dequantize()
        return tensor

    def _quantizes_at_load(self, module: str) -> bool:
        """Whether the files hold a module's weight as floats that become FP8 as they are read."""
        quantization = self._quantization
        return quantization is not None and quantization.converted and quantization.covers(module)

    def _quantized_reader(self, module: str) -> QuantizedReader | None:
        """The reader of a module's weight, or None unless the files hold it quantized."""
        quantization = self._quantization
        if not quantization or quantization.converted:
            return None
        scheme = quantization.scheme(self._stored.name_in_files(module))
        if not scheme:
            return None
        reader = READERS[scheme.layout](self._stored, module, scheme, self._device)
        return reader if reader.present() else None


class RandomTensors:
    """Random `Tensors` that keep activations near unit size, and are the same on every run."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantization: Quantization | None = None
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._quantization = quantization

    def has_matrix(self, module: str) -> bool:
        """Nothing counts as stored, so an LM head that the config ties stays the embedding."""
        return False

    def read(self, name: str, shape: tuple[int, ...], *part: Run) -> Tensor:
        tensor = self._empty(_slices(shape, part), self._dtype)
        mean = 1.0 if "norm" in name else 0.0
        deviation = shape[-1] ** -0.5 if shape else 1.0
        return tensor.normal_(mean, deviation, generator=_seeded(name, self._device))

    def matrix(self, module: str, shape: Shape, rows: Run, columns: Run) -> Tensor | Quantized:
        if self._quantization and self._quantization.covers(module):
            scheme = self._quantization.scheme(module)
            if scheme:
                return self._quantized(module, scheme, shape[1], *_slices(shape, (rows, columns)))
        return self.read(f"{module}.weight", shape, rows, columns)

    def skip(self, module: str) -> None:
        pass

    def unread(self) -> list[str]:
        return []

    def _quantized(
        self, module: str, scheme: Scheme, inputs: int, rows: slice, columns: slice
    ) -> Quantized:
        """Make a part of a matrix with so many `inputs`, with random codes and scales."""
        generator = _seeded(module, self._device)
        # Inputs that share a scale are a group, and `kept` is the groups that these columns use.
        groups, kept = group_inputs(_input_groups(module, scheme, inputs), columns)
        groups = groups.to(self._device)  # [columns]
        scales = self._empty((rows, kept), torch.float32).uniform_(0.8, 1.2, generator=generator)
        scales *= inputs**-0.5  # [rows, kept groups]

        if scheme.layout == "fp8":
            values = self._empty((rows, columns), self._dtype)
            values.normal_(0, _FP8_DEVIATION, generator=generator)
            scales /= _FP8_DEVIATION
            input_quant = None
            if scheme.inputs == "dynamic":
                input_quant = ActivationQuant(scheme.input_group)
            elif scheme.inputs == "static":
                input_quant = ActivationQuant(scale=1 / 16)
            return Quantized(values.to(FP8), 8, scales, groups, input_quant=input_quant)

        if scheme.layout == "mxfp4":
            codes = self._empty((rows, columns), torch.uint8).random_(16, generator=generator)
            powers_of_two = (scales / 3).log2().round().exp2()  # its values' root mean square is 3
            return Quantized.of_mxfp4(codes, powers_of_two, groups)

        zero = 2 ** (scheme.bits - 1)  # the code in the middle, which stands for 0
        codes = self._empty((rows, columns), torch.uint8).random_(1, 2 * zero, generator=generator)
        scales *= 3**0.5  # values that are uniform between -1 and 1 have a variance of a third
        if scheme.layout == "bitsandbytes":
            table = torch.arange(-zero, zero, device=self._device) / zero  # each code's value
            return Quantized(codes, scheme.bits, scales, groups, table=table)
        return Quantized(codes, scheme.bits, scales / zero, groups, torch.full_like(scales, zero))

    def _empty(self, part: tuple[slice, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty([x.stop - x.start for x in part], device=self._device, dtype=dtype)


def _input_groups(module: str, scheme: Scheme, inputs: int) -> Tensor:
    """Make up which inputs share a scale: the number of each one's group, [inputs]."""
    group_size = scheme.block[1] or inputs
    if scheme.layout == "bitsandbytes":  # whose blocks run on from one row into the next
        group_size = gcd(group_size, inputs)
    if not scheme.shuffled:
        return torch.arange(inputs) // group_size
    # As in real files with act-order, modules with the same input have the same order.
    parent = module.rpartition(".")[0]
    return torch.randperm(inputs, generator=_seeded(parent, _CPU)) // group_size


def _seeded(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def _slices(shape: tuple[int, ...], part: tuple[Run, ...]) -> tuple[slice, ...]:
    """A slice for each dimension: its run in `part`, cut off at the tensor's end, or all of it."""
    slices = [
        slice(min(run.start, size), min(run.stop, size))
        for run, size in zip(part, shape[: len(part)], strict=True)
    ]
    slices += [slice(0, size) for size in shape[len(part) :]]
    return tuple(slices)
