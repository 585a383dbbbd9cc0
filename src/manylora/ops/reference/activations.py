"""The activation of an MLP, and sigmoid gates, in plain torch.

A `Pending` is a linear layer's output that may still lack its LoRA term and its bias, which
`resolve` adds. `ActivationOps` gives each method's formula and shapes.
"""

import torch.nn.functional as F
from torch import Tensor

from manylora.ops.interfaces import ActivationOps, LoraOps
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, Pending
from manylora.spec.model import ClampedSwiGLU, GateFunction


class ReferenceActivations(ActivationOps):
    def __init__(self, lora: LoraOps) -> None:
        self._lora = lora

    def gate_mul(
        self,
        pending: Pending,
        function: GateFunction = "silu",
        quant: ActivationQuant | None = None,
    ) -> Activation:
        """`quant` is ignored. The next GEMM quantizes its own input, if it needs to."""
        gate, up = self._lora.resolve(pending).chunk(2, 1)
        if isinstance(function, ClampedSwiGLU):
            gate = gate.clamp(max=function.limit)
            up = up.clamp(-function.limit, function.limit)
            return Activation(gate * self._sigmoid(function.alpha * gate) * (up + 1))
        gate = F.gelu(gate, approximate="tanh") if function == "gelu_tanh" else F.silu(gate)
        return Activation(gate * up)

    def relu_squared(self, pending: Pending, quant: ActivationQuant | None = None) -> Activation:
        return Activation(self._lora.resolve(pending).relu().square_())

    def gate_heads(self, x: Tensor, qkv: Pending, head_dim: int) -> Tensor:
        # The projection's first slice has, for each head, a query and then its gate.
        queries_and_gates = self._lora.resolve(qkv)[:, : qkv.site.bounds[1]]
        gates = queries_and_gates.unflatten(1, (-1, 2, head_dim))[:, :, 1]
        return x * self._sigmoid(gates.flatten(1))

    def add_gated(self, total: Tensor, x: Pending, gate: Pending) -> Tensor:
        # A row's gate is its first column. The other columns are padding.
        return total + self._lora.resolve(x) * self._sigmoid(self._lora.resolve(gate)[:, :1])

    def _sigmoid(self, x: Tensor) -> Tensor:
        """The CPU back end overrides this, to go row by row under `--deterministic`."""
        return x.sigmoid()
