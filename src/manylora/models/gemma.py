"""Gemma 3's and GLM-4's layer: a norm before each block, and one after it."""

from torch import Tensor

from manylora.layers.builder import Builder
from manylora.ops.batch import Batch
from manylora.ops.types import Pending


class GemmaLayer:
    def __init__(self, build: Builder, index: int) -> None:
        self.attention, self.mlp = build.attention(index), build.mlp(index)
        paths = (f"model.layers.{index}.{name}" for name in build.model.layer_norms)
        input_quants = self.attention.input_quant, None, self.mlp.input_quant, None
        norms = map(build.norm, paths, input_quants)
        self.attention_norm, self.after_attention, self.mlp_norm, self.after_mlp = norms

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        h, residual = self.attention_norm(x, residual)
        h, residual = self.mlp_norm(self.after_attention.output(self.attention(h, batch)), residual)
        return self.after_mlp.output(self.mlp(h, batch)), residual
