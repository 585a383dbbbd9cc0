"""The gated MLP, as in SwiGLU."""

from dataclasses import dataclass

from manylora.layers.linear import Linear
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, Pending
from manylora.spec.model import GateFunction


@dataclass(frozen=True)
class GatedMLP:
    ops: Backend
    gate_up: Linear
    down: Linear
    function: GateFunction

    @property
    def input_quant(self) -> ActivationQuant | None:
        return self.gate_up.input_quant

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        gate_up = self.gate_up(x, batch)  # [rows, 2 * width]
        hidden = self.ops.activations.gate_mul(gate_up, self.function, self.down.input_quant)
        return self.down(hidden, batch)
