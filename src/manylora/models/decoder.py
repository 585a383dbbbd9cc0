"""What every family has: an embedding, layers, a norm and a head."""

from collections.abc import Callable, Iterable

from torch import Tensor

from manylora.layers.blocks import scaled
from manylora.layers.builder import Builder
from manylora.models.gemma import GemmaLayer
from manylora.models.granite import GraniteLayer
from manylora.models.llama import LlamaLayer
from manylora.ops.batch import Batch
from manylora.ops.types import Activation, Pending
from manylora.spec.sites import FINAL_NORM


class Decoder:
    def __init__(self, build: Builder, track: Callable[[range], Iterable[int]] = iter) -> None:
        """`track` may report progress as the layers are read."""
        self.ops, self.spec = build.ops, build.model
        self.group = build.group
        self.embedding, self.head = build.embedding_and_head()
        plain = LlamaLayer if self.spec.residual_scale == 1 else GraniteLayer
        layer = GemmaLayer if len(self.spec.layer_norms) == 4 else plain
        self.layers = [layer(build, index) for index in track(range(self.spec.layers))]
        self.norm = build.norm(FINAL_NORM)

    def embed(self, tokens: Tensor, batch: Batch) -> Pending:
        return scaled(
            self.ops, self.embedding(Activation(tokens), batch), self.spec.embedding_scale
        )

    def __call__(self, x: Pending, batch: Batch) -> Tensor:
        """The hidden states that `logits` takes, [rows, hidden]."""
        residual = None
        for layer in self.layers:
            x, residual = layer(x, residual, batch)
        return self.norm(x, residual)[0].value

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Of this rank's tokens."""
        scores = scaled(self.ops, self.head(Activation(hidden), batch), self.spec.logit_scale)
        return self.ops.lora.resolve(scores)
