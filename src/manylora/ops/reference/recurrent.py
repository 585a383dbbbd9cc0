"""The gated delta net in plain torch, one sequence at a time.

Each value head keeps a matrix S, [key dimension, value dimension]. For each token in turn:

    q, k, v = silu(a causal convolution of the projections), with q and k scaled to unit length
    S = exp(g) * S                    g = -rate * softplus(a + dt_bias), the log of the *decay*
    S = S + outer(k, update)          update = sigmoid(b) * (v - k @ S)
    output = RMSNorm(q @ S / sqrt(key dimension)) * silu(z)

A token's update depends on all earlier ones, but linearly. So the updates of a *tile* of tokens are
the solution of one triangular system, and only the tiles need a loop.

Between steps a head keeps S and its *tail*, the convolution's inputs of the last tokens. Each is
one *piece* in the pages of the sequence's state.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops.config import BackendConfig
from manylora.ops.interfaces import LoraOps, RecurrentOps
from manylora.ops.pool import DevicePool
from manylora.ops.reference.directory import DirectoryReader
from manylora.ops.reference.norms import rms_norm
from manylora.ops.types import UNIT_LENGTH_EPS, DeltaNetWeights, Pending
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

    def delta_net(
        self, qkv: Pending, gates: Pending, weights: DeltaNetWeights, layer: int
    ) -> Tensor:
        spec = weights.spec
        batch = qkv.batch
        heads = len(weights.conv)
        dtype = qkv.base.dtype
        conv_inputs, z, b, a = self._inputs_by_head(qkv, gates, weights)
        beta = b.sigmoid()
        log_decay = -weights.decay_rates[:, None, None] * F.softplus(
            a + weights.dt_bias[:, None, None]
        )

        matrices, tails = self._layout.states[layer]
        out = torch.zeros_like(z)  # [heads, rows, value_dim]
        for row, size, _, sequence in batch.spans.runs().tolist():
            rows = slice(row, row + size)
            source, destination = batch.state_pages[sequence]
            matrix = self._read(source, matrices).view(heads, spec.key_dim, spec.value_dim)
            tail = self._read(source, tails).view(heads, spec.conv_taps - 1, -1)

            history = torch.cat([tail, conv_inputs[:, rows]], 1)  # [heads, tokens, channels]
            convolved = history[:, :size] * weights.conv[:, :1]
            for tap in range(1, spec.conv_taps):
                convolved.addcmul_(history[:, tap : tap + size], weights.conv[:, tap, None])
            q, k, v = F.silu(convolved).split([spec.key_dim, spec.key_dim, spec.value_dim], 2)
            inputs = (
                _unit_length(q) * spec.key_dim**-0.5,
                _unit_length(k),
                v,
                beta[:, rows],
                log_decay[:, rows],
            )
            for first in range(0, size, _TILE_TOKENS):
                tile = slice(first, first + _TILE_TOKENS)
                out[:, rows][:, tile], matrix = _delta_rule(matrix, *(x[:, tile] for x in inputs))

            self._write(destination, matrices, matrix)
            self._write(destination, tails, history[:, size:])

        norm = self._directories.norm_weights(weights.norm, weights.norm_entry, batch)
        gated = rms_norm(out, norm, weights.eps) * F.silu(z)
        return gated.transpose(0, 1).flatten(1).to(dtype).contiguous()

    def _inputs_by_head(
        self, qkv: Pending, gates: Pending, weights: DeltaNetWeights
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return q, k and v side by side, z, b and a: each [value heads, rows, width], float32."""
        spec = weights.spec
        columns = spec.columns
        key_heads = len(weights.conv) // spec.values_per_key
        in_qkv = (self._lora.resolve(qkv).float(), qkv.site)
        in_gates = (self._lora.resolve(gates).float(), gates.site)

        def by_head(source: tuple[Tensor, Site], at: HeadColumns, count: int, dim: int) -> Tensor:
            """Cut out `count` heads of size `dim` for each key head."""
            output, site = source
            whole_slice = output.narrow(1, site.bounds[at.slice_index], key_heads * at.stride)
            found = whole_slice.unflatten(1, (key_heads, -1)).narrow(2, at.start, count * dim)
            heads = found.unflatten(2, (count, dim)).expand(-1, -1, spec.values_per_key, -1)
            return heads.flatten(1, 2).transpose(0, 1)

        count = spec.values_per_key
        q = by_head(in_qkv, columns.query, 1, spec.key_dim)
        k = by_head(in_qkv, columns.key, 1, spec.key_dim)
        v = by_head(in_qkv, columns.value, count, spec.value_dim)
        z = by_head(in_qkv if spec.grouped else in_gates, columns.gate, count, spec.value_dim)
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


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS)


def _delta_rule(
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

    # Each update corrects what `matrix` and the earlier updates give for the token's key.
    from_earlier = beta * between * (k @ k.mT)  # only the part below the diagonal is read
    from_matrix = beta * (v - from_start * (k @ matrix))
    updates = torch.linalg.solve_triangular(
        from_earlier, from_matrix, upper=False, unitriangular=True
    )
    out = from_start * (q @ matrix) + (between * (q @ k.mT)) @ updates
    to_end = (total[:, -1:] - total).exp()
    return out, from_start[:, -1:] * matrix + (k * to_end).mT @ updates
