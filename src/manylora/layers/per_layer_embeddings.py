"""Per-layer embeddings: each layer gates a short vector of its own, and adds it to the stream.

A linear layer returns a `Pending`, an output that `resolve` or a norm finishes by adding the LoRA
term. `of_replicated` applies a norm without a residual add or an all-reduce.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.ops.batch import Batch
from manylora.ops.types import Activation, Pending
from manylora.spec.model.names import LAYERS
from manylora.spec.model.per_layer_embeddings import (
    LAYER_NORM,
    MODEL_NORM,
    PER_LAYER_TABLE,
    PerLayerEmbeddingsSpec,
)


class PerLayerInputs:
    """Makes all layers' vectors: a token's row of the table, plus a projection of its embedding."""

    def __init__(self, build: LayerBuilder, spec: PerLayerEmbeddingsSpec) -> None:
        model = build.model
        self._ops = build.ops
        self._width = spec.width
        self._eps = model.norm_eps
        self._projection_scale = model.hidden**-0.5
        shape = (spec.vocab, len(model.layers) * spec.width)
        self._table = build.weights.tensor(f"{PER_LAYER_TABLE}.weight", shape)
        # This one projection serves all layers. Its site is listed with those of layer 0.
        self._projection = build.linear(build.ops.config.sites.layers[0]["per_layer_inputs"])
        self._exact_norm = replace(build.norm(MODEL_NORM), eps=0.0)  # see `_norm_weights`

    def __call__(self, tokens: Tensor, embeddings: Tensor, batch: Batch) -> Tensor:
        """From tokens, [rows], and their embeddings, [rows, hidden], to [rows, layers, width]."""
        rows = len(embeddings)
        projected = self._ops.lora.resolve(self._projection(Activation(embeddings), batch))
        projected = projected.view(rows, -1, self._width) * self._projection_scale
        inputs = F.rms_norm(projected, (self._width,), eps=self._eps)
        inputs *= self._norm_weights(embeddings, batch)[:, None]
        looked_up = self._table.index_select(0, tokens).view_as(inputs)
        return inputs.add_(looked_up, alpha=self._width**0.5).mul_(0.5**0.5)

    def _norm_weights(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """Each row's weight of the norm, which its adapter may have replaced: [rows, width].

        The norm op takes only one vector a row. Given ones and no epsilon, it returns the weight.
        """
        ones = embeddings.new_ones(len(embeddings), self._width)
        return self._exact_norm.of_replicated(Pending(ones, self._projection.site, batch)).value


class PerLayerBlock:
    """`norm(out(gelu(gate(hidden)) * the layer's vector))`."""

    def __init__(self, build: LayerBuilder, index: int) -> None:
        sites = build.ops.config.sites.layers[index]
        self._ops = build.ops
        self._index = index
        self._gate = build.linear(sites["per_layer_gate"])
        self._out = build.linear(sites["per_layer_out"])
        self._norm = build.norm(f"{LAYERS}{index}.{LAYER_NORM}")

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[rows, hidden], in and out."""
        assert batch.per_layer_inputs is not None
        gate = self._ops.lora.resolve(self._gate(Activation(hidden), batch))
        gated = F.gelu(gate, approximate="tanh").mul_(batch.per_layer_inputs[:, self._index])
        return self._norm.of_replicated(self._out(Activation(gated), batch)).value
