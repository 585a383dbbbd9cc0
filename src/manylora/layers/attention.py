"""Multi-head and grouped-query attention over the paged KV cache.

A linear layer returns a `Pending`: its product, to which the next op still adds the LoRA term and
the bias. It takes an `Activation`: a tensor, perhaps with a copy in FP8 as `input_quant` describes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.layers.linear import Linear
from manylora.layers.norms import ProjectionNorm
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, Pending, Rotation
from manylora.spec.model import AttentionSpec


@dataclass(frozen=True)
class Attention:
    ops: Backend
    spec: AttentionSpec
    index: int  # of the layer, by which the ops find its part of the cache
    qkv: Linear
    out: Linear
    rotation: Rotation  # RoPE, and the norm of each head before it if there is one
    projection_norms: tuple[ProjectionNorm, ProjectionNorm] | None  # of queries, and of keys
    sinks: Tensor | None = None  # [this rank's heads], float32: one more logit in each softmax

    @property
    def input_quant(self) -> ActivationQuant | None:
        return self.qkv.input_quant

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        qkv = self.qkv(x, batch)
        if self.projection_norms is not None:
            qkv = self._normed(qkv, *self.projection_norms)
        attention = self.ops.attention
        q = attention.rotate_store(qkv, self.rotation, self.index)  # [rows, heads, dim]
        spec = self.spec
        # A token of an image also sees the later tokens of that image. This counts them by row.
        lookahead = batch.lookahead if spec.bidirectional_images else None
        context = attention.attend(
            q, self.index, spec.window, batch, spec.scale, spec.soft_cap, self.sinks, lookahead
        )
        return self.out(Activation(context), batch)

    def _normed(self, qkv: Pending, q_norm: ProjectionNorm, k_norm: ProjectionNorm) -> Pending:
        """Norm all query heads as one vector, and all key heads as another."""
        widths = [len(part.outputs) for part in qkv.site.slices]  # of q, k and v on this rank
        q, k, v = self.ops.lora.resolve(qkv).split(widths, 1)
        joined = torch.cat([q_norm(q, qkv), k_norm(k, qkv), v], 1)
        return Pending(joined, qkv.site, qkv.batch)  # finished, but the next op takes a `Pending`
