"""Launches recurrent blocks. Linear attention has one kernel for decode, and four for prompts.

`ops/reference/recurrent.py` has the formulas. A head's state is a *matrix* and a *tail*, which is
the convolution's inputs of the last tokens. Each is one *piece* in the pages of a sequence's state.

The inputs are the outputs of two linear layers, `qkv` and `gates`. z, the gate of the output, is in
`qkv` if the spec says `gate_in_qkv`, and otherwise in `gates`. In Mamba-2 the two are one layer.
To *finish* such an output is to add its LoRA term and its bias.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from manylora.ops.batch import Batch
from manylora.ops.cuda.kernels.delta_prefill import (
    FactorPointers,
    convolve_tiles,
    gated_norm,
    prepare_tiles,
    scan_tiles,
)
from manylora.ops.cuda.kernels.delta_step import delta_step
from manylora.ops.cuda.kernels.short_conv import short_conv
from manylora.ops.cuda.launch import LaunchContext, dot_block
from manylora.ops.cuda.tuning import Tuning
from manylora.ops.interfaces import LoraOps, RecurrentOps
from manylora.ops.types import LinearAttentionWeights, Pending
from manylora.spec.model.recurrent import PIECE_CHANNELS, HeadColumns
from manylora.spec.model.shards import Site
from manylora.spec.pages import StatePieces, ceil_div

# A graph's grids are fixed, and a program without work still takes time to start. So in a step with
# prompts, the grids are for so many sequences of each kind, and programs stride over any more.
_GRID_DECODE_ROWS = 32
_GRID_PROMPTS = 8
# So two programs of 8 warps fit a multiprocessor, and one loads while the other computes.
_MAX_REGISTERS = 128
_CONV_ROWS = 64  # that a short convolution takes of a prompt at once
_CONV_WARPS = 8  # in one program of a convolution over a prompt
_NORM_ROWS = 32  # in one program of the gated norm


class HeadSizes(NamedTuple):
    """A layer's sizes, as a kernel's constant. A `block_` is a size rounded up for Triton."""

    heads: int  # this rank's value heads
    values_per_key: int
    key_dim: int
    value_dim: int
    taps: int
    channels: int  # of one head's convolution
    query_scale: float
    block_k: int
    block_v: int
    block_taps: int
    block_tail: int  # for all but one token of a tail


class InputColumns(NamedTuple):
    """Where in a linear layer's output each value head finds one input, as a kernel's constant."""

    width: int  # of the whole output
    slice_index: int
    slice_start: int
    start: int  # within the slice
    key_stride: int  # the columns from one key head to the next
    stride: int  # and from one of its value heads to the next; 0 if they share the input
    values_per_key: int
    dim: int  # the columns that one head takes
    block: int
    channel: int  # where a query, a key or a value starts among the convolution's channels


class PieceGeometry(NamedTuple):
    """How one kind of a state's pieces lies in its pages, as a kernel's constant."""

    words: int
    per_page: int
    page_words: int
    state_pages: int


@dataclass(frozen=True)
class _Layer:
    """What the kernels are told about one layer."""

    weights: LinearAttentionWeights
    sizes: HeadSizes
    query: InputColumns
    key: InputColumns
    value: InputColumns
    gate: InputColumns
    beta: InputColumns
    decay: InputColumns
    matrices: StatePieces
    tails: StatePieces


class CudaRecurrent(RecurrentOps):
    def __init__(self, context: LaunchContext, lora: LoraOps) -> None:
        self._context = context
        self._layout = context.config.layout
        self._lora = lora

    def linear_attention(
        self, qkv: Pending, gates: Pending, weights: LinearAttentionWeights, layer: int
    ) -> Tensor:
        batch = qkv.batch
        state = self._layout.states[layer]
        described = _describe(weights, qkv.site, gates.site, state, self._context.tuning)
        out = self._context.empty(len(qkv.base), described.sizes.heads * weights.spec.value_dim)
        if batch.key.has_prefill:
            # The convolution reads neighbouring rows, so it cannot finish them on its way.
            is_one = gates is qkv
            qkv = Pending(self._lora.resolve(qkv), qkv.site, batch)
            gates = qkv if is_one else Pending(self._lora.resolve(gates), gates.site, batch)
            factors = self._prepare_tiles(described, qkv.base, gates.base, batch)
            self._scan_tiles(described, qkv.base, factors, out, batch)
            # This takes all rows. The decode rows, which hold nothing yet, are overwritten below.
            self._gated_norm(
                described, (qkv if weights.spec.gate_in_qkv else gates).base, out, batch
            )
        self._step(described, qkv, gates, out)
        return out

    def short_conv(self, pending: Pending, conv: Tensor, layer: int) -> Tensor:
        """Run a gated short convolution, a block whose only state is a tail.

        `conv` has one row for each tap, and then one for the bias.
        """
        batch = pending.batch
        [tails] = self._layout.states[layer]
        taps = len(conv) - 1
        projection = self._lora.resolve(pending)
        out = self._context.empty(len(projection), conv.shape[1])

        def launch(is_decode: bool, sequences: int) -> None:
            short_conv[tails.count, sequences](
                projection=projection,
                conv=conv,
                floats=self._context.pool.floats,
                state_pages=batch.state_pages,
                first_tail=tails.first,
                prompts=batch.work_lists["state_prompts"],
                out=out,
                N=conv.shape[1],
                TAPS=taps,
                TAILS=self._geometry(tails),
                IS_DECODE=is_decode,
                HAS_DRAFTS=batch.key.has_drafts,
                BLOCK_M=1 if is_decode else _CONV_ROWS,
                BLOCK_N=PIECE_CHANNELS,
                BLOCK_TAPS=next_power_of_2(taps - 1),
                num_warps=1 if is_decode else _CONV_WARPS,
                num_stages=1,
            )

        launch(is_decode=True, sequences=len(batch.state_pages))
        if batch.key.has_prefill:
            launch(is_decode=False, sequences=_GRID_PROMPTS)
        return out

    def _step(self, layer: _Layer, qkv: Pending, gates: Pending, out: Tensor) -> None:
        """Fill the decode rows of `out`."""
        context = self._context
        batch = qkv.batch
        weights = layer.weights
        z_source = qkv if weights.spec.gate_in_qkv else gates
        rows = min(len(out), _GRID_DECODE_ROWS) if batch.key.has_prefill else len(out)
        delta_step[layer.sizes.heads, rows](
            qkv=context.pending_pointers(qkv),
            qkv_site=qkv.site.index,
            z_source=context.pending_pointers(z_source),
            z_site=z_source.site.index,
            gates=context.pending_pointers(gates),
            gates_site=gates.site.index,
            conv=weights.conv,
            decay_rates=weights.decay_rates,
            dt_bias=weights.dt_bias,
            skip=weights.skip,
            norm=weights.norm,
            eps=weights.eps,
            extras_adapters=_extras_adapters(batch),
            norm_entry=weights.norm_entry,
            floats=context.pool.floats,
            state_pages=batch.state_pages,
            first_matrix=layer.matrices.first,
            first_tail=layer.tails.first,
            runs=batch.work_lists["state_prompts"],
            out=out,
            QUERY=layer.query,
            KEY=layer.key,
            VALUE=layer.value,
            GATE=layer.gate,
            BETA=layer.beta,
            DECAY=layer.decay,
            SIZES=layer.sizes,
            MATRICES=self._geometry(layer.matrices),
            TAILS=self._geometry(layer.tails),
            HAS_DRAFTS=batch.key.has_drafts,
            num_warps=context.tuning.delta_step_warps(layer.sizes.block_k * layer.sizes.block_v),
            num_stages=1,
            maxnreg=_MAX_REGISTERS,
            **context.pdl,
        )

    def _prepare_tiles(
        self, layer: _Layer, qkv: Tensor, gates: Tensor, batch: Batch
    ) -> FactorPointers:
        """Convolve the prompts, and compute the *factors* of all their *tiles* of tokens at once.

        Those are the terms that do not depend on the matrix. `kernels/delta_prefill.py` has them.
        """
        context = self._context
        sizes = layer.sizes
        rows = len(qkv)
        key_heads = layer.weights.spec.key_heads
        tiling = context.tuning.delta_prefill()
        read_keys = None
        if layer.weights.skip is None:  # a delta net; Mamba-2's updates do not read the matrix
            read_keys = context.empty(rows, sizes.heads, sizes.block_k)
        factors = FactorPointers(
            queries=context.empty(rows, key_heads, sizes.block_k),
            keys=context.empty(rows, key_heads, sizes.block_k),
            read_keys=read_keys,
            solved_values=context.empty(rows, sizes.heads, sizes.block_v),
            scores=context.empty(rows, sizes.heads, tiling.block_m),
            from_start=context.empty(rows, sizes.heads, dtype=torch.float32),
            to_end=context.empty(rows, sizes.heads, dtype=torch.float32),
        )
        tiles = batch.work_lists["state_tiles"]
        grid = (sizes.heads, ceil_div(rows, tiling.block_m) + _GRID_PROMPTS)
        convolve_tiles[grid](
            qkv=qkv,
            conv=layer.weights.conv,
            floats=context.pool.floats,
            state_pages=batch.state_pages,
            first_tail=layer.tails.first,
            tiles=tiles,
            factors=factors,
            QUERY=layer.query,
            KEY=layer.key,
            VALUE=layer.value,
            SIZES=sizes,
            TAILS=self._geometry(layer.tails),
            BLOCK_M=tiling.block_m,
            num_warps=_CONV_WARPS,
            num_stages=1,
            maxnreg=_MAX_REGISTERS,
        )
        prepare_tiles[grid](
            gates=gates,
            decay_rates=layer.weights.decay_rates,
            dt_bias=layer.weights.dt_bias,
            skip=layer.weights.skip,
            tiles=tiles,
            factors=factors,
            BETA=layer.beta,
            DECAY=layer.decay,
            SIZES=sizes,
            BLOCK_M=tiling.block_m,
            LEVELS=tiling.block_m.bit_length() - 1,
            num_warps=tiling.warps,
            num_stages=1,
        )
        return factors

    def _scan_tiles(
        self, layer: _Layer, qkv: Tensor, factors: FactorPointers, out: Tensor, batch: Batch
    ) -> None:
        """Carry each prompt's state through its tiles in order, and fill its rows of `out`."""
        sizes = layer.sizes
        tiling = self._context.tuning.delta_prefill()
        block_n = min(tiling.block_n, sizes.block_v)
        scan_tiles[ceil_div(sizes.value_dim, block_n), sizes.heads, _GRID_PROMPTS](
            qkv=qkv,
            factors=factors,
            floats=self._context.pool.floats,
            state_pages=batch.state_pages,
            first_matrix=layer.matrices.first,
            first_tail=layer.tails.first,
            prompts=batch.work_lists["state_prompts"],
            out=out,
            QUERY=layer.query,
            KEY=layer.key,
            VALUE=layer.value,
            SIZES=sizes,
            MATRICES=self._geometry(layer.matrices),
            TAILS=self._geometry(layer.tails),
            BLOCK_M=tiling.block_m,
            BLOCK_N=block_n,
            STAGES=tiling.stages,
            num_warps=tiling.warps,
            num_stages=1,  # only the loop that takes STAGES is pipelined
        )

    def _gated_norm(self, layer: _Layer, z_source: Tensor, out: Tensor, batch: Batch) -> None:
        """Apply the norm and the gate z to `out`, in place. Mamba-2 gets only the gate here."""
        gated_norm[layer.sizes.heads, ceil_div(len(out), _NORM_ROWS)](
            out=out,
            z_source=z_source,
            num_rows=len(out),
            norm=layer.weights.norm,
            eps=layer.weights.eps,
            pool=self._context.pool_pointers(),
            extras_adapters=_extras_adapters(batch),
            norm_entry=layer.weights.norm_entry,
            GATE=layer.gate,
            SIZES=layer.sizes,
            BLOCK_M=_NORM_ROWS,
        )

    def _geometry(self, pieces: StatePieces) -> PieceGeometry:
        page_words = self._layout.page_bytes // 4
        return PieceGeometry(pieces.words, pieces.per_page, page_words, self._layout.state_pages)


