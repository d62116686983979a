"""Tuned dense products."""

import torch
from torch import Tensor

from rorqual.formats import Matrix
from rorqual.kernels.cuda.product import multiply
from rorqual.kernels.cuda.tiles import TILE_ROWS


def linear(x: Tensor, *matrices: Matrix, wide: bool = False, invariant: bool = False) -> Tensor:
    assert len(matrices) == 1 or (len(matrices) == 2 and matrices[0].rows % TILE_ROWS == 0)
    rows = sum(matrix.rows for matrix in matrices)
    out = x.new_empty(len(x), -(-rows // TILE_ROWS) * TILE_ROWS, dtype=torch.float32 if wide else x.dtype)
    if len(x):
        multiply(x, matrices, out, invariant=invariant)
    return out if out.shape[1] == rows else out[:, :rows]


def grouped_linear(x: Tensor, matrix: Matrix, *, invariant: bool = False) -> Tensor:
    assert matrix.rows % (x.shape[1] * TILE_ROWS) == 0
    out = x.new_empty(len(x), matrix.rows)
    multiply(x.flatten(1), (matrix,), out, groups=x.shape[1], invariant=invariant)
    return out
