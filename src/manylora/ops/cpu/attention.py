"""Launches RoPE with the write to the KV cache, and paged attention.

No CPU has FP8 instructions, so a KV cache in FP8 goes through plain torch.

A `Pending` is a linear layer's output, which `resolve` returns as a finished tensor. A kernel's
first argument is its number of parallel tasks. The KV cache lies in the *pool*, beside adapters.
"""

from torch import Tensor

from manylora.ops.batch import Batch
from manylora.ops.config import BackendConfig
from manylora.ops.cpu.kernels.attention import QUERY_TILE_ROWS, attend
from manylora.ops.cpu.kernels.rotary import rotate_store
from manylora.ops.cpu.launch import KernelSet
from manylora.ops.cpu.memory import empty_floats
from manylora.ops.cpu.work_lists import max_tiles
from manylora.ops.interfaces import LoraOps
from manylora.ops.pool import DevicePool
from manylora.ops.reference.attention import ReferenceAttention
from manylora.ops.reference.directory import DirectoryReader
from manylora.ops.types import Pending, Rotation


class CpuAttention(ReferenceAttention):
    def __init__(
        self,
        config: BackendConfig,
        pool: DevicePool,
        lora: LoraOps,
        directories: DirectoryReader,
        kernels: KernelSet,
    ) -> None:
        super().__init__(config, pool, lora, directories)
        self._layers = config.layout.layers
        self._page_stride = config.layout.page_items
        self._is_fp8_cache = config.layout.kv_bytes == 1
        self._rotate_store = kernels.get(rotate_store, config.dtype)
        self._attend = kernels.get(attend, config.dtype)
        most_heads = max(cache.heads for cache in self._layers.values())
        # Scratch for the online softmax: the running maximum and sum of each row and head.
        self._softmax_states = empty_floats(config.limits.tokens, most_heads, 2)

    def rotate_store(self, pending: Pending, rotation: Rotation, layer: int) -> Tensor:
        batch = pending.batch
        norms = rotation.norms
        # The kernel takes one norm weight for all rows, but an adapter may replace it.
        # The two ways round differently, so a deterministic engine never changes between them.
        norms_by_row = batch.key.has_mixes_or_extras or self._config.deterministic
        if self._is_fp8_cache or (norms is not None and norms_by_row):
            return super().rotate_store(pending, rotation, layer).contiguous()
        cache = self._layers[layer]
        _, planes, _, dim = cache.shape  # planes: 2 for key and value, or 1 with MLA
        queries = empty_floats(batch.key.rows, cache.heads, dim)
        self._rotate_store(
            batch.key.rows,
            queries,
            self._without_gates(pending, rotation, dim),
            rotation.table,
            batch.positions,
            None if norms is None else norms.float(),
            self._pool.weights,
            batch.slot_mappings[cache.table],
            cache.offset,
            self._page_stride,
            cache.heads,
            cache.written_kv_heads,
            planes,
            dim,
            rotation.table.shape[2],  # pairs
            rotation.interleaved,
            0 if norms is None else len(norms),
            rotation.eps,
        )
        if rotation.query_scales is not None:
            queries *= rotation.query_scales[batch.positions, None, None]
        return queries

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
        """Run causal attention, but let each row also see its `lookahead` following rows."""
        if self._is_fp8_cache:
            return super().attend(q, layer, window, batch, scale, soft_cap, sinks, lookahead)
        rows, heads, dim = q.shape
        cache = self._layers[layer]
        kv_heads, planes, _, _ = cache.shape
        out = empty_floats(rows, heads * dim)
        self._attend(
            max_tiles(batch, QUERY_TILE_ROWS) * kv_heads,
            out,
            q,
            self._softmax_states,
            self._pool.weights,
            batch.block_tables,
            batch.table_starts[cache.table],
            batch.work_lists["query_tiles"],
            cache.offset,
            self._page_stride,
            heads,
            kv_heads,
            planes,
            dim,
            window or self._config.limits.length,  # no sequence is longer than this
            scale or dim**-0.5,
            soft_cap or 0.0,
            sinks,
            sinks is not None,
            lookahead,
            lookahead is not None,
        )
        return out
