"""Recurrent blocks in plain torch, one sequence at a time.

In a gated delta net, each value head keeps a matrix S, [key dimension, value dimension].
For each token in turn:

    q, k, v = silu(a causal convolution of the projections), with q and k scaled to unit length
    S = exp(g) * S                    g = -rate * softplus(a + dt_bias), the log of the *decay*
    S = S + outer(k, update)          update = sigmoid(b) * (v - k @ S)
    output = RMSNorm(q @ S / sqrt(key dimension)) * silu(z)

A token's update depends on all earlier ones, but linearly. So the updates of a *tile* of tokens are
the solution of one triangular system, and only the tiles need a loop.

Between steps a head keeps S and its *tail*, the convolution's inputs of the last tokens. Each is
one *piece* in the pages of the sequence's state.

Mamba-2 leaves q and k as they are, and its update corrects nothing:

    update = softplus(a + dt_bias) * v
    output = (q @ S + skip * v) * silu(z)
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops.config import BackendConfig
from manylora.ops.interfaces import LoraOps, RecurrentOps
from manylora.ops.pool import DevicePool
from manylora.ops.reference.directory import DirectoryReader
from manylora.ops.reference.norms import rms_norm
from manylora.ops.types import UNIT_LENGTH_EPS, LinearAttentionWeights, Pending
from manylora.spec.model.recurrent import HeadColumns
from manylora.spec.model.shards import Site
from manylora.spec.pages import StatePieces

_TILE_TOKENS = 64


class ReferenceRecurrent(RecurrentOps):
    def __init__(
        self, config: BackendConfig, pool: DevicePool, lora: LoraOps, directories: DirectoryReader
    ) -> None:
        self._layout = config.layout
        self._pool = pool
        self._lora = lora
        self._directories = directories

    def linear_attention(
        self, qkv: Pending, gates: Pending, weights: LinearAttentionWeights, layer: int
    ) -> Tensor:
        spec = weights.spec
        batch = qkv.batch
        heads = len(weights.conv)
        dtype = qkv.base.dtype
        conv_inputs, z, b, a = self._inputs_by_head(qkv, gates, weights)
        step = F.softplus(a + weights.dt_bias[:, None, None])
        log_decay = -weights.decay_rates[:, None, None] * step
        is_delta_net = weights.skip is None
        beta = b.sigmoid() if is_delta_net else step

        matrices, tails = self._layout.states[layer]
        out = torch.zeros_like(z)  # [heads, rows, value_dim]
        for row, size, _, sequence in batch.spans.runs().tolist():
            rows = slice(row, row + size)
            source, destination = batch.state_pages[sequence]
            matrix = self._read(source, matrices).view(heads, spec.key_dim, spec.value_dim)
            tail = self._read(source, tails).view(heads, spec.conv_taps - 1, -1)

            history = torch.cat([tail, conv_inputs[:, rows]], 1)  # [heads, tokens, channels]
            convolved = F.silu(_convolve(history, weights.conv))
            q, k, v = convolved.split([spec.key_dim, spec.key_dim, spec.value_dim], 2)
            if is_delta_net:
                q = _unit_length(q) * spec.key_dim**-0.5
                k = _unit_length(k)
            for first in range(0, size, _TILE_TOKENS):
                tile = slice(first, first + _TILE_TOKENS)
                inputs = (x[:, tile] for x in (q, k, v, beta[:, rows], log_decay[:, rows]))
                out[:, rows][:, tile], matrix = _run_tile(is_delta_net, matrix, *inputs)
            if weights.skip is not None:
                out[:, rows] += weights.skip[:, None, None] * v

            self._write(destination, matrices, matrix)
            self._write(destination, tails, history[:, size:])

        if weights.norm is not None:
            norm = self._directories.norm_weights(weights.norm, weights.norm_entry, batch)
            out = rms_norm(out, norm, weights.eps)
        return (out * F.silu(z)).transpose(0, 1).flatten(1).to(dtype).contiguous()

    def short_conv(self, pending: Pending, conv: Tensor, layer: int) -> Tensor:
        """Run a gated short convolution, `c * convolution(b * x)`. Its only state is the tail."""
        batch = pending.batch
        [tails] = self._layout.states[layer]
        b, c, x = self._lora.resolve(pending).float().chunk(3, 1)
        # Both become [pieces, rows or taps + 1, the channels of a piece].
        inputs = (b * x).unflatten(1, (tails.count, -1)).transpose(0, 1)
        weights = conv.unflatten(1, (tails.count, -1)).transpose(0, 1)
        out = torch.zeros_like(c)
        for row, size, _, sequence in batch.spans.runs().tolist():
            rows = slice(row, row + size)
            source, destination = batch.state_pages[sequence]
            tail = self._read(source, tails).view(tails.count, -1, inputs.shape[2])
            history = torch.cat([tail, inputs[:, rows]], 1)
            out[rows] = _convolve(history, weights).transpose(0, 1).flatten(1)
            self._write(destination, tails, history[:, size:])
        return (c * out).to(pending.base.dtype).contiguous()

    def _inputs_by_head(
        self, qkv: Pending, gates: Pending, weights: LinearAttentionWeights
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return q, k and v side by side, z, b and a: each [value heads, rows, width], float32."""
        spec = weights.spec
        columns = spec.columns
        key_heads = len(weights.conv) // spec.values_per_key
        in_qkv = (self._lora.resolve(qkv).float(), qkv.site)
        in_gates = in_qkv if gates is qkv else (self._lora.resolve(gates).float(), gates.site)

        def by_head(source: tuple[Tensor, Site], at: HeadColumns, count: int, dim: int) -> Tensor:
            """Cut out `count` heads of size `dim` for each key head."""
            output, site = source
            from_start = output[:, site.bounds[at.slice_index] + at.start :]
            found = from_start.unfold(1, count * dim, at.stride)[:, :key_heads]
            heads = found.unflatten(2, (count, dim)).expand(-1, -1, spec.values_per_key, -1)
            return heads.flatten(1, 2).transpose(0, 1)

        count = spec.values_per_key
        q = by_head(in_qkv, columns.query, 1, spec.key_dim)
        k = by_head(in_qkv, columns.key, 1, spec.key_dim)
        v = by_head(in_qkv, columns.value, count, spec.value_dim)
        z = by_head(in_qkv if spec.gate_in_qkv else in_gates, columns.gate, count, spec.value_dim)
        b = by_head(in_gates, columns.beta, count, 1)
        a = by_head(in_gates, columns.decay, count, 1)
        return torch.cat([q, k, v], 2), z, b, a

    def _read(self, pages: Tensor, pieces: StatePieces) -> Tensor:
        """Copy one layer's pieces out of the state in these pages: [pieces, words]."""
        if pages[0] < 0:  # the sequence starts here
            return self._pool.floats.new_zeros(pieces.count, pieces.words)
        by_place, index = self._locate(pages, pieces)
        return by_place[index]

    def _write(self, pages: Tensor, pieces: StatePieces, values: Tensor) -> None:
        by_place, index = self._locate(pages, pieces)
        by_place[index] = values.flatten(1)

    def _locate(self, pages: Tensor, pieces: StatePieces) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the pool as [pages, places, words], and the page and the place of each piece."""
        used = self._pool.floats[:, : pieces.per_page * pieces.words]
        numbers = torch.arange(pieces.first, pieces.first + pieces.count, device=pages.device)
        index = (pages[numbers // pieces.per_page], numbers % pieces.per_page)
        return used.unflatten(1, (pieces.per_page, pieces.words)), index


def _convolve(history: Tensor, weights: Tensor) -> Tensor:
    """From [heads, taps - 1 + tokens, channels] to [heads, tokens, channels].

    `weights` is [heads, taps + 1, channels], and ends with the bias.
    """
    *taps, total = weights.split(1, 1)
    tokens = history.shape[1] - len(taps) + 1
    for index, tap in enumerate(taps):
        total = torch.addcmul(total, history[:, index : index + tokens], tap)
    return total


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS)


def _run_tile(
    is_delta_net: bool,
    matrix: Tensor,  # [heads, key_dim, value_dim]
    q: Tensor,  # [heads, tokens, key_dim]
    k: Tensor,
    v: Tensor,  # [heads, tokens, value_dim]
    beta: Tensor,  # [heads, tokens, 1]
    log_decay: Tensor,
) -> tuple[Tensor, Tensor]:
    """Run one tile. Returns `q @ S` of each token, and the matrix S after the last."""
    total = log_decay.cumsum(1)
    from_start = total.exp()  # what is left of `matrix` at each token
    between = (total - total.mT).tril().exp().tril()  # what is left of token j's update at token i

    updates = beta * v
    if is_delta_net:
        # Each update corrects what `matrix` and the earlier updates give for the token's key.
        from_earlier = beta * between * (k @ k.mT)  # only the part below the diagonal is read
        from_matrix = beta * from_start * (k @ matrix)
        updates = torch.linalg.solve_triangular(
            from_earlier, updates - from_matrix, upper=False, unitriangular=True
        )
    out = from_start * (q @ matrix) + (between * (q @ k.mT)) @ updates
    to_end = (total[:, -1:] - total).exp()
    return out, from_start[:, -1:] * matrix + (k * to_end).mT @ updates
