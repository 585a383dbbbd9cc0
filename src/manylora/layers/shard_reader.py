"""Reads this rank's part of a checkpoint's tensors onto its device, padded with zeros.

A `Run` is this rank's range of rows or columns; its `len` includes the padding that makes all
ranks' parts equally long. A *site* is a linear layer, and its *slices* are the checkpoint's modules
fused in it, such as q, k and v. An `expert` argument of None means that the site is no expert's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manylora.checkpoint.files import Tensors
from manylora.ops.quantized import Quantized
from manylora.spec.errors import ModelError
from manylora.spec.model.shards import Run, Site


class _Unpadded(NamedTuple):
    values: Tensor  # it may be a view of a file
    padded_shape: tuple[int, ...]


class ShardReader:
    def __init__(self, tensors: Tensors, device: torch.device, dtype: torch.dtype) -> None:
        self._tensors = tensors
        self._device = device
        self._dtype = dtype

    def part(self, name: str, shape: tuple[int, ...], *runs: Run) -> Tensor:
        """A part of a tensor that is stored in this shape. There is a run for each dimension."""
        return self._concatenate([self._read(name, shape, *runs)])

    def float32(self, name: str, size: int) -> Tensor:
        """A whole vector, which keeps its precision whatever the model's dtype."""
        return self._tensors.read(name, (size,)).to(self._device, torch.float32, copy=True)

    def number(self, name: str) -> float:
        """The value of a tensor without dimensions, such as a clamp's bound in Gemma 4's tower."""
        return float(self._tensors.read(name, ()))

    def bias(self, site: Site, expert: int | None = None) -> Tensor:
        parts = []
        for part in site.slices:
            module = part.module if expert is None else _of_expert(part.module, expert)
            parts += [self._read(f"{module}.bias", part.shape[:1], run) for run in part.runs]
        return self._concatenate(parts)

    def matrices(self, site: Site, expert: int | None = None) -> list[Tensor | Quantized]:
        """A site's weight, [outputs, inputs]: in one matrix, unless its slices' formats differ."""
        alike: list[list[Any]] = []  # neighbouring slices that one GEMM can serve
        for part in site.slices:
            module = part.module if expert is None else _of_expert(part.module, expert)
            for outputs in part.runs:
                matrix = self._matrix(module, part.shape, outputs, site.inputs)
                if alike and _have_one_format(matrix, alike[-1][-1]):
                    alike[-1].append(matrix)
                else:
                    alike.append([matrix])
        return [
            Quantized.join(parts) if isinstance(parts[0], Quantized) else self._concatenate(parts)
            for parts in alike
        ]

    def expert_matrices(self, site: Site, count: int) -> list[Tensor | Quantized]:
        """One matrix for each of this rank's experts, out of `count` in all."""
        mine = site.experts or Run.whole(count)
        # Other ranks' experts are marked as read, since a checkpoint with unread ones is refused.
        for expert in (*range(mine.start), *range(mine.stop, count)):
            for part in site.slices:
                self._tensors.skip(_of_expert(part.module, expert))
        matrices = []
        for expert in _local_experts(site, count):
            found = self.matrices(site, expert)
            if len(found) > 1:
                raise ModelError(
                    f"{site.slices[0].module} and {site.slices[1].module} are quantized in "
                    "different ways, which experts may not be."
                )
            matrices += found
        return matrices

    def expert_biases(self, site: Site, count: int) -> Tensor:
        """[this rank's experts, outputs], out of `count` experts in all."""
        return torch.stack([self.bias(site, expert) for expert in _local_experts(site, count)])

    def _matrix(
        self, module: str, shape: tuple[int, int], outputs: Run, inputs: Run
    ) -> Quantized | _Unpadded:
        found = self._tensors.matrix(module, shape, outputs, inputs)
        if isinstance(found, Quantized):
            return found.padded(len(outputs), len(inputs))
        return _Unpadded(found, (len(outputs), len(inputs)))

    def _read(self, name: str, shape: tuple[int, ...], *runs: Run) -> _Unpadded:
        return _Unpadded(self._tensors.read(name, shape, *runs), tuple(len(run) for run in runs))

    def _concatenate(self, parts: Sequence[_Unpadded]) -> Tensor:
        """Copy parts below each other into one new tensor on the device, each padded with zeros."""
        heights = [part.padded_shape[0] for part in parts]
        shape = (sum(heights), *parts[0].padded_shape[1:])
        joined = torch.zeros(shape, dtype=self._dtype, device=self._device)
        for target, part in zip(joined.split(heights), parts, strict=True):
            corner = tuple(slice(size) for size in part.values.shape)
            target[corner].copy_(part.values)
        return joined


def _have_one_format(one: Quantized | _Unpadded, other: Quantized | _Unpadded) -> bool:
    if isinstance(one, Quantized) and isinstance(other, Quantized):
        return one.joins(other)
    return isinstance(one, _Unpadded) and isinstance(other, _Unpadded)


def _local_experts(site: Site, count: int) -> list[int]:
    """The numbers of the experts that this rank reads, out of `count` in all.

    All ranks hold equally many. One that has too few repeats the model's last expert as padding,
    and those copies get no token.
    """
    mine = site.experts or Run.whole(count)
    return [min(mine.start + place, count - 1) for place in range(len(mine))]


def _of_expert(module: str, expert: int) -> str:
    """From "….experts.up_proj" to "….experts.7.up_proj"."""
    experts, _, projection = module.rpartition(".")
    return f"{experts}.{expert}.{projection}"
