"""Launch sizes, by rule from the shapes and the GPU. They were measured on an H100 or an H200.

M counts rows (tokens), N outputs, K inputs and R LoRA ranks. A *program* is Triton's word for a
thread block, and `stages` is the depth of a loop's software pipeline.

The kernel that reads a linear layer's output also *finishes* it, by adding the LoRA term and the
bias; `resolve` does only that. *Packed codes* are weights of 4 or 8 bits.

A `GraphKey` describes an engine step. Its rows may include *drafts*, the guessed tokens of
speculative decoding. In a GEMM, `steps` counts the iterations of the loop over K.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import next_power_of_2

from manylora.ops.batch import GraphKey
from manylora.ops.cuda.work_lists import PREFILL_TILES, TileKind
from manylora.spec.pages import ceil_div
from manylora.spec.plan import MAX_DRAFTS

# Steps of up to so many rows wait for latencies, not for memory. They all get the same sizes, so
# that a lone request's sums have one order with and without drafts.
_FEW_ROWS = 1 + MAX_DRAFTS


class TileSizes(NamedTuple):
    """For attention, and for the kernels that finish a linear layer's output."""

    block_m: int
    block_n: int
    warps: int
    stages: int = 1
    block_r: int = 16  # ranks in one step of a fused LoRA expand
    column_blocks: int = 1  # blocks of columns that one program takes
    max_registers: int | None = None  # of a thread, so that more programs fit a multiprocessor


class MatmulSizes(NamedTuple):
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int
    min_block_m: int = 8  # BLOCK_M is the power of two that holds all rows, within these bounds
    max_block_m: int = 64
    warp_splits: int = 1  # either 1, or `warps` if each warp takes its own part of `block_k`


class ExpertShape(NamedTuple):
    """One projection of a layer's routed experts."""

    experts: int
    top_k: int
    outputs: int  # of one expert
    inputs: int
    block_k: int  # that the weight's format fixes, or 0
    bits: int  # of a packed code, or 0


class ShrinkSizes(NamedTuple):
    block_k: int
    target_jobs: int  # K is split until about this many programs have work
    max_splits: int
    max_programs: int
    warps: int
    stages: int


