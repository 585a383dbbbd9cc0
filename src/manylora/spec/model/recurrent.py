"""Recurrent blocks, which stand in place of attention and keep a *state* instead of a KV cache.

A state has the same size however long the sequence is. It is cut into *pieces* of float32, such as
one head's matrix, which `spec/pages.py` places in the pool. As in `blocks.py`, a spec holds its
block's sizes and names its matrices and norms.

A *site* describes one linear layer, and its *slices* are the modules fused in it. A `Cut` is one
dimension of a matrix, with this rank's range of it. That range is a `Run`, which is padded to the
same length on all ranks. `sites` returns a block's sites by the short names that its layer uses.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self, TypeAlias

from manylora.spec.errors import ModelError
from manylora.spec.model.shards import Cut, Roles, Run, Shard, SiteMaker

MAX_STATE_DIM = 128  # of linear attention's heads, since a kernel holds a matrix in registers
PIECE_CHANNELS = 128  # a short convolution is divided at multiples of so many channels


def _check_taps(taps: int, field: str) -> None:
    """The kernels assume that the state keeps the inputs of at least one earlier token."""
    if taps == 1:
        raise ModelError(f"config.json: {field} 1 is not supported.")


class PieceKind(NamedTuple):
    """Pieces of one size in one layer's state."""

    pieces: int  # how many this rank has
    words: int  # the float32 values in each


class HeadColumns(NamedTuple):
    """Where one of a block's inputs, such as the keys, is in the output of a linear layer."""

    slice_index: int  # which of the layer's fused modules has it
    start: int  # its first column for key head 0, counted from the start of that slice
    stride: int  # the columns from one key head to the next. Its value heads are neighbours.


class InputLayout(NamedTuple):
    """Where the six inputs of linear attention are. The first three are in the site "in_qkv"."""

    query: HeadColumns
    key: HeadColumns
    value: HeadColumns
    gate: HeadColumns  # z, which gates the output; in "in_qkv" if `gate_in_qkv`
    beta: HeadColumns  # b, for the strength of the update; in "in_gates" if there is such a site
    decay: HeadColumns  # a, for how fast the state fades; in the same site as b


