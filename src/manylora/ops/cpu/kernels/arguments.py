"""The annotations of kernels' parameters, from which `CpuKernel` derives their C types.

A parameter is an `int`, a `float` or one of these pointers, which is passed as a tensor or None.
"""

from typing import Annotated, Any, TypeAlias

import torch

Floats: TypeAlias = Annotated[Any, torch.float32]
Words: TypeAlias = Annotated[Any, torch.int32]
Items: TypeAlias = Annotated[Any, None]  # of the dtype that the kernel is compiled for

RECORD_WORDS = 4  # of each record in a work list
