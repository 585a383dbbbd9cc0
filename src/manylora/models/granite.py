"""Granite's layer: Llama's, with each block's output scaled."""

from functools import partial

from torch import Tensor

from manylora.layers.blocks import scaled
from manylora.layers.builder import Builder
from manylora.models.llama import LlamaLayer
from manylora.ops.batch import Batch
from manylora.ops.types import Pending


class GraniteLayer(LlamaLayer):
    def __init__(self, build: Builder, index: int) -> None:
        super().__init__(build, index)
        self.scaled = partial(scaled, build.ops, scale=build.model.residual_scale)

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        h, residual = self.attention_norm(x, residual)
        h, residual = self.mlp_norm(self.scaled(self.attention(h, batch)), residual)
        return self.scaled(self.mlp(h, batch)), residual
