"""Reads this rank's share of a checkpoint's tensors, padded, onto its device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manylora.checkpoint.files import Tensors
from manylora.layers.weights import DenseWeight, JoinedWeight, QuantizedWeight, Weight
from manylora.ops.backend import Backend
from manylora.ops.quantized import Quantized
from manylora.spec.errors import ModelError
from manylora.spec.shards import Run, Site


class Reader:
    def __init__(self, tensors: Tensors, ops: Backend) -> None:
        self.tensors, self.ops = tensors, ops

    def weight(self, site: Site) -> Weight:
        parts = [self.keep(matrix) for matrix in self.matrices(site)]
        return JoinedWeight(parts) if parts[1:] else parts[0]

    def keep(self, matrix: Tensor | Quantized, logits: bool = False) -> Weight:
        if isinstance(matrix, Quantized):
            return QuantizedWeight(self.ops, matrix, logits)
        return DenseWeight(self.ops, matrix, logits)

    def matrices(self, site: Site, expert: int | None = None) -> list[Tensor | Quantized]:
        """The site's slices, padded, and joined where one product can serve neighbours."""
        runs: list[list[Any]] = []
        for part in site.slices:
            module = part.module if expert is None else _of_expert(part.module, expert)
            found = self.tensors.matrix(module, part.shape, part.outputs, site.inputs)
            shape = len(part.outputs), len(site.inputs)
            last = runs[-1][-1] if runs else None
            if isinstance(found, Quantized):
                found = found.padded(*shape)
                joins = isinstance(last, Quantized) and found.joins(last)
                runs[-1].append(found) if joins else runs.append([found])
            elif isinstance(last, tuple):
                runs[-1].append((found, shape))
            else:
                runs.append([(found, shape)])
        return [
            Quantized.join(run) if isinstance(run[0], Quantized) else self._join(run)
            for run in runs
        ]

    def experts(self, site: Site, count: int) -> list[Tensor | Quantized]:
        """This rank's. Where it has fewer than others, copies that get no token fill up."""
        mine = site.experts or Run.whole(count)
        for expert in (*range(mine.start), *range(mine.stop, count)):
            for part in site.slices:
                self.tensors.skip(_of_expert(part.module, expert))
        found = [self.matrices(site, min(mine.start + i, count - 1)) for i in range(len(mine))]
        if any(each[1:] for each in found):
            raise ModelError(
                f"{site.slices[0].module} and {site.slices[1].module} are quantized in different "
                "ways, which experts may not be."
            )
        return [each[0] for each in found]

    def floats(self, name: str, *shape: int) -> Tensor:
        """A whole tensor in float32."""
        return self.tensors.read(name, shape).to(self.ops.config.device, torch.float32, copy=True)

    def read(self, parts: Sequence[tuple[str, tuple[int, ...], Run]], *columns: Run) -> Tensor:
        sizes = [(len(rows), *map(len, columns)) for *_, rows in parts]
        found = (self.tensors.read(*part, *columns) for part in parts)
        return self._join(list(zip(found, sizes, strict=True)))

    def _join(self, parts: list[tuple[Tensor, tuple[int, ...]]]) -> Tensor:
        """Tensors' rows, each padded to its shape, on the device and no longer a view of a file."""
        rows = [shape[0] for _, shape in parts]
        shape = sum(rows), *parts[0][1][1:]
        joined = torch.zeros(shape, dtype=self.ops.config.dtype, device=self.ops.config.device)
        for room, (found, _) in zip(joined.split(rows), parts, strict=True):
            room[tuple(map(slice, found.shape))].copy_(found)
        return joined


def _of_expert(module: str, expert: int) -> str:
    return f".{expert}.".join(module.rsplit(".", 1))
