"""Makes layers out of a checkpoint's tensors, reading only this rank's share of each."""

import torch
from torch import Tensor

from manylora.checkpoint.files import Tensors
from manylora.layers.blocks import AddNorm, Linear
from manylora.layers.rotary import rotary_table
from manylora.layers.weights import DenseWeight, LookupWeight
from manylora.ops.plain import Ops
from manylora.ops.types import Rotation
from manylora.spec.errors import ModelError
from manylora.spec.model import ModelSpec
from manylora.spec.sites import EMBEDDING, HEAD, Site


class Builder:
    def __init__(self, model: ModelSpec, tensors: Tensors, ops: Ops) -> None:
        self.model, self.ops, self._tensors = model, ops, tensors
        self._angles = rotary_table(model.rope, ops.limits.length).to(ops.device)

    def linear(self, site: Site) -> Linear:
        read, parts = self._tensors.read, site.slices
        matrix = self._own(
            *(read(f"{p.module}.weight", p.shape, p.outputs, site.inputs) for p in parts)
        )
        bias = None
        if site.bias:
            bias = self._own(*(read(f"{p.module}.bias", p.shape[:1], p.outputs) for p in parts))
        return Linear(self.ops, site, DenseWeight(self.ops, matrix), bias)

    def embedding_and_head(self) -> tuple[Linear, Linear]:
        sites, shape = self.ops.sites, (self.model.vocab, self.model.hidden)
        table = self._own(self._tensors.read(f"{EMBEDDING}.weight", shape, sites.embedding.inputs))
        head = table
        # Like transformers, go by a stored head even where the config says that it is tied.
        if not self.model.tied or f"{HEAD}.weight" in self._tensors:
            rows = sites.head.slices[0].outputs
            head = self._own(self._tensors.read(f"{HEAD}.weight", shape, rows))
            head = table if torch.equal(head, table) else head
        return (
            Linear(self.ops, sites.embedding, LookupWeight(table)),
            Linear(self.ops, sites.head, DenseWeight(self.ops, head)),
        )

    def norm(self, path: str) -> AddNorm:
        weight = self._own(self._tensors.read(f"{path}.weight", (self.model.hidden,)))
        return AddNorm(self.ops, weight, self.model.norm_eps)

    def rotation(self, attention: str) -> Rotation:
        norms = None
        if self.model.qk_norm:
            names = (f"{attention}.{x}_norm.weight" for x in "qk")
            norms = self._own(*(self._tensors.read(n, (self.model.head_dim,))[None] for n in names))
        return Rotation(self._angles, self.model.rope.interleaved, norms, self.model.norm_eps)

    def finish(self) -> None:
        if unread := self._tensors.unread():
            raise ModelError(
                f"the checkpoint holds {unread[0]} ({len(unread)} such tensors in all), which a "
                f"{self.model.family} model with this config.json does not use."
            )

    def _own(self, *parts: Tensor) -> Tensor:
        """The parts' rows joined, on the device, and no longer a view of any file."""
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        joined = torch.empty(shape, dtype=self.ops.dtype, device=self.ops.device)
        for rows, part in zip(joined.split([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part)
        return joined
