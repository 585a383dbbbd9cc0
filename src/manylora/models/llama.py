"""Llama, and the families that differ from it only in what `ModelSpec` records."""

from collections.abc import Callable, Iterable

from torch import Tensor

from manylora.layers.blocks import Attention, GatedMLP
from manylora.layers.builder import Builder
from manylora.ops.types import Activation, Batch, Pending
from manylora.spec.sites import FINAL_NORM


class DecoderLayer:
    def __init__(self, build: Builder, index: int) -> None:
        ops, sites = build.ops, build.ops.sites.layers[index]
        self.attention = Attention(
            ops,
            build.linear(sites["qkv"]),
            build.linear(sites["o"]),
            build.rotation(f"model.layers.{index}.self_attn"),
            index,
            build.model.windows[index],
        )
        self.mlp = GatedMLP(ops, build.linear(sites["gate_up"]), build.linear(sites["down"]))
        self.attention_norm = build.norm(
            f"model.layers.{index}.input_layernorm", self.attention.qkv
        )
        self.mlp_norm = build.norm(
            f"model.layers.{index}.post_attention_layernorm", self.mlp.gate_up
        )

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        h, residual = self.attention_norm(x, residual)
        h, residual = self.mlp_norm(self.attention(h, batch), residual)
        return self.mlp(h, batch), residual


class Llama:
    def __init__(self, build: Builder, track: Callable[[range], Iterable[int]] = iter) -> None:
        """`track` may report progress as the layers are read."""
        self.embedding, self.head = build.embedding_and_head()
        self.layers = [DecoderLayer(build, index) for index in track(range(build.model.layers))]
        self.norm = build.norm(FINAL_NORM)
        build.finish()

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """The hidden states that the head takes, [rows, hidden]."""
        x, residual = self.embedding(Activation(tokens), batch), None
        for layer in self.layers:
            x, residual = layer(x, residual, batch)
        return self.norm(x, residual)[0].value
