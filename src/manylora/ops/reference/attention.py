"""RoPE, the write to the KV cache, and paged attention in plain torch, one sequence at a time.

A `Pending` is a linear layer's output, which `resolve` returns as a finished tensor.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops.batch import Batch
from manylora.ops.config import BackendConfig
from manylora.ops.interfaces import AttentionOps, LoraOps
from manylora.ops.pool import DevicePool
from manylora.ops.quantized import FP8, to_fp8
from manylora.ops.reference.directory import DirectoryReader
from manylora.ops.reference.norms import rms_norm
from manylora.ops.types import Pending, Rotation
from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.pages import ceil_div


class ReferenceAttention(AttentionOps):
    def __init__(
        self, config: BackendConfig, pool: DevicePool, lora: LoraOps, directories: DirectoryReader
    ) -> None:
        self._config = config
        self._pool = pool
        self._lora = lora
        self._directories = directories

    def rotate_store(self, pending: Pending, rotation: Rotation, layer: int) -> Tensor:
        batch = pending.batch
        kv = self._pool.kv[layer]
        cache = self._config.layout.layers[layer]
        _, planes, _, dim = cache.shape  # planes: 2 for key and value, or 1 with MLA
        qkv = self._without_gates(pending, rotation, dim).unflatten(1, (-1, dim))
        slices = list(qkv.split([cache.heads] + [cache.written_kv_heads] * planes, 1))
        for index, weight in enumerate(() if rotation.norms is None else rotation.norms):
            if index < 2:  # An adapter may replace the queries' or the keys' weight.
                by_row = self._directories.norm_weights(weight, rotation.entry + index, batch)
                weight = by_row[:, None]
            slices[index] = rms_norm(slices[index], weight, rotation.eps)
        q, k, *v = slices
        angles = rotation.table[batch.positions]
        q = _rotate(q, angles, rotation.interleaved)
        if rotation.query_scales is not None:
            q *= rotation.query_scales[batch.positions, None, None]
        if cache.is_borrowed:  # The layer reads another layer's keys and values, and has none.
            return q
        k = _rotate(k, angles, rotation.interleaved)

        tokens = int(batch.spans.size.sum())  # the rows after them are padding
        slots = batch.slot_mappings[cache.table][:tokens]
        new = torch.stack([k, *v], 2)[:tokens]  # [tokens, KV heads, planes, dim]
        new = to_fp8(new) if kv.dtype == FP8 else new.to(kv.dtype)
        kv[slots // BLOCK_TOKENS, :, :, slots % BLOCK_TOKENS] = new
        return q

    def _without_gates(self, pending: Pending, rotation: Rotation, dim: int) -> Tensor:
        """Finish a QKV projection, and leave out the gate after each query if it has those."""
        qkv = self._lora.resolve(pending)
        if not rotation.gated:
            return qkv
        queries_end = pending.site.bounds[1]
        queries = qkv[:, :queries_end].unflatten(1, (-1, 2, dim))[:, :, 0]
        return torch.cat([queries.flatten(1), qkv[:, queries_end:]], 1)

    def attend(
        self,
        q: Tensor,
        layer: int,
        window: int | None,
        batch: Batch,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        lookahead: Tensor | None = None,
    ) -> Tensor:
        """Attend to each sequence's cached keys. `AttentionOps.attend` describes all the options.

        `lookahead` says how many later rows each row sees too. `sinks` adds one score, without a
        value, to each head's softmax.
        """
        out = torch.zeros_like(q)
        table_starts = batch.table_starts[self._config.layout.layers[layer].table].tolist()
        for row, size, start, sequence in batch.spans.runs().tolist():
            end = start + size
            first_block = max(start + 1 - window, 0) // BLOCK_TOKENS if window else 0
            table = table_starts[sequence]
            pages = batch.block_tables[table + first_block : table + ceil_div(end, BLOCK_TOKENS)]
            positions = torch.arange(first_block * BLOCK_TOKENS, end, device=q.device)

            cached = self._pool.kv[layer][pages].to(q.dtype)
            cached = cached.permute(2, 1, 0, 3, 4).flatten(2, 3)  # [planes, KV heads, tokens, dim]
            # With MLA there is one plane, which is both the first and the last.
            k, v = cached[[0, -1], None, :, : len(positions)]  # [1, KV heads, tokens, dim]
            distance = positions[-size:, None] - positions  # [queries, keys]
            ahead = 0 if lookahead is None else lookahead[row : row + size, None]
            mask = (distance >= -ahead) & (distance < (window or end))
            queries = q[None, row : row + size].transpose(1, 2)  # [1, heads, queries, dim]
            if soft_cap is None and sinks is None:
                result = F.scaled_dot_product_attention(
                    queries, k, v, mask, scale=scale, enable_gqa=True
                )
            else:
                result = _explicit_attention(queries, k, v, mask, scale, soft_cap, sinks)
            out[row : row + size] = result[0].transpose(0, 1)
        return out.flatten(1)


def _explicit_attention(
    q: Tensor,  # [1, heads, queries, dim]
    k: Tensor,  # [1, KV heads, keys, dim]
    v: Tensor,
    mask: Tensor,  # [queries, keys], true where a query sees a key
    scale: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,  # [heads]
) -> Tensor:
    """Compute attention step by step, for the options that torch's fused function lacks."""
    _, heads, _, dim = q.shape
    group_size = heads // k.shape[1]
    k = k.repeat_interleave(group_size, 1)
    v = v.repeat_interleave(group_size, 1)
    scores = q.float() @ k.float().mT * (scale or dim**-0.5)  # [1, heads, queries, keys]
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores = scores.masked_fill(~mask, -torch.inf)
    log_sum = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_sum = torch.logaddexp(log_sum, sinks[:, None, None])
    return torch.exp(scores - log_sum).to(v.dtype) @ v


def _rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE to x, [rows, heads, dim], given `angles`, [rows, cos or sin, pairs]."""
    cos, sin = angles[:, :, None].unbind(1)  # [rows, 1, pairs]
    pairs = cos.shape[-1]
    if interleaved:
        first = slice(0, 2 * pairs, 2)
        second = slice(1, 2 * pairs, 2)
    else:
        first = slice(0, pairs)
        second = slice(pairs, 2 * pairs)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out
