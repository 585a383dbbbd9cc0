"""Llama's layer. With experts or latent attention, it is most other families' too."""

from torch import Tensor

from manylora.layers.builder import Builder
from manylora.ops.batch import Batch
from manylora.ops.types import Pending


class LlamaLayer:
    def __init__(self, build: Builder, index: int) -> None:
        self.attention, self.mlp = build.attention(index), build.mlp(index)
        first, second = (f"model.layers.{index}.{name}" for name in build.model.layer_norms)
        self.attention_norm = build.norm(first, self.attention.input_quant)
        self.mlp_norm = build.norm(second, self.mlp.input_quant)

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        h, residual = self.attention_norm(x, residual)
        h, residual = self.mlp_norm(self.attention(h, batch), residual)
        return self.mlp(h, batch), residual
