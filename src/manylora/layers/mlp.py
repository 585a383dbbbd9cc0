"""The MLP: gated as in SwiGLU, or with a squared ReLU and no gate.

An `Activation` is a linear layer's input. A `Pending` is its output, which the next op finishes by
adding what is still missing, such as the LoRA term.
"""

from dataclasses import dataclass

from manylora.layers.linear import Linear
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, Pending
from manylora.spec.model import MLPFunction


@dataclass(frozen=True)
class MLP:
    ops: Backend
    gate_up: Linear  # without a gate, the up projection alone
    down: Linear
    function: MLPFunction

    @property
    def input_quant(self) -> ActivationQuant | None:
        """How its input is quantized, if at all, so that the norm before it can do that."""
        return self.gate_up.input_quant

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        gate_up = self.gate_up(x, batch)
        hidden = activate(self.ops, gate_up, self.function, self.down.input_quant)
        return self.down(hidden, batch)


def activate(
    ops: Backend, gate_up: Pending, function: MLPFunction, quant: ActivationQuant | None
) -> Activation:
    """From the first projection's output to the input of the second, which has this `quant`."""
    if function == "relu2":
        return ops.activations.relu_squared(gate_up, quant)
    return ops.activations.gate_mul(gate_up, function, quant)
