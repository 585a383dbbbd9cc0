"""The gated activation of an MLP."""

from manylora.ops.cpu.kernels.arguments import Floats
from manylora.ops.cpu.kernels.vectors import LANES, exp, jit, load, splat, store


@jit
def gate_mul(
    row: int,
    out: Floats,  # [rows, width]
    gate_up: Floats,  # [rows, 2 * width]
    width: int,
    linear: float,
    cubic: float,
) -> None:
    """Compute one row of `gate * sigmoid(gate * (linear + cubic * gate * gate)) * up`.

    With the right two coefficients that is SiLU, or GELU with the tanh approximation.
    """
    gates = gate_up + 2 * row * width
    for i in range(0, width, LANES):
        gate = load(gates + i, width - i)
        up = load(gates + (width + i), width - i)
        inner = gate * (splat(linear) + splat(cubic) * gate * gate)
        store(out + (row * width + i), width - i, gate / (splat(1) + exp(splat(0) - inner)) * up)
