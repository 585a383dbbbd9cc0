"""Reads this rank's part of recurrent blocks' convolutions and vectors, in the form the ops take.

A function's `path` is the block's module in the checkpoint, such as "model.layers.0.linear_attn".
"""

import torch
from torch import Tensor

from manylora.layers.shard_reader import ShardReader
from manylora.ops.types import LinearAttentionWeights
from manylora.spec.model import Mamba2Spec, ShortConvSpec
from manylora.spec.model.recurrent import LinearAttentionSpec
from manylora.spec.model.shards import Run, Shard


def read_linear_attention(
    reader: ShardReader, path: str, spec: LinearAttentionSpec, shard: Shard
) -> LinearAttentionWeights:
    """Read the convolution and the per-head vectors of a delta net or a Mamba-2 block.

    The caller reads the block's projections and its norm.
    """
    value_heads, key_heads = spec.my_heads(shard)
    keys = spec.key_heads * spec.key_dim
    values = spec.value_heads * spec.value_dim
    is_mamba = isinstance(spec, Mamba2Spec)
    has_bias = isinstance(spec, Mamba2Spec) and spec.conv_bias
    # Mamba-2 stores the channels of the values first, and those of the queries last.
    q_start, k_start, v_start = (values + keys, values, 0) if is_mamba else (0, keys, 2 * keys)

    def conv_of(start: int, heads: Run, dim: int) -> Tensor:
        """Return [value heads, dim, taps + 1] of the queries', keys' or values' channels."""
        channels = heads.times(dim).at(start + heads.start * dim)
        shape = (2 * keys + values, 1, spec.conv_taps)
        conv = _read_conv(reader, f"{path}.conv1d", shape, channels, has_bias)
        return conv.view(len(heads), dim, -1).repeat_interleave(len(value_heads) // len(heads), 0)

    def by_head(name: str) -> Tensor:
        """Return [value heads] in float32, with zeros for heads that are only padding."""
        whole = reader.float32(f"{path}.{name}", spec.value_heads)
        mine = whole[value_heads.start : value_heads.stop]
        return torch.cat([mine, mine.new_zeros(len(value_heads) - len(mine))])

    q = conv_of(q_start, key_heads, spec.key_dim)
    k = conv_of(k_start, key_heads, spec.key_dim)
    v = conv_of(v_start, value_heads, spec.value_dim)
    return LinearAttentionWeights(
        spec=spec.on_rank(shard),
        conv=torch.cat([q, k, v], 1).mT.contiguous(),
        decay_rates=by_head("A_log").exp(),
        dt_bias=by_head("dt_bias"),
        skip=by_head("D") if is_mamba else None,
    )


def read_short_conv(reader: ShardReader, path: str, spec: ShortConvSpec, shard: Shard) -> Tensor:
    """Return float32 [taps + 1, this rank's channels]."""
    shape = (spec.channels, 1, spec.conv_taps)
    channels = spec.my_channels(shard).mine
    return _read_conv(reader, f"{path}.conv", shape, channels, spec.bias).T.contiguous()


def _read_conv(
    reader: ShardReader, module: str, shape: tuple[int, ...], channels: Run, has_bias: bool
) -> Tensor:
    """Return float32 [channels, taps + 1]: the taps, and then the bias or 0."""
    taps = reader.part(f"{module}.weight", shape, channels, *map(Run.whole, shape[1:]))[:, 0]
    bias = taps.new_zeros(len(taps))
    if has_bias:
        bias = reader.part(f"{module}.bias", shape[:1], channels)
    return torch.cat([taps, bias[:, None]], 1).float()
