"""Makes plain torch give each row the same bits whatever the other rows are, for `--deterministic`.

Our own CPU kernels do so anyway. torch does not: it chooses a GEMM by the number of rows, and
computes the last few elements of a sigmoid by another formula than the rest.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def by_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function` to each row alone. Rows are copied, so that all are aligned alike."""
    return torch.cat([function(row.clone()) for row in x.split(1)])
