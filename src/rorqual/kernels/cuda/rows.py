"""Rows of bf16 that kernels read in vectors of 8 channels, which is 16 bytes."""

import torch
from torch import Tensor

VECTOR = 8
WARP = 32
ROW_THREADS = 320


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def in_vectors(x: Tensor) -> bool:
    """Whether `x` is bf16, and each of its rows is contiguous and starts on a vector's boundary."""
    *outer, inner = (stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
    aligned = x.data_ptr() % 16 == 0 and all(stride % VECTOR == 0 for stride in outer)
    return x.dtype == torch.bfloat16 and inner <= 1 and aligned


def plain_integers(*tensors: Tensor) -> bool:
    return all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in tensors)


def row_threads(width: int) -> int:
    """The size of a block that holds one row in its registers, as evenly as whole warps can."""
    assert width % VECTOR == 0
    vectors = width // VECTOR
    return round_up(ceil_div(vectors, ceil_div(vectors, ROW_THREADS)), WARP)
