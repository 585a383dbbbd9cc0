"""Multi-head latent attention (MLA), with `kv_b_proj` absorbed.

`kv_b_proj` would expand each token's latent into a key and a value for every head. Here it is never
applied to the cache. Its key half is applied, transposed, to the queries, and its value half to the
attention's result. So only the latent and one rotated key are cached, and to the attention op the
layer looks like a single KV head whose key is also its value.

A linear layer returns a `Pending`: its product, to which `resolve` or the next op still adds the
LoRA term and the bias. A finished tensor is wrapped in one where an op takes nothing else.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.layers.linear import Linear
from manylora.layers.norms import AddNorm
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, Pending, Rotation
from manylora.spec.model import LatentAttentionSpec
from manylora.spec.model.shards import Site


@dataclass(frozen=True)
class LatentAttention:
    ops: Backend
    spec: LatentAttentionSpec
    index: int  # of the layer, by which the ops find its part of the cache
    q_a: Linear | None  # compresses the queries' input, in models that do so
    q_a_norm: AddNorm | None
    q: Linear
    kv_a: Linear
    kv_a_norm: AddNorm
    kv_b: Tensor  # [this rank's heads, nope_dim + value_dim, kv_lora_rank]
    kv_b_site: Site  # by which the ops find adapters' weights for `kv_b_proj`
    out: Linear
    rotation: Rotation

    @property
    def input_quant(self) -> ActivationQuant | None:
        """How the norm before this layer may quantize its output on the way, if at all.

        Two linear layers read that output, and can share one quantized copy only if they agree.
        """
        first_of_q = self.q_a or self.q
        if first_of_q.input_quant == self.kv_a.input_quant:
            return self.kv_a.input_quant
        return None

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        spec = self.spec
        q_nope, q_rope = self._queries(x, batch).split([spec.nope_dim, spec.rope_dim], 2)
        compressed = self.ops.lora.resolve(self.kv_a(x, batch))
        latent, k_rope = compressed.split([spec.kv_lora_rank, spec.rope_dim], 1)
        unnormed = Pending(latent.contiguous(), self.kv_a.site, batch)
        latent = self.kv_a_norm.of_replicated(unnormed).value  # [rows, kv_lora_rank]
        q_latent = self._through_kv_b(q_nope, batch, is_query=True)  # [rows, heads, kv_lora_rank]

        # The rotated dimensions come first in each head, which is where the op applies RoPE.
        queries = torch.cat([q_rope, q_latent], 2).flatten(1)
        qk = Pending(torch.cat([queries, k_rope, latent], 1), self.q.site, batch)
        q = self.ops.attention.rotate_store(qk, self.rotation, self.index)
        window = None  # these layers attend to the whole sequence
        context = self.ops.attention.attend(q, self.index, window, batch, spec.scale).view(q.shape)

        # The cached key served as the value too, so the rotated part of the result is dropped.
        values = self._through_kv_b(context[..., spec.rope_dim :], batch, is_query=False)
        return self.out(Activation(values.flatten(1)), batch)

    def _queries(self, x: Activation, batch: Batch) -> Tensor:
        """[rows, heads, nope_dim + rope_dim]"""
        if self.q_a and self.q_a_norm:
            x = self.q_a_norm.of_replicated(self.q_a(x, batch))
        heads = len(self.kv_b)
        return self.ops.lora.resolve(self.q(x, batch)).unflatten(1, (heads, -1))

    def _through_kv_b(self, x: Tensor, batch: Batch, is_query: bool) -> Tensor:
        """Multiply [rows, heads, width] by each head's half of `kv_b_proj`, with its adapters.

        A query goes backwards through the key half, and a context forwards through the value half.
        """
        nope_dim = self.spec.nope_dim
        if is_query:
            first_output = 0
            matrices = self.kv_b[:, :nope_dim]  # [heads, nope_dim, kv_lora_rank]
        else:
            first_output = nope_dim
            matrices = self.kv_b[:, nope_dim:].mT  # [heads, kv_lora_rank, value_dim]
        out = torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1).contiguous()
        if batch.key.has_adapters:
            self.ops.lora.add_head_terms(x, out, self.kv_b_site, first_output, is_query, batch)
        return out
