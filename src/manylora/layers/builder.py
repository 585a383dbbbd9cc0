"""Makes layers out of a checkpoint's tensors, reading only this rank's share of each."""

from typing import Any

import torch
from torch import Tensor

from manylora.checkpoint.files import Tensors
from manylora.layers.blocks import AddNorm, Embedding, Linear
from manylora.layers.rotary import rotary_table
from manylora.layers.weights import DenseWeight, JoinedWeight, LookupWeight, QuantizedWeight, Weight
from manylora.ops.plain import Ops
from manylora.ops.quantized import Quantized
from manylora.ops.types import Rotation
from manylora.spec.errors import ModelError
from manylora.spec.model import ModelSpec
from manylora.spec.shards import Run, Site
from manylora.spec.sites import EMBEDDING, HEAD


class Builder:
    def __init__(self, model: ModelSpec, tensors: Tensors, ops: Ops) -> None:
        self.model, self.ops, self._tensors = model, ops, tensors
        self._angles = rotary_table(model.rope, ops.limits.length).to(ops.device)

    def linear(self, site: Site) -> Linear:
        bias = None
        if site.bias:
            bias = self._read([(f"{p.module}.bias", p.shape[:1], p.outputs) for p in site.slices])
        return Linear(self.ops, site, self._weight(site), bias if site.shifts else None)

    def embedding_and_head(self) -> tuple[Embedding, Linear]:
        sites, shape = self.ops.sites, (self.model.vocab, self.model.hidden)
        tokens, hidden = sites.embedding.inputs, sites.head.inputs
        table = self._read([(f"{EMBEDDING}.weight", shape, tokens)], hidden)
        head: Tensor | Quantized = table
        # Like transformers, go by a stored head even where the config says that it is tied.
        if not self.model.tied or self._tensors.has_matrix(HEAD):
            [head] = self._matrices(sites.head)
            head = table if isinstance(head, Tensor) and torch.equal(head, table) else head
        return (
            Embedding(self.ops, sites.embedding, LookupWeight(table)),
            Linear(self.ops, sites.head, self._keep(head)),
        )

    def norm(self, path: str, before: Linear | None = None) -> AddNorm:
        weight, index = (
            self._vectors(self.model.hidden, f"{path}.weight"),
            self.ops.sites.norms[path].index,
        )
        rounding = before.weight.rounding if before else None
        return AddNorm(self.ops, weight, self.model.norm_eps, index, rounding)

    def rotation(self, attention: str) -> Rotation:
        norms, entry = None, 0
        if self.model.qk_norm:
            names = (f"{attention}.{x}_norm.weight" for x in "qk")
            norms = self._vectors(self.model.head_dim, *names).view(2, -1)
            entry = self.ops.sites.norms[f"{attention}.q_norm"].index
        return Rotation(
            self._angles, self.model.rope.interleaved, norms, self.model.norm_eps, entry
        )

    def finish(self) -> None:
        if unread := self._tensors.unread():
            raise ModelError(
                f"the checkpoint holds {unread[0]} ({len(unread)} such tensors in all), which a "
                f"{self.model.family} model with this config.json does not use."
            )

    def _weight(self, site: Site) -> Weight:
        parts = [self._keep(matrix) for matrix in self._matrices(site)]
        return JoinedWeight(parts) if parts[1:] else parts[0]

    def _keep(self, matrix: Tensor | Quantized) -> Weight:
        if isinstance(matrix, Quantized):
            return QuantizedWeight(self.ops, matrix)
        return DenseWeight(self.ops, matrix)

    def _matrices(self, site: Site) -> list[Tensor | Quantized]:
        """The site's slices, padded, and joined where one product can serve neighbours."""
        runs: list[list[Any]] = []
        for part in site.slices:
            found = self._tensors.matrix(part.module, part.shape, part.outputs, site.inputs)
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

    def _vectors(self, size: int, *names: str) -> Tensor:
        return self._read([(name, (size,), Run.whole(size)) for name in names])

    def _read(self, parts: list[tuple[str, tuple[int, ...], Run]], *columns: Run) -> Tensor:
        sizes = [(len(rows), *map(len, columns)) for *_, rows in parts]
        found = (self._tensors.read(*part, *columns) for part in parts)
        return self._join(list(zip(found, sizes, strict=True)))

    def _join(self, parts: list[tuple[Tensor, tuple[int, ...]]]) -> Tensor:
        """Tensors' rows, each padded to its shape, on the device and no longer a view of a file."""
        rows = [shape[0] for _, shape in parts]
        shape = sum(rows), *parts[0][1][1:]
        joined = torch.zeros(shape, dtype=self.ops.dtype, device=self.ops.device)
        for room, (found, _) in zip(joined.split(rows), parts, strict=True):
            room[tuple(map(slice, found.shape))].copy_(found)
        return joined
