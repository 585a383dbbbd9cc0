"""A base model's tensors, from its safetensors files or made up."""

import zlib
from dataclasses import replace
from math import gcd
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from manylora.checkpoint.formats import READERS
from manylora.checkpoint.quantized_reader import QuantizedReader, Shape, group_inputs
from manylora.checkpoint.stored import FLOATS, Stored
from manylora.ops.quantized import FP8, ActivationQuant, Quantized
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import EMBEDDING, HEAD, ROUTER, TensorNames, in_text_model
from manylora.spec.model.quantization import Quantization, Scheme
from manylora.spec.model.shards import Run

_CPU = torch.device("cpu")
_COMMON_NAMES = TensorNames()


class Tensors(Protocol):
    def has_matrix(self, module: str) -> bool:
        """Whether a module's weight is stored, quantized or not."""

    def read(self, name: str, shape: tuple[int, ...], *part: Run) -> Tensor:
        """A part of a tensor of this `shape`, without any padding. It may be a view of a file."""

    def matrix(self, module: str, shape: Shape, rows: Run, columns: Run) -> Tensor | Quantized:
        """As `read` gives a module's weight, or if it is quantized, a copy on the device.

        Routers and towers never are: if the files hold them so, they are dequantized.
        """

    def skip(self, module: str) -> None:
        """Count all tensors in a module as read: they are another rank's."""

    def unread(self) -> list[str]: ...


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        quantization: Quantization | None = None,
        device: torch.device = _CPU,
        names: TensorNames = _COMMON_NAMES,
    ) -> None:
        self._stored = Stored(folder, names)
        self._quantization = quantization
        self._device = device

    @classmethod
    def of(cls, model: ModelSpec, folder: Path, device: torch.device = _CPU) -> "Checkpoint":
        return cls(folder, model.quantization, device, model.names)

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self._stored or self._format(module) is not None

    def read(self, name: str, shape: tuple[int, ...], *part: Run) -> Tensor:
        return self._stored.take(name, FLOATS, shape)[_slices(shape, part)]

    def matrix(self, module: str, shape: Shape, rows: Run, columns: Run) -> Tensor | Quantized:
        down, across = _slices(shape, (rows, columns))
        if stored := self._format(module):
            found = stored.read(shape, down, across)
            plain = module.endswith(ROUTER) or not in_text_model(module)
            return found.dequantize() if plain else found
        if not self._converts(module):
            return self.read(f"{module}.weight", shape, rows, columns)
        # Scales come from whole rows, so that the weights do not depend on the number of ranks.
        whole = Quantized.as_fp8(self.read(f"{module}.weight", shape, rows).to(self._device))
        codes = whole.codes.view(torch.uint8)[:, across].contiguous().view(FP8)
        return replace(whole, codes=codes, groups=whole.groups[across])

    def skip(self, module: str) -> None:
        self._stored.skip(module)

    def unread(self) -> list[str]:
        return self._stored.unread()

    def module_weight(self, path: str, kind: str = "weight") -> Tensor:
        """A module's whole bias or weight, dequantized. A tied head's is the embedding's.

        The "original" is the weight before any conversion while loading.
        """
        converts = kind == "weight" and self._converts(path)
        kind = "weight" if kind == "original" else kind
        if path == HEAD and not self.has_matrix(HEAD):
            path = EMBEDDING
        if kind == "weight" and (stored := self._format(path)):
            shape = stored.shape()
            return stored.read(shape, *_slices(shape, ())).dequantize()
        found = self._stored.take(f"{path}.{kind}", FLOATS)
        return Quantized.as_fp8(found).dequantize() if converts else found

    def _converts(self, module: str) -> bool:
        quantization = self._quantization
        return quantization is not None and quantization.converted and quantization.covers(module)

    def _format(self, module: str) -> QuantizedReader | None:
        quantization = self._quantization
        if not quantization or quantization.converted:
            return None
        if not (how := quantization.scheme(self._stored.spelled(module))):
            return None
        found = READERS[how.layout](self._stored, module, how, self._device)
        return found if found.present() else None


class RandomTensors:
    """Weights that keep activations near unit size, the same on every run."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantization: Quantization | None = None
    ) -> None:
        self._device, self._dtype, self._quantization = device, dtype, quantization

    def has_matrix(self, module: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], *part: Run) -> Tensor:
        tensor = self._empty(_slices(shape, part), self._dtype)
        generator = _seeded(name, self._device)
        return tensor.normal_(float("norm" in name), shape[-1] ** -0.5, generator=generator)

    def matrix(self, module: str, shape: Shape, rows: Run, columns: Run) -> Tensor | Quantized:
        quantization = self._quantization
        if quantization and quantization.covers(module) and (how := quantization.scheme(module)):
            return self._quantized(module, how, shape[1], *_slices(shape, (rows, columns)))
        return self.read(f"{module}.weight", shape, rows, columns)

    def skip(self, module: str) -> None:
        pass

    def unread(self) -> list[str]:
        return []

    def _quantized(
        self, module: str, scheme: Scheme, inputs: int, rows: slice, columns: slice
    ) -> Quantized:
        generator, half = _seeded(module, self._device), 2 ** (scheme.bits - 1)
        width = scheme.block[1] or inputs
        order = torch.arange(inputs)
        if scheme.shuffled:  # as in real files, modules with the same input have the same order
            order = torch.randperm(inputs, generator=_seeded(module.rpartition(".")[0], _CPU))
        if scheme.layout == "bitsandbytes":
            width = gcd(width, inputs)
        groups, kept = group_inputs(order // width, columns)
        groups = groups.to(self._device)
        scales = self._empty((rows, kept), torch.float32).uniform_(0.8, 1.2, generator=generator)
        scales *= inputs**-0.5
        if scheme.layout == "fp8":
            values = self._empty((rows, columns), self._dtype).normal_(0, 32, generator=generator)
            quants = {
                "dynamic": ActivationQuant(scheme.input_group),
                "static": ActivationQuant(scale=1 / 16),
            }
            return Quantized(
                values.to(FP8), 8, scales / 32, groups, input_quant=quants.get(scheme.inputs)
            )
        codes = self._empty((rows, columns), torch.uint8).random_(1, 2 * half, generator=generator)
        scales *= 3**0.5  # values that are even between -1 and 1 have a variance of a third
        if scheme.layout == "bitsandbytes":
            table = torch.arange(-half, half, device=self._device) / half
            return Quantized(codes, scheme.bits, scales, groups, table=table)
        return Quantized(codes, scheme.bits, scales / half, groups, torch.full_like(scales, half))

    def _empty(self, part: tuple[slice, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty([x.stop - x.start for x in part], device=self._device, dtype=dtype)


def _seeded(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def _slices(shape: tuple[int, ...], part: tuple[Run, ...]) -> tuple[slice, ...]:
    runs = *part, *map(Run.whole, shape[len(part) :])
    return tuple(slice(min(r.start, n), min(r.stop, n)) for r, n in zip(runs, shape, strict=True))
