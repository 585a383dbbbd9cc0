"""Attention whose result is multiplied by a sigmoid gate, which q_proj gives beside each query."""

from dataclasses import dataclass

from manylora.layers.attention import Attention
from manylora.ops.batch import Batch
from manylora.ops.types import Activation, Pending


@dataclass(frozen=True)
class GatedAttention(Attention):
    def __call__(self, x: Activation, batch: Batch) -> Pending:
        spec = self.spec
        attention = self.ops.attention
        qkv = self.qkv(x, batch)
        q = attention.rotate_store(qkv, self.rotation, self.index)  # [rows, heads, dim]
        context = attention.attend(
            q, self.index, spec.window, batch, spec.scale, spec.soft_cap, self.sinks
        )
        # The gates are still in `qkv`, one after each head's query.
        gated = self.ops.activations.gate_heads(context, qkv, spec.head_dim)
        return self.out(Activation(gated), batch)
