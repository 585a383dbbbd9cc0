"""LoRA on a CPU. Nothing can run beside the base GEMM here, so `project` finishes its output.

An adapter's extras (replaced rows, DoRA's gains, biases) and LoRA on MLA go through plain torch.

A *site* is a linear layer, and its *slices* are the modules fused in it, such as q, k and v. A
*tile* is a few neighbouring rows with one adapter. A sequence may use a weighted *mix* of adapters,
its *members*. Rows of A or B.T that are as long as the vocabulary are stored in *pieces*.
"""

from collections.abc import Callable

from torch import Tensor

from manylora.ops.batch import Batch
from manylora.ops.config import BackendConfig
from manylora.ops.cpu.by_row import by_row
from manylora.ops.cpu.kernels.arguments import RECORD_WORDS
from manylora.ops.cpu.kernels.lora import LORA_TILE_ROWS, add_lora
from manylora.ops.cpu.launch import KernelSet
from manylora.ops.cpu.work_lists import largest_mix, max_tiles
from manylora.ops.pool import DevicePool
from manylora.ops.reference.directory import DirectoryReader
from manylora.ops.reference.lora import ReferenceLora
from manylora.ops.types import Pending
from manylora.spec.model.shards import Site
from manylora.spec.pages import UNIT


class CpuLora(ReferenceLora):
    def __init__(
        self,
        config: BackendConfig,
        pool: DevicePool,
        directories: DirectoryReader,
        kernels: KernelSet,
    ) -> None:
        super().__init__(config, directories)
        self._pool = pool
        self._piece = config.layout.piece
        self._weights_per_unit = UNIT // config.layout.item_bytes
        self._kernel = kernels.get(add_lora, config.dtype)

    def project(
        self,
        x: Tensor,
        base: Callable[[Tensor], Tensor],
        site: Site,
        bias: Tensor | None,
        batch: Batch,
    ) -> Pending:
        y = base(x).float()
        if batch.key.has_mixes_or_extras:
            self._apply_replaced_rows(x, site, batch, y)
            for member in range(largest_mix(batch.spans)):  # each has its own list of tiles
                tiles = batch.work_lists["lora_tiles"][member * len(y) * RECORD_WORDS :]
                self._add_terms(x, y, site, batch, tiles)
            self._apply_gains_and_biases(y, site, batch)
        elif batch.key.has_adapters:
            self._add_terms(x, y, site, batch, batch.work_lists["lora_tiles"])
        if bias is not None:
            y.add_(bias)
        return Pending(y, site, batch)

    def _replaced_logits(self, x: Tensor, weights: Tensor) -> Tensor:
        """Multiply x by the rows of the LM head that an adapter replaces.

        torch chooses its GEMM by the number of rows, so a deterministic engine takes each alone.
        """
        if self._config.deterministic:
            return by_row(lambda row: row @ weights.T, x)
        return x @ weights.T

    def _add_terms(self, x: Tensor, y: Tensor, site: Site, batch: Batch, tiles: Tensor) -> None:
        """Add the LoRA terms of one list of tiles to y, in a task for each tile and slice."""
        bounds = site.bounds  # the output column at which each slice starts, and then the end
        slices = len(site.slices)
        is_embedding = site is self._sites.embedding
        self._kernel(
            max_tiles(batch, LORA_TILE_ROWS) * slices,
            y,
            None if is_embedding else x.float(),
            x if is_embedding else None,  # tokens
            self._pool.weights,
            self._pool.words,
            tiles,
            site.index,
            slices,
            len(site.inputs),
            bounds[-1],  # outputs
            bounds[1],  # first_width
            bounds[-1] - bounds[-2],  # later_width
            self._piece if is_embedding else 0,  # a_piece
            self._piece if site is self._sites.head else bounds[-1],  # b_piece
            self._weights_per_unit,
        )
