"""Compiles a function of one task, and runs its tasks on torch's own threads.

Numba's threads would be a second pool, whose idle members spin on the cores that torch's need.
Which thread takes a task changes no result, since no two tasks write the same memory.
"""

import ctypes
import hashlib
import inspect
import logging
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numba
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from manylora.ops import plain_sampling
from manylora.ops import types as op_types
from manylora.ops.cpu.tiles import PAIR
from manylora.ops.cpu.vectors import BFLOAT16, FLOAT16, I64, Builder, Value
from manylora.spec import pages

logger = logging.getLogger("manylora")

# A kernel's parameters are these, `int` or `float`. A pointer is given as a tensor, or None.
Floats: TypeAlias = Annotated[Any, torch.float32]
Words: TypeAlias = Annotated[Any, torch.int32]
Items: TypeAlias = Annotated[Any, None]  # of the type that the kernel is compiled for

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int32: types.int32,
    torch.uint32: PAIR,
}


class Kernel:
    def __init__(self, task: Callable[..., None], item: torch.dtype, threads: bool = True) -> None:
        self._begin, self._grain = ctypes.c_int64(0), ctypes.c_int64(1 if threads else 2**62)
        kinds = [p.annotation for p in inspect.signature(task).parameters.values()][1:]
        self._pointers = {
            i: kind.__metadata__[0] or item
            for i, kind in enumerate(kinds)
            if kind not in (int, float)
        }
        fields = [types.float64 if kind is float else types.int64 for kind in kinds]
        for i, dtype in self._pointers.items():
            fields[i] = types.CPointer(_ELEMENTS[dtype])
        self._layout = struct.Struct(
            "qq" + "".join("d" if kind is float else "q" for kind in kinds)
        )
        self._record = ctypes.c_char * self._layout.size
        self._worker = _compile(task, tuple(fields), str(item))
        self._address = ctypes.c_void_p(self._worker.address)
        # Part of torch's stable C interface: (begin, end, grain, function, its last argument).
        # Declaring their types would double the cost of a call.
        self._parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for

    def __call__(self, tasks: int, *args: Tensor | float | None) -> None:
        values: list[Any] = list(args)
        for i, dtype in self._pointers.items():
            if (tensor := values[i]) is None:
                values[i] = 0
            elif tensor.dtype is dtype and tensor.is_contiguous():
                values[i] = tensor.data_ptr()
            else:
                raise TypeError(f"argument {i} of a kernel must be a contiguous tensor of {dtype}.")
        record = self._record()
        self._layout.pack_into(record, 0, 0, tasks, *values)
        if self._parallel_for(
            self._begin, ctypes.c_int64(tasks), self._grain, self._address, record
        ):
            raise RuntimeError("torch could not run a kernel on its threads.")


@intrinsic
def _claim(_: Any, record: Value) -> Any:
    """Count up the record's first word."""

    def emit(_: Any, b: Builder, __: Any, args: list[Value]) -> Value:
        return b.atomic_rmw("add", b.bitcast(args[0], I64.as_pointer()), I64(1), "monotonic")

    return types.int64(record), emit


@cache
def _compile(task: Callable[..., None], fields: tuple[Value, ...], variant: str) -> Any:
    def worker(begin: int, end: int, record: Any) -> None:
        # Tasks are claimed and not dealt out, because cores differ in speed and in other load.
        _, tasks, args = record[0]
        index = _claim(record)
        while index < tasks:
            task(index, *args)
            index = _claim(record)

    # Numba names a cache entry after the function, and watches only the file that defines it.
    constants = (Path(inspect.getfile(module)) for module in (op_types, pages, plain_sampling))
    sources = [*sorted(Path(__file__).parent.glob("*.py")), *constants]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    worker.__qualname__ = f"{task.__name__}_{variant.removeprefix('torch.')}_{digest[:12]}"
    record = types.CPointer(types.Tuple([types.int64, types.int64, types.Tuple(fields)]))
    signature = types.void(types.int64, types.int64, record)
    try:
        return numba.cfunc(signature, cache=True, _nrt=False)(worker)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
    logger.warning("no folder can hold the kernel %s; set NUMBA_CACHE_DIR", task.__name__)
    return numba.cfunc(signature, _nrt=False)(worker)
