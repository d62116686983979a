"""Products, and the choice of the library that makes each."""

import numpy as np
import torch
from torch import Tensor

from rorqual.formats import Matrix
from rorqual.kernels import linear as twins
from rorqual.kernels.cpu.arrays import Floats, array, tensor

SERIAL_TERMS = 1 << 18
"""OpenBLAS makes a product of this many multiplications on the calling thread."""
SHARED_TERMS = 1 << 22
"""A product of more is worth waking other threads for."""
FEW_TOKENS = 8
"""Up to this many are quicker one by one, because a matrix product first rearranges the weights."""


def floats(matrix: Matrix) -> Floats | None:
    """A view of the weights, unless they are packed or the model has been moved or cast."""
    weight = matrix.weight
    return array(weight) if weight.dtype is torch.float32 and weight.is_cpu else None


def product(x: Floats, weight: Floats) -> Floats:
    """[tokens, columns] and [rows, columns] to [tokens, rows]."""
    tokens, size = len(x), weight.size
    if tokens == 1 and size <= SERIAL_TERMS:
        return x.dot(weight.T)
    if tokens > FEW_TOKENS or tokens * size > SHARED_TERMS:
        return matmul(x, weight.T)
    rows = max(1, SERIAL_TERMS // weight.shape[1])
    pieces: list[Floats] = [x[:, None] @ weight[first : first + rows].T for first in range(0, len(weight), rows)]
    return (pieces[0] if len(pieces) == 1 else np.concatenate(pieces, 2))[:, 0]


def matmul(a: Floats, b: Floats) -> Floats:
    """`a @ b`, for matrices or stacks of them, where `a` has few rows."""
    if a.shape[-2] * b.shape[-2] * b.shape[-1] <= SERIAL_TERMS:
        return (b.swapaxes(-1, -2) @ a.swapaxes(-1, -2)).swapaxes(-1, -2).copy()  # Quicker with the long side first.
    return (torch.from_numpy(a) @ torch.from_numpy(b)).numpy()


def linear(x: Tensor, *matrices: Matrix, wide: bool = False) -> Tensor:
    products = []
    for matrix in matrices:
        if (weight := floats(matrix)) is None:
            return twins.linear(x, *matrices, wide=wide)
        products.append(product(array(x), weight))
    return tensor(products[0] if len(products) == 1 else np.concatenate(products, 1))


def grouped_linear(x: Tensor, matrix: Matrix) -> Tensor:
    if (weight := floats(matrix)) is None:
        return twins.grouped_linear(x, matrix)
    inputs = array(x)
    blocks = weight.reshape(inputs.shape[1], -1, matrix.columns)
    if len(inputs) == 1 and weight.size <= SERIAL_TERMS:
        return tensor((blocks @ inputs[0, :, :, None]).reshape(1, -1))
    return tensor(np.concatenate([product(inputs[:, i], blocks[i]) for i in range(len(blocks))], 1))