@dataclass(frozen=True, kw_only=True)
class LinearAttentionSpec(ABC):
    """A block whose state is a matrix for each head. `ops/reference/recurrent.py` has the formulas.

    Queries, keys and values first pass a short causal convolution. Several neighbouring value heads
    share the query and the key of one *key head*.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int  # the tokens that the convolution sees, the current one included

    def check_sizes(self, *, key_dim: str, value_dim: str, conv_taps: str) -> None:
        """Refuse what the kernels cannot run. Each argument is that size's name in config.json."""
        for field, size in ((key_dim, self.key_dim), (value_dim, self.value_dim)):
            if size > MAX_STATE_DIM:
                raise ModelError(
                    f"config.json: {field} is {size}, and at most {MAX_STATE_DIM} is supported."
                )
        _check_taps(self.conv_taps, conv_taps)

    @property
    def values_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def conv_channels(self) -> int:
        """Those that one value head reads: a query's, a key's and a value's, in that order."""
        return 2 * self.key_dim + self.value_dim

    @property
    @abstractmethod
    def columns(self) -> InputLayout: ...

    @property
    @abstractmethod
    def gate_in_qkv(self) -> bool:
        """Whether z, the output's gate, comes from the site "in_qkv" and not from "in_gates"."""

    @abstractmethod
    def my_heads(self, shard: Shard) -> tuple[Run, Run]:
        """This rank's value heads and key heads."""

    def on_rank(self, shard: Shard) -> Self:
        """The smaller block that this rank computes, with its heads of padding."""
        value_heads, key_heads = self.my_heads(shard)
        return replace(self, value_heads=len(value_heads), key_heads=len(key_heads))

    def state(self, shard: Shard) -> tuple[PieceKind, ...]:
        """Each value head has a matrix, and a *tail*: the convolution's inputs of the last tokens.

        Value heads that share a key each have their own copy of its tail, so that kernels can
        update one head in place without regard to the others.
        """
        heads = self.on_rank(shard).value_heads
        matrices = PieceKind(heads, self.key_dim * self.value_dim)
        tails = PieceKind(heads, (self.conv_taps - 1) * self.conv_channels)
        return matrices, tails


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(LinearAttentionSpec):
    """A gated delta net (Yang et al., 2024)."""

    module: ClassVar[str] = "linear_attn"  # the block's name within its layer

    # Whether the checkpoint has in_proj_qkvz and in_proj_ba, whose outputs are sorted by key head,
    # in place of in_proj_qkv, in_proj_z, in_proj_b and in_proj_a.
    grouped: bool = False

    @property
    def gate_in_qkv(self) -> bool:
        return self.grouped

    def my_heads(self, shard: Shard) -> tuple[Run, Run]:
        """Tensor parallelism divides the key heads, each with all its value heads."""
        key_heads = shard.part(self.key_heads)
        return key_heads.times(self.values_per_key), key_heads

    def sites(self, make: SiteMaker, path: str, hidden: int) -> Roles:
        _, my_key_heads = self.my_heads(make.shard)
        key_heads = Cut(self.key_heads, my_key_heads)
        value_heads = key_heads.times(self.values_per_key)
        keys = key_heads.times(self.key_dim)
        values = value_heads.times(self.value_dim)
        if self.grouped:
            qkvz = {f"{path}.in_proj_qkvz": key_heads.times(self._grouped_width)}
            in_qkv = make.column_parallel(hidden, qkvz)
            gates = {f"{path}.in_proj_ba": value_heads.times(2)}
        else:
            # These keys are only labels, since the checkpoint has all three in one module.
            parts = {"query": keys, "key": keys, "value": values}
            stored = make.column_parallel(hidden, parts, fused=f"{path}.in_proj_qkv")
            # The LoRA kernels need all slices after the first to be equally wide, so the values
            # go first.
            in_qkv = stored.reordered(2, 0, 1)
            gates = {
                f"{path}.in_proj_z": values,
                f"{path}.in_proj_b": value_heads,
                f"{path}.in_proj_a": value_heads,
            }
        return {
            "in_qkv": in_qkv,
            "in_gates": make.column_parallel(hidden, gates),
            "o": make.row_parallel(f"{path}.out_proj", values, hidden),
        }

    @property
    def columns(self) -> InputLayout:
        key_dim = self.key_dim
        shared_by = self.values_per_key
        values = shared_by * self.value_dim  # the columns of one key head's value heads
        if self.grouped:
            stride = self._grouped_width
            return InputLayout(
                query=HeadColumns(0, 0, stride),
                key=HeadColumns(0, key_dim, stride),
                value=HeadColumns(0, 2 * key_dim, stride),
                gate=HeadColumns(0, 2 * key_dim + values, stride),
                beta=HeadColumns(0, 0, 2 * shared_by),
                decay=HeadColumns(0, shared_by, 2 * shared_by),
            )
        return InputLayout(
            query=HeadColumns(1, 0, key_dim),
            key=HeadColumns(2, 0, key_dim),
            value=HeadColumns(0, 0, values),
            gate=HeadColumns(0, 0, values),
            beta=HeadColumns(1, 0, shared_by),
            decay=HeadColumns(2, 0, shared_by),
        )

    def norm_sizes(self) -> dict[str, int]:
        """The length of each RMSNorm's weight, by the norm's name within the block."""
        return {"norm": self.value_dim}

    @property
    def _grouped_width(self) -> int:
        """One key head's outputs of in_proj_qkvz."""
        return 2 * self.key_dim + 2 * self.values_per_key * self.value_dim


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(LinearAttentionSpec):
    """Mamba-2 (Dao and Gu, 2024): C is the query, B the key, x the value, and a group a key head.

    Its result has an RMSNorm over each group's value heads.
    """

    module: str = "mamba"  # the block's name within its layer
    bias: bool = False  # of the two projections
    conv_bias: bool = True

    @property
    def width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def gate_in_qkv(self) -> bool:
        return True

    def my_heads(self, shard: Shard) -> tuple[Run, Run]:
        """As in GQA: with fewer groups than ranks, several ranks divide one group's value heads."""
        return shard.heads(self.value_heads, self.key_heads)

    def sites(self, make: SiteMaker, path: str, hidden: int) -> Roles:
        my_value_heads, my_groups = self.my_heads(make.shard)
        value_heads = Cut(self.value_heads, my_value_heads)
        values = value_heads.times(self.value_dim)
        keys = Cut(self.key_heads, my_groups).times(self.key_dim)
        outputs = [values, values, keys, keys, value_heads]  # z, x, B, C and dt
        return {
            "in_qkv": make.gathered(f"{path}.in_proj", hidden, outputs, self.bias),
            "o": make.row_parallel(f"{path}.out_proj", values, hidden, self.bias),
        }

    @property
    def columns(self) -> InputLayout:
        """in_proj gives z, x, B, C and dt. The last sets both the update and the decay."""
        keys = self.key_heads * self.key_dim
        values = self.values_per_key * self.value_dim  # the columns of one key head's value heads
        dt = HeadColumns(0, 2 * self.width + 2 * keys, self.values_per_key)
        return InputLayout(
            query=HeadColumns(0, 2 * self.width + keys, self.key_dim),
            key=HeadColumns(0, 2 * self.width, self.key_dim),
            value=HeadColumns(0, self.width, values),
            gate=HeadColumns(0, 0, values),
            beta=dt,
            decay=dt,
        )

    def norm_sizes(self) -> dict[str, int]:
        return {"norm": self.width}


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec:
    """`C * convolution(B * x)`, where in_proj gives B, C and x. Channels do not mix."""

    module: ClassVar[str] = "conv"

    channels: int
    conv_taps: int  # the tokens that the convolution sees, the current one included
    bias: bool = False  # of the two projections and the convolution

    def check_sizes(self, *, conv_taps: str) -> None:
        """Refuse what the kernels cannot run. The argument is that size's name in config.json."""
        _check_taps(self.conv_taps, conv_taps)

    def my_channels(self, shard: Shard) -> Cut:
        return Cut(self.channels, shard.part(self.channels, PIECE_CHANNELS))

    def state(self, shard: Shard) -> tuple[PieceKind, ...]:
        """The convolution's inputs of the last tokens, in pieces of [taps - 1, PIECE_CHANNELS]."""
        pieces = len(self.my_channels(shard).mine) // PIECE_CHANNELS
        return (PieceKind(pieces, (self.conv_taps - 1) * PIECE_CHANNELS),)

    def sites(self, make: SiteMaker, path: str, hidden: int) -> Roles:
        channels = self.my_channels(make.shard)
        parts = {"B": channels, "C": channels, "x": channels}
        return {
            "in": make.column_parallel(hidden, parts, self.bias, fused=f"{path}.in_proj"),
            "o": make.row_parallel(f"{path}.out_proj", channels, hidden, self.bias),
        }

    def norm_sizes(self) -> dict[str, int]:
        return {}


#: Any recurrent block. Each kind has a `module`, `state`, `sites` and `norm_sizes`.
RecurrentSpec: TypeAlias = DeltaNetSpec | Mamba2Spec | ShortConvSpec
