"""The Triton kernels. The modules one folder up allocate their outputs and launch them.

All kernels name things alike. Arguments in capitals are compile-time constants. M counts rows
(tokens), N outputs, K inputs and R LoRA ranks, and BLOCK_M and the like are a program's tile. An
optional pointer may be None, and the kernel is then compiled without the code that uses it.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any

from triton.runtime import KernelInterface


@cache
def jit_functions() -> tuple[Any, ...]:
    """Return every Triton function of this package: the kernels, and the helpers that they call.

    The backend counts their compiled variants, to report kernels that compile after the warm-up.
    """
    found = []
    for info in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{info.name}")
        for value in vars(module).values():
            if isinstance(value, KernelInterface) and value.fn.__module__ == module.__name__:
                found.append(value)
    return tuple(found)
