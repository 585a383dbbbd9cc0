"""The values that pass from one op to the next.

A *row* is one token of a step; decode rows come before prefill rows. A *site* is a linear layer,
and its *slices* are the modules fused in it, such as q, k and v. An adapter's *directory* is its
table of contents in device memory, with an entry for each site and norm. Its *extras* are all that
it has besides A and B, such as *replaced rows*: its vectors for tokens in the embedding or LM head.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.spec.model.recurrent import LinearAttentionSpec
from manylora.spec.model.shards import Run, Site

#: A weight in a back end's private form. Only the back end that packed it can multiply by it.
PackedWeight: TypeAlias = Any

# GELU with the tanh approximation equals x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
GELU_LINEAR = (8 / math.pi) ** 0.5
GELU_CUBIC = 0.044715 * GELU_LINEAR
UNIT_LENGTH_EPS = 1e-6  # a delta net adds this to the squared length of a query or a key


@dataclass(frozen=True)
class Pending:
    """A linear layer's output that is not finished yet. Its value is

        gain * (base + LoRA term) + adapter's bias + bias

    where the gain (DoRA's) and the adapter's bias are extras of each row's adapter. The op that
    reads the output next computes this on the way, which saves a pass over memory. Every op that
    takes one does so, such as `add_norm`; `LoraOps.resolve` gives the value as a plain tensor.

    A `Pending` can be read only once: the op may overwrite `base`, or return it as its result. The
    exception is `rotate_store`, which leaves a gated projection for `gate_heads` to read.

    `LoraOps.project` makes one, and decides how much it leaves undone, so only the same back end
    can read it. Layers may wrap a finished, contiguous tensor as `Pending(tensor, site, batch)`,
    and should never set or read the fields from `bias` to `needs_extras`.
    """

    base: Tensor  # [rows, outputs]: the base GEMM's result, with replaced rows already applied
    site: Site  # the linear layer; it gives the slices' bounds and adapters' directory entry
    batch: Batch
    bias: Tensor | None = None  # [outputs], the base model's, if it is still to be added
    # The LoRA term that is computed but not added; None in a step without adapters, and on the CPU.
    # The reference back end has it for all rows. On CUDA it is as long as the step's decode rows
    # can be, and only its first rows, the decode rows with adapters, are written.
    delta: Tensor | None = None
    # x @ A.T of the prefill rows, still to be multiplied by B, in a flat buffer whose offsets are
    # in `batch.work_lists`. Only CUDA sets it, in steps with both adapters and prefill.
    shrunk: Tensor | None = None
    needs_extras: bool = False  # whether adapters' gains and biases are still to be applied
    # For layers; no op reads it. It says that every rank has the whole value. Otherwise the output
    # of a row-parallel layer is only this rank's part of a sum, and needs an all-reduce.
    replicated: bool = False


class QuantizedInput(NamedTuple):
    """A GEMM's input in FP8."""

    codes: Tensor  # [rows, inputs]
    scales: Tensor  # [rows, groups], float32
    quant: ActivationQuant


class Activation(NamedTuple):
    """A linear layer's input. Adapters always read `value`; an FP8 base weight reads the copy.

    The copy is optional. Where it is missing, the GEMM quantizes `value` itself.
    """

    value: Tensor  # [rows, inputs]
    quantized: QuantizedInput | None = None


@dataclass(frozen=True)
class Routes:
    """A router's choice. A *pair* is a row and one of its experts; pair p is in row p // top-k."""

    experts: Tensor  # [rows, top-k], int32; -1 in padding rows
    weights: Tensor  # [rows, top-k], float32
    num_experts: int  # on all ranks together
    pairs_by_expert: Any = None  # set by `ExpertOps.sort`, in the back end's private form


@dataclass(frozen=True)
class Rotation:
    """What happens to queries and keys between their projection and attention: QK norm and RoPE."""

    table: Tensor  # [positions, cos or sin, pairs], float32; dimensions past 2 * pairs do not turn
    interleaved: bool  # whether a pair is dimensions 2i and 2i + 1, or else i and i + pairs
    # [slices, head_dim], the weights of an RMSNorm of each head: the queries', then the keys' if
    # there are keys, then the values' if those are normed too. No adapter replaces the values'.
    norms: Tensor | None = None
    eps: float = 0.0
    entry: int = 0  # the query norm's index in adapters' directories; the key norm's is the next
    query_scales: Tensor | None = None  # [positions], float32; multiplies the rotated queries
    gated: bool = False  # whether a gate of the same size follows each query; it is passed over


@dataclass(frozen=True)
class LinearAttentionWeights:
    """What a delta net or Mamba-2 needs between its projections, for this rank's value heads."""

    spec: LinearAttentionSpec  # with the numbers of heads that this rank has
    # [heads, taps + 1, `spec.conv_channels`], float32: the taps, oldest first, and then the bias.
    # Value heads that share a key head have equal copies of its channels.
    conv: Tensor
    decay_rates: Tensor  # [heads], float32: exp(A_log)
    dt_bias: Tensor  # [heads], float32
    skip: Tensor | None = None  # [heads], float32: Mamba-2's D. A delta net has None.
    norm: Tensor | None = None  # [value_dim], the weight of a delta net's RMSNorm of each head
    eps: float = 0.0
    norm_entry: int = 0  # that norm's index in adapters' directories


@dataclass(frozen=True)
class GroupNormWeights:
    """An RMSNorm of each *group* of neighbouring columns, of which this rank may have only some."""

    weight: Tensor  # [the columns of all ranks]
    eps: float
    entry: int  # its index in adapters' directories
    group_size: int
    columns: Run  # this rank's: whole groups, or a part of one

    @property
    def columns_per_group(self) -> int:
        """How many of a group's columns this rank has."""
        return min(self.group_size, len(self.columns))