class ExpandSizes(NamedTuple):
    block_n: int
    max_programs: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tuning:
    """Describes a GPU, and has a method that chooses the sizes of each kernel on it."""

    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may have
    item_bytes: int  # of the model's dtype
    has_pdl: bool  # programmatic dependent launch, from Hopper on
    has_fp8: bool = True  # from Ada on

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Tuning":
        if device.type != "cuda":  # Triton's interpreter
            return cls(4, 227 * 1024, dtype.itemsize, has_pdl=False)
        gpu = torch.cuda.get_device_properties(device)
        return cls(
            multiprocessors=gpu.multi_processor_count,
            shared_bytes=gpu.shared_memory_per_block_optin,  # type: ignore[attr-defined]
            item_bytes=dtype.itemsize,
            has_pdl=gpu.major >= 9,
            has_fp8=(gpu.major, gpu.minor) >= (8, 9),
        )

    @property
    def _deep_pipelines(self) -> bool:
        """Whether two programs with deep pipelines fit in a multiprocessor's shared memory."""
        return self.item_bytes == 2 and self.shared_bytes > 220 * 1024

    # GEMMs

    def matmul(self, rows: int, outputs: int, inputs: int) -> MatmulSizes | None:
        """For a dense weight. None leaves the GEMM to cuBLAS, which is faster with many rows.

        All programs should run at once, and together have 5 to 15 MB of loads under way.
        """
        if rows > 64 or not self._deep_pipelines:
            return None
        if rows > 16:
            block_n = 64
        elif outputs > 48 * self.multiprocessors:
            block_n = 32
        else:
            block_n = 16
        waves = ceil_div(outputs, block_n) / self.multiprocessors  # programs per multiprocessor
        split_k = max(min(round(1 / waves), inputs // 2048), 1)

        if rows > 16 and waves <= 1:
            return MatmulSizes(block_n, block_k=128, warps=4, stages=4, split_k=split_k)
        if rows > 16:
            stages = 3 if waves > 2 else 5
            return MatmulSizes(block_n, block_k=64, warps=4, stages=stages, split_k=split_k)
        if waves > 4:
            return MatmulSizes(block_n, block_k=128, warps=2, stages=3, split_k=1)
        if block_n == 32:
            stages = 4 if waves <= 2 else 3
            return MatmulSizes(block_n, block_k=256, warps=4, stages=stages, split_k=1)
        if waves <= 1 and inputs >= 2048:
            return MatmulSizes(block_n, 512, warps=4, stages=4, split_k=split_k, warp_splits=4)
        if waves <= 1.5 or inputs > 8192:
            return MatmulSizes(block_n, 256, warps=4, stages=5, split_k=split_k, warp_splits=4)
        return MatmulSizes(block_n, 128, warps=2, stages=5, split_k=1, warp_splits=2)

    def matmul_codes(
        self, rows: int, outputs: int, inputs: int, block_k: int
    ) -> MatmulSizes | None:
        """For packed codes, whose layout fixes `block_k`.

        None dequantizes the matrix for cuBLAS, which costs about as much as reading it in 16 bits.
        """
        if rows > 256:
            return None
        if rows <= _FEW_ROWS and self._deep_pipelines:
            return self._few_rows_of_codes(outputs, ceil_div(inputs, block_k), block_k)
        stages = 4 if rows <= 64 and self._deep_pipelines else 3
        if self._deep_pipelines and outputs >= 128 * self.multiprocessors:
            warps = 8 if rows > 64 else 4
            return MatmulSizes(128, block_k, warps, stages, split_k=1, max_block_m=256)

        max_block_m = 128 if self._deep_pipelines else 32
        split_k = 1
        if rows <= max_block_m:  # The kernel can split K only for a single block of rows.
            steps = ceil_div(inputs, block_k)
            most = self._split_k(ceil_div(outputs, 64), steps, waves=3 if rows <= 16 else 2)
            split_k = max(n for n in range(1, most + 1) if steps % n == 0)
        return MatmulSizes(64, block_k, 4, stages, split_k, max_block_m=max_block_m)

    def _few_rows_of_codes(self, outputs: int, steps: int, block_k: int) -> MatmulSizes:
        """A program waits for its own dequantization, so a multiprocessor needs several."""
        is_wide = outputs >= 128 * self.multiprocessors
        block_n = 128 if is_wide else 64
        blocks = ceil_div(outputs, block_n)
        split_k = self._split_k(blocks, steps, waves=3 if is_wide else 6)
        stages = 3 if blocks * split_k * block_n > 256 * self.multiprocessors else 5
        return MatmulSizes(block_n, block_k, 4, stages, split_k)

    def matmul_fp8(
        self, rows: int, outputs: int, inputs: int, weight_group: int, x_group: int
    ) -> MatmulSizes | None:
        """For FP8 on both sides. A group is the inputs that share a scale, or 0 for all of a row.

        None leaves the GEMM to `torch._scaled_mm`, which takes only one scale for each row.
        """
        block_k = math.gcd(weight_group, x_group, 128)
        if rows <= 64:
            split_k = self._split_k(ceil_div(outputs, 64), ceil_div(inputs, block_k), waves=2)
            stages = 5 if self._deep_pipelines else 3
            return MatmulSizes(64, block_k, 4, stages, split_k, min_block_m=16)
        scaled_by_row = not weight_group and not x_group
        aligned = outputs % 16 == 0 and inputs % 16 == 0
        is_hopper_or_later = self.has_pdl
        if scaled_by_row and aligned and is_hopper_or_later and self.item_bytes == 2:
            return None
        return MatmulSizes(128, block_k, 4, stages=3 if self._deep_pipelines else 2, split_k=1)

    def grouped_matmul(self, rows: int, shape: ExpertShape) -> MatmulSizes:
        if rows > _FEW_ROWS or not self._deep_pipelines:
            return self._unsplit_grouped_matmul(rows, shape)
        one_tile = {"min_block_m": _FEW_ROWS, "max_block_m": _FEW_ROWS}  # for each expert
        if shape.bits:
            blocks = shape.top_k * ceil_div(shape.outputs, 64)
            split_k = self._split_k(blocks, ceil_div(shape.inputs, shape.block_k), waves=10)
            return MatmulSizes(64, shape.block_k, 4, stages=4, split_k=min(split_k, 4), **one_tile)
        if not shape.block_k and shape.inputs >= 2048:
            return MatmulSizes(32, 256, warps=4, stages=5, split_k=1, warp_splits=4, **one_tile)
        return self._unsplit_grouped_matmul(rows, shape)

    def _unsplit_grouped_matmul(self, rows: int, shape: ExpertShape) -> MatmulSizes:
        """The host cannot know how many rows each expert gets, so this goes by an even share."""
        pairs_per_expert = rows * shape.top_k / shape.experts
        fixed_block_k = shape.block_k
        if shape.bits and pairs_per_expert >= 256 and self._deep_pipelines:
            # A tile dequantizes its weights once for all its rows.
            return MatmulSizes(64, fixed_block_k, 4, 3, 1, min_block_m=128, max_block_m=128)
        if not self._deep_pipelines:
            max_block_m = 32
        elif fixed_block_k:
            max_block_m = 64
        else:
            max_block_m = 128
        # Half as many rows again as the average, so that most experts need a single tile.
        block_m = next_power_of_2(math.ceil(1.5 * pairs_per_expert))
        block_m = min(max(block_m, 16), max_block_m)
        if block_m > 32:
            block_n = 128
            block_k = fixed_block_k or 64
            warps = 8 if block_m > 64 else 4
            stages = 3 if fixed_block_k or block_m > 64 else 4
        else:
            block_n = 64
            block_k = fixed_block_k or 256 // self.item_bytes
            warps = 4
            stages = 4 if self._deep_pipelines else 2
        return MatmulSizes(block_n, block_k, warps, stages, 1, block_m, block_m)

    def overlaps_experts(self, key: GraphKey) -> bool:
        """Whether routed experts run beside the shared one. In a large step each fills the GPU."""
        return key.rows <= _FEW_ROWS

    def _split_k(self, blocks: int, steps: int, waves: int) -> int:
        """Split so that a multiprocessor gets about `waves` programs, of at least 4 steps each."""
        wanted = round(waves * self.multiprocessors / blocks)
        return max(min(wanted, steps // 4, 8), 1)

    # LoRA

    def starts_early(self, key: GraphKey) -> bool:
        """Whether the expand and attention each start together with the kernel before them."""
        return self.has_pdl and key.rows <= _FEW_ROWS

    def shrink(self, key: GraphKey, kind: TileKind) -> ShrinkSizes:
        if kind is PREFILL_TILES:
            return ShrinkSizes(
                block_k=128 // self.item_bytes,
                target_jobs=self.multiprocessors,
                max_splits=8,
                max_programs=2 * self.multiprocessors,
                warps=4,
                stages=6,
            )
        if key.rows <= 16:
            waves = 3
        elif key.rows <= 128:
            waves = 2
        else:
            waves = 4
        return ShrinkSizes(
            block_k=512 // self.item_bytes,
            target_jobs=waves * self.multiprocessors,
            max_splits=16,
            max_programs=(4 if key.rows <= 128 else 8) * self.multiprocessors,
            warps=2,
            stages=3,
        )

    def expand(self, key: GraphKey) -> ExpandSizes:
        block_n, warps = (128, 2) if key.rows <= 16 else (256, 4)
        return ExpandSizes(block_n, max_programs=32 * self.multiprocessors, warps=warps, stages=2)

    # The kernels that finish a linear layer's output. In a step with both adapters and prefill they
    # do the LoRA expand, a GEMM, for which they need blocks of many rows.

    def gate_mul(self, key: GraphKey) -> TileSizes:
        """For an MLP's activation, `act(gate) * up` or `relu(up) ** 2`."""
        if key.has_adapters and key.has_prefill:
            # Several blocks of columns enable the kernel's fast path. That is for rows with one
            # adapter each (no *mix*), which has only A and B (no *extras*, such as DoRA's gains).
            if key.rows >= 512 and self._deep_pipelines and not key.has_mixes_or_extras:
                return TileSizes(64, 64, warps=8, stages=3, block_r=32, column_blocks=8)
            return TileSizes(32, 64, warps=4, block_r=32)
        if key.rows > 2**15:  # Experts have more rows than a grid's second dimension can count.
            return TileSizes(32, 128, warps=4)
        return TileSizes(1, 1024, warps=4)

    def resolve(self, key: GraphKey) -> TileSizes:
        if key.has_adapters and key.has_prefill:
            return TileSizes(64, 64, warps=4, block_r=64)
        return TileSizes(1, 1024, warps=4)

    def rotate_store(self, key: GraphKey) -> TileSizes:
        """For the kernel that applies RoPE and writes keys and values to the cache.

        A program's columns are one head, so `block_n` is not used.
        """
        if key.has_adapters and key.has_prefill:
            return TileSizes(64, 0, warps=8)
        if key.rows > 16:
            return TileSizes(16, 0, warps=4)
        return TileSizes(4, 0, warps=1)

    def whole_row(self, width: int) -> TileSizes:
        """For a program that holds one whole row, as a norm and activation quantization need."""
        block_n = next_power_of_2(width)
        max_warps = 32 if block_n >= 2**15 else 16
        return TileSizes(1, block_n, warps=min(max(block_n // 512, 1), max_warps))

    # Attention. `group_size` is the query heads of one program, and `dim` is a value's.

    def decode_attention(
        self, key: GraphKey, programs: int, group_size: int, dim: int, kv_bytes: int
    ) -> TileSizes:
        """`programs` is the grid's size, and `kv_bytes` that of a number in the KV cache."""
        block_m = max(16, next_power_of_2(group_size))
        if not self._deep_pipelines or block_m > 16:
            return self._attention_that_fits(block_m, dim)
        if dim > 256:
            return TileSizes(16, 32, warps=4, stages=2)
        # The number of warps decides the order of sums, which drafts must not change. The grid of a
        # step with drafts has many spare programs, so it never counts as one that fills the GPU.
        fills_gpu = programs >= 8 * self.multiprocessors and not key.has_drafts
        # A single warp never waits for another. In a small step, two convert FP8 sooner.
        warps = 2 if dim > 128 or (kv_bytes == 1 and not fills_gpu) else 1
        # Many programs hide each other's loads, and a lone row's have few keys to load ahead.
        stages = 2 if fills_gpu or (key.rows == 1 and warps == 1) else 3
        return TileSizes(16, 32, warps, stages)

    def prefill_attention(self, group_size: int, dim: int, kv_bytes: int) -> TileSizes:
        # Larger tiles are no faster for narrow heads, and spill registers while they convert FP8.
        if not self._deep_pipelines or dim <= 64 or kv_bytes == 1 or group_size > 64:
            return self.small_attention(group_size, dim)
        if dim > 256:
            return TileSizes(64, 32, warps=8, stages=2)
        if dim > 128:
            return TileSizes(128, 32, warps=8, stages=3)
        # Two programs fit a multiprocessor, so one's softmax runs during the other's products.
        return TileSizes(128, 64, warps=8, stages=2, max_registers=128)

    def small_attention(self, group_size: int, dim: int) -> TileSizes:
        """Tiles of a few tokens, which fit any GPU. Rows that share a prefix always take these."""
        block_m = 64 if dim * self.item_bytes <= 256 else 32
        if dim > 256 and not self._deep_pipelines:
            block_m = 16
        return self._attention_that_fits(max(block_m, next_power_of_2(group_size)), dim)

    def extra_decode_tiles(self, head_groups: int) -> int:
        """Return how many tiles the splitting of long contexts may add: enough to fill the GPU.

        A tile takes one program for each of the `head_groups` groups of query heads.
        """
        return max(2 * self.multiprocessors // head_groups, 2)

    def _attention_that_fits(self, block_m: int, dim: int) -> TileSizes:
        """Sizes that fit any GPU's shared memory, for heads of up to 512, as MLA's is."""
        if dim <= 256:
            return TileSizes(block_m, self._key_block(dim, queries=block_m), warps=4, stages=3)
        block_n = 32 if self._deep_pipelines else 16
        return TileSizes(block_m, block_n, warps=8, stages=2 if self.item_bytes == 2 else 1)

    def _key_block(self, dim: int, queries: int) -> int:
        """Return the longest block of keys, from 16 to 64, of which three stages fit shared memory.

        The program keeps `queries` query vectors there too.
        """
        vectors = self.shared_bytes // (next_power_of_2(dim) * self.item_bytes) - queries
        keys = vectors // (2 * 3)  # each stage holds keys and values
        rounded_down = next_power_of_2(keys + 1) // 2
        return max(min(rounded_down, 64), 16)

    # Recurrent layers. These sizes follow from registers and shared memory.
    # The `delta` kernels run gated delta nets and Mamba-2, whose state is a matrix for each head.

    def delta_head_block(self, dim: int) -> int:
        """Round a head's key or value dimensions up to the size of a block.

        On Hopper, Triton 3.6 miscompiles some chains of 16-bit products that are only 32 wide.
        They then read outside of shared memory, or silently give wrong results. Both were seen on
        an H200.
        """
        return max(next_power_of_2(dim), 64 if self.item_bytes == 2 else 16)

    def delta_step_warps(self, matrix_words: int) -> int:
        """Return enough warps for each thread to hold 32 values of a head's state, from 1 to 8."""
        return min(max(matrix_words // (32 * 32), 1), 8)

    def delta_prefill(self) -> TileSizes:
        """`block_m` is the tokens in a tile, and `block_n` the matrix's columns in one program."""
        if self.item_bytes == 4:  # Exact float32 products have no tensor cores.
            return TileSizes(16, 32, warps=4)
        return TileSizes(64, 64, warps=4, stages=2 if self._deep_pipelines else 1)
