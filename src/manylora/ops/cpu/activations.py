"""Launches the gated activation of an MLP. The other activations go through plain torch.

A `Pending` is a linear layer's output, which `resolve` returns as a finished tensor.
"""

from torch import Tensor

from manylora.ops.cpu.by_row import by_row
from manylora.ops.cpu.kernels.activations import gate_mul
from manylora.ops.cpu.launch import KernelSet
from manylora.ops.cpu.memory import empty_floats
from manylora.ops.interfaces import LoraOps
from manylora.ops.quantized import ActivationQuant
from manylora.ops.reference.activations import ReferenceActivations
from manylora.ops.types import GELU_CUBIC, GELU_LINEAR, Activation, Pending
from manylora.spec.model import ClampedSwiGLU, GateFunction

# Each function is x * sigmoid(x * (linear + cubic * x * x)), with these two coefficients.
_COEFFICIENTS = {"silu": (1.0, 0.0), "gelu_tanh": (GELU_LINEAR, GELU_CUBIC)}


class CpuActivations(ReferenceActivations):
    def __init__(self, lora: LoraOps, kernels: KernelSet, deterministic: bool) -> None:
        super().__init__(lora)
        self._deterministic = deterministic
        self._kernel = kernels.get(gate_mul)

    def gate_mul(
        self,
        pending: Pending,
        function: GateFunction = "silu",
        quant: ActivationQuant | None = None,
    ) -> Activation:
        """`quant` is ignored: it only lets a back end quantize the next GEMM's input early."""
        if isinstance(function, ClampedSwiGLU):  # The kernel lacks this function.
            return super().gate_mul(pending, function, quant)
        gate_up = self._lora.resolve(pending)
        rows = gate_up.shape[0]
        width = pending.site.bounds[1]  # where gate ends and up starts
        linear, cubic = _COEFFICIENTS[function]
        out = empty_floats(rows, width)
        self._kernel(rows, out, gate_up, width, linear, cubic)
        return Activation(out)

    def _sigmoid(self, x: Tensor) -> Tensor:
        """The sigmoid that the inherited activations call.

        In torch's, an element's last bit can depend on its place in the tensor. So with
        `--deterministic` each row is computed alone.
        """
        return by_row(Tensor.sigmoid, x) if self._deterministic else x.sigmoid()
