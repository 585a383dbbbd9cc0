"""Compiles a kernel with Numba, and runs it on torch's own threads.

A kernel is a function whose first argument numbers a *task*, like a program id in Triton. A launch
runs all tasks. Which thread takes a task changes no result, since no two write the same memory.

Numba's threads would be a second pool, whose idle members spin on the cores that torch's need.
"""

import ctypes
import hashlib
import inspect
import logging
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from manylora.ops import sampling_params
from manylora.ops.cpu.kernels.tiles import BFLOAT16_PAIR
from manylora.ops.cpu.kernels.vectors import BFLOAT16, FLOAT16, I64, IRBuilder, Value
from manylora.spec import cache as cache_spec
from manylora.spec import pages

logger = logging.getLogger("manylora")

_NUMBA_TYPES = {
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int32: types.int32,
    torch.uint32: BFLOAT16_PAIR,
}


class CpuKernel:
    """A compiled kernel. Call it with the number of tasks, and then its other arguments.

    The function's annotations, from `kernels/arguments.py`, give the types of those arguments.
    """

    def __init__(
        self, function: Callable[..., None], item_dtype: torch.dtype, threaded: bool = True
    ) -> None:
        """`item_dtype` is the dtype of the arguments that are annotated as `Items`.

        Without `threaded`, the calling thread runs all tasks. That suits a model so small that its
        kernels end before a second thread has woken.
        """
        _, *parameters = inspect.signature(function).parameters.values()  # all but the task
        self._pointer_dtypes: dict[int, torch.dtype] = {}  # by the argument's position
        numba_types = []
        # A launch passes one C struct: the next task to claim, the number of tasks, the arguments.
        struct_format = "qq"
        for position, parameter in enumerate(parameters):
            if parameter.annotation is float:
                numba_types.append(types.float64)
                struct_format += "d"
            elif parameter.annotation is int:
                numba_types.append(types.int64)
                struct_format += "q"
            else:
                # A pointer's annotation carries its dtype, except for `Items`.
                dtype = parameter.annotation.__metadata__[0] or item_dtype
                self._pointer_dtypes[position] = dtype
                numba_types.append(types.CPointer(_NUMBA_TYPES[dtype]))
                struct_format += "q"
        self._struct = struct.Struct(struct_format)
        self._new_buffer = ctypes.c_char * self._struct.size

        self._worker = _compile(function, tuple(numba_types), str(item_dtype))
        self._worker_address = ctypes.c_void_p(self._worker.address)
        # This is part of torch's stable C interface, and takes (begin, end, grain size, function,
        # the function's last argument). Declaring those types would double the cost of a call.
        self._parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
        self._begin = ctypes.c_int64(0)
        # torch does not split a range that is shorter than the grain size.
        self._grain_size = ctypes.c_int64(1 if threaded else 2**62)

    def __call__(self, tasks: int, *args: Tensor | float | None) -> None:
        values: list[Any] = list(args)
        for position, dtype in self._pointer_dtypes.items():
            tensor = values[position]
            if tensor is None:
                values[position] = 0
            elif tensor.dtype is dtype and tensor.is_contiguous():
                values[position] = tensor.data_ptr()
            else:
                raise TypeError(
                    f"argument {position} of a kernel must be a contiguous tensor of {dtype}."
                )
        launch = self._new_buffer()
        self._struct.pack_into(launch, 0, 0, tasks, *values)
        end = ctypes.c_int64(tasks)
        if self._parallel_for(self._begin, end, self._grain_size, self._worker_address, launch):
            raise RuntimeError("torch could not run a kernel on its threads.")


class KernelSet:
    """The kernels that one back end has compiled."""

    def __init__(self, threaded: bool) -> None:
        self._threaded = threaded
        self._kernels: dict[tuple[Callable[..., None], torch.dtype], CpuKernel] = {}

    def __len__(self) -> int:
        return len(self._kernels)

    def get(
        self, function: Callable[..., None], item_dtype: torch.dtype = torch.float32
    ) -> CpuKernel:
        """Return the kernel, and compile it if this is its first use."""
        if (function, item_dtype) not in self._kernels:
            self._kernels[function, item_dtype] = CpuKernel(function, item_dtype, self._threaded)
        return self._kernels[function, item_dtype]


@intrinsic
def _claim_task(_: Any, launch: Value) -> Any:
    """Atomically add 1 to the launch's first word, and return what it held."""

    def emit(_: Any, b: IRBuilder, __: Any, args: list[Value]) -> Value:
        return b.atomic_rmw("add", b.bitcast(args[0], I64.as_pointer()), I64(1), "monotonic")

    return types.int64(launch), emit


@cache
def _compile(function: Callable[..., None], argument_types: tuple[Value, ...], dtype: str) -> Any:
    """Compile the C function that each of torch's threads runs, or load it from Numba's cache."""

    def worker(begin: int, end: int, launch: Any) -> None:
        # The range that torch deals out is ignored. Threads claim tasks one by one, because cores
        # differ in speed and in their other load.
        _, tasks, args = launch[0]
        task = _claim_task(launch)
        while task < tasks:
            function(task, *args)
            task = _claim_task(launch)

    # Numba names a cache entry after the function, and watches only the file that defines it. So
    # the name must tell the kernel, and change with every other file that it is compiled from.
    worker.__qualname__ = f"{function.__name__}_{dtype.removeprefix('torch.')}_{_source_digest()}"
    launch_type = types.Tuple([types.int64, types.int64, types.Tuple(argument_types)])
    signature = types.void(types.int64, types.int64, types.CPointer(launch_type))
    try:
        return numba.cfunc(signature, cache=True, _nrt=False)(worker)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
    logger.warning("no folder can hold the kernel %s; set NUMBA_CACHE_DIR", function.__name__)
    return numba.cfunc(signature, _nrt=False)(worker)


def _source_digest() -> str:
    """Hash the kernels' files, and the modules from which they take constants."""
    paths = sorted((Path(__file__).parent / "kernels").glob("*.py"))
    paths += [Path(inspect.getfile(module)) for module in (sampling_params, pages, cache_spec)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
