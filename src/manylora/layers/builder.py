"""Makes layers out of a checkpoint's tensors, reading only this rank's share of each."""

import torch
from torch import Tensor

from manylora.checkpoint.files import Tensors
from manylora.layers.blocks import AddNorm, Embedding, Linear
from manylora.layers.rotary import rotary_table
from manylora.layers.weights import DenseWeight, LookupWeight
from manylora.ops.plain import Ops
from manylora.ops.types import Rotation
from manylora.spec.errors import ModelError
from manylora.spec.model import ModelSpec
from manylora.spec.sites import EMBEDDING, HEAD, Run, Site


class Builder:
    def __init__(self, model: ModelSpec, tensors: Tensors, ops: Ops) -> None:
        self.model, self.ops, self._tensors = model, ops, tensors
        self._angles = rotary_table(model.rope, ops.limits.length).to(ops.device)

    def linear(self, site: Site) -> Linear:
        parts = site.slices
        matrix = self._read(
            [(f"{p.module}.weight", p.shape, p.outputs) for p in parts], site.inputs
        )
        bias = None
        if site.bias:
            bias = self._read([(f"{p.module}.bias", p.shape[:1], p.outputs) for p in parts])
        return Linear(self.ops, site, DenseWeight(self.ops, matrix), bias if site.shifts else None)

    def embedding_and_head(self) -> tuple[Embedding, Linear]:
        sites, shape = self.ops.sites, (self.model.vocab, self.model.hidden)
        tokens, hidden = sites.embedding.inputs, sites.head.inputs
        head = table = self._read([(f"{EMBEDDING}.weight", shape, tokens)], hidden)
        # Like transformers, go by a stored head even where the config says that it is tied.
        if not self.model.tied or f"{HEAD}.weight" in self._tensors:
            head = self._read([(f"{HEAD}.weight", shape, tokens)], hidden)
            head = table if torch.equal(head, table) else head
        return (
            Embedding(self.ops, sites.embedding, LookupWeight(table)),
            Linear(self.ops, sites.head, DenseWeight(self.ops, head)),
        )

    def norm(self, path: str) -> AddNorm:
        weight = self._vectors(self.model.hidden, f"{path}.weight")
        return AddNorm(self.ops, weight, self.model.norm_eps, self.ops.sites.norms[path].index)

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

    def _vectors(self, size: int, *names: str) -> Tensor:
        return self._read([(name, (size,), Run.whole(size)) for name in names])

    def _read(self, parts: list[tuple[str, tuple[int, ...], Run]], *columns: Run) -> Tensor:
        """Runs of tensors' rows, padded and joined, on the device."""
        sizes = [len(rows) for *_, rows in parts]
        shape = sum(sizes), *map(len, columns)
        joined = torch.zeros(shape, dtype=self.ops.dtype, device=self.ops.device)
        for room, part in zip(joined.split(sizes), parts, strict=True):
            found = self._tensors.read(*part, *columns)
            room[tuple(map(slice, found.shape))].copy_(found)
        return joined
