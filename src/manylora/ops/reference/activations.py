"""The gated activation of an MLP in plain torch."""

import torch.nn.functional as F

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
        gate, up = self._lora.resolve(pending).chunk(2, 1)
        if isinstance(function, ClampedSwiGLU):
            gate = gate.clamp(max=function.limit)
            up = up.clamp(-function.limit, function.limit)
            return Activation(gate * (function.alpha * gate).sigmoid() * (up + 1))
        gate = F.gelu(gate, approximate="tanh") if function == "gelu_tanh" else F.silu(gate)
        return Activation(gate * up)
