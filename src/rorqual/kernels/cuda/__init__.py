"""Kernels for Hopper in CUDA C++, compiled at run time. Importing this package needs no GPU and no CUDA library."""

from rorqual.kernels.cuda.compile import compile_kernel
from rorqual.kernels.cuda.launch import Kernel, kernel, launches, multiprocessors, supported

__all__ = ["Kernel", "compile_kernel", "kernel", "launches", "multiprocessors", "supported"]
