"""Recurrent blocks, in place of attention. `ops/reference/recurrent.py` has their formulas.

A block's `index` is that of its layer, by which the ops find its part of a sequence's state.
"""

from dataclasses import dataclass

from torch import Tensor

from manylora.layers.linear import Linear
from manylora.layers.norms import GroupNorm
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, LinearAttentionWeights, Pending


@dataclass(frozen=True)
class RecurrentBlock:
    ops: Backend
    index: int
    first: Linear  # the projection into the block
    out: Linear

    @property
    def input_quant(self) -> ActivationQuant | None:
        """How its input is quantized, if at all, so that the norm before it can do that."""
        return self.first.input_quant


@dataclass(frozen=True)
class DeltaNet(RecurrentBlock):
    gates: Linear  # a second projection of the block's input
    weights: LinearAttentionWeights

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        # The quantized copy of x was made for `first`.
        copy_suits = self.gates.input_quant == self.input_quant
        gates = self.gates(x if copy_suits else Activation(x.value), batch)
        qkv = self.first(x, batch)
        mixed = self.ops.recurrent.linear_attention(qkv, gates, self.weights, self.index)
        return self.out(Activation(mixed), batch)


@dataclass(frozen=True)
class Mamba2(RecurrentBlock):
    norm: GroupNorm
    weights: LinearAttentionWeights

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        inputs = self.first(x, batch)
        # One projection gives the gates as well as q, k and v, so it is passed as both.
        mixed = self.ops.recurrent.linear_attention(inputs, inputs, self.weights, self.index)
        return self.out(self.norm(mixed, batch), batch)


@dataclass(frozen=True)
class ShortConv(RecurrentBlock):
    conv: Tensor  # [taps + 1, this rank's channels], float32: the taps, and then the bias

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        mixed = self.ops.recurrent.short_conv(self.first(x, batch), self.conv, self.index)
        return self.out(Activation(mixed), batch)
