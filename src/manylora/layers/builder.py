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
        sites = self.ops.sites
        head = table = self._vocabulary(EMBEDDING, sites.embedding.inputs)
        # Like transformers, go by a stored head even where the config says that it is tied.
        if not self.model.tied or f"{HEAD}.weight" in self._tensors:
            head = self._vocabulary(HEAD, sites.head.slices[0].outputs)
            head = table if torch.equal(head, table) else head
        return (
            Linear(self.ops, sites.embedding, LookupWeight(table)),
            Linear(self.ops, sites.head, DenseWeight(self.ops, head)),
        )

    def _vocabulary(self, module: str, tokens: range) -> Tensor:
        """Zeros stand for the tokens that only adapters have."""
        vocab, hidden = self.model.vocab, self.model.hidden
        stored = range(min(tokens.start, vocab), min(tokens.stop, vocab))
        rows = self._tensors.read(f"{module}.weight", (vocab, hidden), stored)
        return self._own(rows, torch.zeros(len(tokens) - len(stored), hidden))

    def norm(self, path: str) -> AddNorm:
        weight = self._own(self._tensors.read(f"{path}.weight", (self.model.hidden,)))
        return AddNorm(self.ops, weight, self.model.norm_eps, self.ops.sites.norms[path].index)

    def rotation(self, attention: str) -> Rotation:
        norms, entry = None, 0
        if self.model.qk_norm:
            names = (f"{attention}.{x}_norm.weight" for x in "qk")
            norms = self._own(*(self._tensors.read(n, (self.model.head_dim,))[None] for n in names))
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

    def _own(self, *parts: Tensor) -> Tensor:
        """The parts' rows joined, on the device, and no longer a view of any file."""
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        joined = torch.empty(shape, dtype=self.ops.dtype, device=self.ops.device)
        for rows, part in zip(joined.split([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part)
        return joined