def _extras_adapters(batch: Batch) -> Tensor | None:
    """For each row, the adapter that may replace the norm's weight. None if no row has one."""
    return batch.extras_adapters if batch.key.has_mixes_or_extras else None


def _describe(
    weights: LinearAttentionWeights,
    qkv: Site,
    gates: Site,
    state: tuple[StatePieces, ...],
    tuning: Tuning,
) -> _Layer:
    spec = weights.spec
    key_dim = spec.key_dim
    value_dim = spec.value_dim

    def place(site: Site, at: HeadColumns, dim: int, stride: int, channel: int = 0) -> InputColumns:
        return InputColumns(
            width=site.bounds[-1],
            slice_index=at.slice_index,
            slice_start=site.bounds[at.slice_index],
            start=at.start,
            key_stride=at.stride,
            stride=stride,
            values_per_key=spec.values_per_key,
            dim=dim,
            block=tuning.delta_head_block(dim),
            channel=channel,
        )

    columns = spec.columns
    matrices, tails = state
    return _Layer(
        weights=weights,
        sizes=HeadSizes(
            heads=len(weights.conv),
            values_per_key=spec.values_per_key,
            key_dim=key_dim,
            value_dim=value_dim,
            taps=spec.conv_taps,
            channels=spec.conv_channels,
            query_scale=key_dim**-0.5,
            block_k=tuning.delta_head_block(key_dim),
            block_v=tuning.delta_head_block(value_dim),
            block_taps=next_power_of_2(spec.conv_taps),
            block_tail=dot_block((spec.conv_taps - 2) * spec.conv_channels),
        ),
        query=place(qkv, columns.query, key_dim, stride=0),
        key=place(qkv, columns.key, key_dim, stride=0, channel=key_dim),
        value=place(qkv, columns.value, value_dim, stride=value_dim, channel=2 * key_dim),
        gate=place(qkv if spec.gate_in_qkv else gates, columns.gate, value_dim, stride=value_dim),
        beta=place(gates, columns.beta, 1, stride=1)._replace(block=1),
        decay=place(gates, columns.decay, 1, stride=1)._replace(block=1),
        matrices=matrices,
        tails=tails,
    )
