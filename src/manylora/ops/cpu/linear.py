"""GEMMs with the base weights on a CPU.

A weight is stored in one of two ways. Usually it is cut into *panels*, strips of a few outputs that
our kernel streams through once. On a processor with bfloat16 instructions, a bfloat16 weight stays
row-major, so that torch can multiply many rows with those instructions. torch cannot read panels,
and keeping both forms would double the model's size.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.ops.config import BackendConfig
from manylora.ops.cpu.kernels.matmul import ROW_MAJOR_TASK_OUTPUTS, matmul_panels, matmul_row_major
from manylora.ops.cpu.kernels.tiles import DOT_ROWS, PANEL, TILE_ROWS
from manylora.ops.cpu.kernels.vectors import LANES
from manylora.ops.cpu.launch import CpuKernel, KernelSet
from manylora.ops.cpu.memory import WeightArena, empty_floats
from manylora.ops.reference.linear import ReferenceLinear
from manylora.spec.pages import ceil_div

_FEW_ROWS = 8  # up to here a GEMM waits for memory, and bfloat16 instructions gain nothing
_AMX_TILE_INPUTS = 32
_TASK_X_ITEMS = 2**16  # of x in one task, which should stay in a core's own cache
_TASK_MULTIPLICATIONS = 2**22


def has_bfloat16_matmul() -> bool:
    """Return whether torch's GEMMs can use bfloat16 instructions. All CPUs with AMX have these."""
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


class CpuWeight(NamedTuple):
    data: Tensor  # panels, or if `row_major` [outputs, padded inputs]
    row_major: bool
    outputs: int
    inputs: int
    kernel: CpuKernel


class CpuLinear(ReferenceLinear):
    """Quantized weights are dequantized at load, as in the reference, and then packed as dense."""

    def __init__(self, config: BackendConfig, kernels: KernelSet) -> None:
        super().__init__(config)
        self._kernels = kernels
        # Only steps with many rows would take those instructions, which round in another way.
        may_use_them = config.dtype == torch.bfloat16 and not config.deterministic
        self._use_bfloat16_matmul = may_use_them and has_bfloat16_matmul()
        self._arena = WeightArena()

    def pack(self, matrix: Tensor, logits: bool = False) -> CpuWeight:
        # torch rounds its result to bfloat16. On the logits that alone errs twice as much as all
        # other rounding together, so the LM head always takes our kernel.
        row_major = self._use_bfloat16_matmul and not logits
        data = self._arena.copy_in(_pad_for_amx(matrix) if row_major else _to_panels(matrix))
        kernel = self._kernels.get(matmul_row_major if row_major else matmul_panels, data.dtype)
        outputs, inputs = matrix.shape
        return CpuWeight(data, row_major, outputs, inputs, kernel)

    def matmul(self, x: Tensor, weight: CpuWeight) -> Tensor:
        data, row_major, outputs, inputs, kernel = weight
        rows = x.shape[0]
        if not row_major:
            tasks, padded, height, width = _plan(rows, inputs, outputs, torch.get_num_threads())
            out = empty_floats(rows, padded)
            kernel(tasks, out, x.float(), data, rows, inputs, padded, data.shape[2], height, width)
        elif rows <= _FEW_ROWS:
            tasks = ceil_div(outputs, ROW_MAJOR_TASK_OUTPUTS)
            padded = ceil_div(outputs, DOT_ROWS) * DOT_ROWS
            out = empty_floats(rows, padded)
            kernel(tasks, out, _pad_for_amx(x.float()), data, rows, data.shape[1], outputs)
        else:
            return F.linear(_pad_for_amx(x.bfloat16()), data).float()
        return out if padded == outputs else out[:, :outputs].contiguous()


@lru_cache(maxsize=64)
def _plan(rows: int, inputs: int, outputs: int, threads: int) -> tuple[int, int, int, int]:
    """Divide a GEMM with panels into blocks of the result, one for each task.

    Returns the number of tasks, the outputs padded to whole panels, and a block's height and width.
    """
    max_height = max(_TASK_X_ITEMS // inputs, 8 * TILE_ROWS)
    row_blocks = ceil_div(rows, max_height)
    height = ceil_div(rows, row_blocks * TILE_ROWS) * TILE_ROWS
    panels = ceil_div(outputs, PANEL)
    # Short tasks are slow because each starts a new stream from memory, and long ones because they
    # end at different times. So a thread gets at least two, of bounded size.
    task_panels = min(
        ceil_div(panels, 2 * threads), ceil_div(_TASK_MULTIPLICATIONS, height * inputs * PANEL)
    )
    tasks = ceil_div(rows, height) * ceil_div(panels, task_panels)
    return tasks, panels * PANEL, height, task_panels * PANEL


def _to_panels(matrix: Tensor) -> Tensor:
    """Rearrange [outputs, inputs] as [panels, inputs, PANEL].

    If bfloat16 holds all values exactly, they are stored as `BFLOAT16_PAIR`s, at half the size.
    """
    narrow = matrix.bfloat16()
    is_exact = torch.equal(narrow.to(matrix.dtype), matrix)
    padded = F.pad(narrow if is_exact else matrix, (0, 0, 0, -len(matrix) % PANEL))
    if not is_exact:
        return padded.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()
    vectors = padded.unflatten(0, (-1, PANEL // (2 * LANES), 2, LANES))
    pairs = vectors.permute(0, 4, 1, 3, 2)  # [panels, inputs, vectors of pairs, LANES, 2]
    return pairs.contiguous().flatten(2).view(torch.uint32)


def _pad_for_amx(matrix: Tensor) -> Tensor:
    """Pad each row with zeros to whole AMX tiles.

    With AMX, torch fills a row's last tile from the next row and multiplies that by 0. Without the
    padding, one request's NaN or infinity would therefore reach another request.
    """
    missing = -matrix.shape[1] % _AMX_TILE_INPUTS
    return F.pad(matrix, (0, missing)) if missing else matrix
