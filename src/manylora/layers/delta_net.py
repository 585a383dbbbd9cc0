"""A gated delta net, in place of attention. `ops/reference/recurrent.py` has its formulas."""

from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.layers.linear import Linear
from manylora.layers.shard_reader import ShardReader
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, DeltaNetWeights, Pending
from manylora.spec.model import DeltaNetSpec
from manylora.spec.model.shards import Run


@dataclass(frozen=True)
class DeltaNet:
    ops: Backend
    index: int  # of the layer, by which the ops find its part of a state
    in_qkv: Linear
    in_gates: Linear
    out: Linear
    weights: DeltaNetWeights

    @property
    def input_quant(self) -> ActivationQuant | None:
        return self.in_qkv.input_quant

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        # The quantized copy of x was made for `in_qkv`.
        copy_suits = self.in_gates.input_quant == self.input_quant
        gates = self.in_gates(x if copy_suits else Activation(x.value), batch)
        qkv = self.in_qkv(x, batch)
        mixed = self.ops.recurrent.delta_net(qkv, gates, self.weights, self.index)
        return self.out(Activation(mixed), batch)


def read_conv(reader: ShardReader, path: str, spec: DeltaNetSpec, key_heads: Run) -> Tensor:
    """Read `DeltaNetWeights.conv` for these key heads, from the block at `path`."""
    keys = spec.key_heads * spec.key_dim
    shape = (2 * keys + spec.value_heads * spec.value_dim, 1, spec.conv_taps)

    def read(first_channel: int, heads: Run, dim: int) -> Tensor:
        """Return [heads, dim, taps] of the queries', the keys' or the values' channels."""
        channels = heads.times(dim)
        runs = (channels.at(first_channel + channels.start), *map(Run.whole, shape[1:]))
        return reader.part(f"{path}.conv1d.weight", shape, *runs).view(len(heads), dim, -1)

    # The result is by value head, so a key head's channels repeat for each value head it serves.
    q = read(0, key_heads, spec.key_dim).repeat_interleave(spec.values_per_key, 0)
    k = read(keys, key_heads, spec.key_dim).repeat_interleave(spec.values_per_key, 0)
    v = read(2 * keys, key_heads.times(spec.values_per_key), spec.value_dim)
    return torch.cat([q, k, v], 1).mT.float().contiguous()


def part_of_heads(by_head: Tensor, heads: Run) -> Tensor:
    """Copy this rank's part of [heads, ...], with zeros for heads that are only padding."""
    mine = by_head.new_zeros(len(heads), *by_head.shape[1:])
    mine[: heads.stop - heads.start] = by_head[heads.start : heads.stop]
    return mine
