"""What Numba lacks: raw pointers, atomics, calls to C, and a disk cache that notices a change in any of our files."""

import hashlib
import logging
import platform
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rorqual.kernels.cuda.compile import cache_directory

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_I64 = ir.IntType(64)
_MONOTONIC = time.CLOCK_MONOTONIC
_compiling = threading.Lock()

log = logging.getLogger(__name__)


def compiled(function: Function) -> Function:
    """A function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def entry(function: Function, *examples: Any) -> Function:
    """`function` compiled for arguments like these, or read from the cache. It runs without the GIL."""
    signature = tuple(numba.typeof(example) for example in examples)
    # Numba's key covers the CPU and the entry's own file, but not the files of the functions that it calls.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    directory = cache_directory() / "kernels" / f"host-{hashlib.sha256(sources).hexdigest()[:32]}"
    with _compiling:
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
        try:
            return numba.njit(signature, cache=True, **_OPTIONS)(function)
        except Exception as error:  # A damaged cache can raise anything. Any other fault comes again below.
            log.warning("Can't use the cache in %s (%r). Delete it, or set XDG_CACHE_HOME.", directory, error)
            return numba.njit(signature, **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = usual


def _intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(define)


@_intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """An address as something to index."""
    result = types.CPointer(dtype.instance_type)

    def write(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, dtype), write


@_intrinsic
def float_of(_: Any, bits: Any) -> Any:
    return types.float32(types.uint32), lambda _, builder, __, values: builder.bitcast(values[0], ir.FloatType())


@_intrinsic
def bits_of(_: Any, value: Any) -> Any:
    return types.uint32(types.float32), lambda _, builder, __, values: builder.bitcast(values[0], ir.IntType(32))


@_intrinsic
def atomic_load(_: Any, address: Any) -> Any:
    def write(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], _I64.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), write


def _atomic(operation: str) -> Callable[[int, int], int]:
    """Changes the int64 at an address, and returns what it was."""

    def write(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.atomic_rmw(operation, builder.inttoptr(values[0], _I64.as_pointer()), values[1], "seq_cst")

    return _intrinsic(lambda _, address, value: (types.int64(types.int64, types.int64), write))


atomic_add, atomic_swap = _atomic("add"), _atomic("xchg")


@_intrinsic
def atomic_replace(_: Any, address: Any, old: Any, new: Any) -> Any:
    """Whether the int64 at `address` was `old`, in which case it is now `new`."""

    def write(_: Any, builder: Any, __: Any, values: Any) -> Any:
        place = builder.inttoptr(values[0], _I64.as_pointer())
        return builder.extract_value(builder.cmpxchg(place, values[1], values[2], "seq_cst", "seq_cst"), 1)

    return types.boolean(types.int64, types.int64, types.int64), write


@_intrinsic
def pause(_: Any) -> Any:
    """Tells the core that this thread is spinning."""

    def write(context: Any, builder: Any, *_: Any) -> Any:
        if platform.machine() == "x86_64":
            signature = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.sse2.pause"), [])
        return context.get_dummy_value()

    return types.void(), write


@_intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Calls the function at `address` with a tuple of int64."""

    def write(context: Any, builder: Any, _: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [_I64] * len(arguments)).as_pointer())
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), write


def _external(name: str, result: Any, *arguments: Any) -> Callable[..., int]:
    return types.ExternalFunction(name, result(*arguments))


clock_gettime = _external("clock_gettime", types.int32, types.int32, types.int64)
sched_yield = _external("sched_yield", types.int32)
usleep = _external("usleep", types.int32, types.uint32)
# Python's own locks need no GIL, and any thread may release one.
allocate_lock = _external("PyThread_allocate_lock", types.int64)
acquire_lock = _external("PyThread_acquire_lock", types.int32, types.int64, types.int32)
release_lock = _external("PyThread_release_lock", types.void, types.int64)
free_lock = _external("PyThread_free_lock", types.void, types.int64)


@compiled
def now(scratch: int) -> int:
    """In nanoseconds. It overwrites the 16 bytes at that address."""
    clock_gettime(_MONOTONIC, scratch)
    clock = pointer(scratch, np.int64)
    return clock[0] * 1_000_000_000 + clock[1]
