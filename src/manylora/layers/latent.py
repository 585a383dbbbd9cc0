"""Multi-head latent attention. kv_b_proj is absorbed, so only the latent and one key are cached."""

from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.layers.blocks import AddNorm, Linear
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, Pending, Rotation
from manylora.spec.model import Latent
from manylora.spec.shards import Site


@dataclass(frozen=True)
class LatentAttention:
    ops: Backend
    sizes: Latent
    compress_q: tuple[Linear, AddNorm] | None
    q: Linear
    kv_a: Linear
    kv_norm: AddNorm
    kv_b_site: Site
    kv_b: Tensor  # [heads, nope + value, rank]
    out: Linear
    rotation: Rotation
    layer: int
    scale: float | None

    @property
    def input_quant(self) -> ActivationQuant | None:
        first = self.compress_q[0] if self.compress_q else self.q
        return (
            first.weight.input_quant
            if first.weight.input_quant == self.kv_a.weight.input_quant
            else None
        )

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        ops, sizes = self.ops, self.sizes
        low = self.compress_q[1].alone(self.compress_q[0](x, batch)) if self.compress_q else x
        q = ops.lora.resolve(self.q(low, batch)).unflatten(1, (len(self.kv_b), -1))
        latent, key = ops.lora.resolve(self.kv_a(x, batch)).split([sizes.rank, sizes.rope], 1)
        latent = self.kv_norm.alone(Pending(latent.contiguous(), self.kv_a.site, batch)).value
        absorbed = self._by_head(q[..., : sizes.nope], 0, self.kv_b[:, : sizes.nope], batch)
        # To the cache and to attention this is one KV head, whose first dimensions turn.
        queries = torch.cat([q[..., sizes.nope :], absorbed], 2).flatten(1)
        joined = Pending(torch.cat([queries, key, latent], 1), self.q.site, batch)
        q = ops.attention.rotate_store(joined, self.rotation, self.layer)
        context = ops.attention.attend(q, self.layer, None, batch, self.scale).view(q.shape)[
            ..., sizes.rope :
        ]
        values = self._by_head(context, sizes.nope, self.kv_b[:, sizes.nope :].mT, batch)
        return self.out(Activation(values.flatten(1)), batch)

    def _by_head(self, x: Tensor, start: int, matrices: Tensor, batch: Batch) -> Tensor:
        """A query goes back through each head's first outputs, and a value on through the rest."""
        out = torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1).contiguous()
        if batch.key.has_adapters:
            self.ops.lora.add_head_terms(x, out, self.kv_b_site, start, not start, batch)
        return out
