"""The order in which the tuned products read a weight matrix. `tiles.cuh` describes it."""

import torch
from torch import Tensor

from rorqual.formats import Matrix, Storage
from rorqual.kernels.cuda import kernel

TILE_ROWS = 16
TILE_COLUMNS = 128
BITS = {Storage.FP4: 4, Storage.FP8: 8, Storage.BF16: 16}
TILE_BYTES = {4: 1024 + 64, 8: 2048 + 32, 16: 4096}
LARGEST_SCALE_BYTE = 160
"""Scales are folded into bf16 exponents, which leaves room for 2^33."""


def tiled_shape(matrix: Matrix) -> tuple[int, int, int, int]:
    """[matrices, tile rows, tile columns, bytes]. A matrix that does not fill its last tiles is padded with zeros."""
    rows, columns = -(-matrix.rows // TILE_ROWS), -(-matrix.columns // TILE_COLUMNS)
    return matrix.count or 1, rows, columns, TILE_BYTES[BITS[matrix.storage]]


def tile(matrix: Matrix, weight: Tensor, scale: Tensor | None, out: Tensor) -> None:
    """Rearrange one matrix, as a checkpoint stores it, into `out`: uint8 [tile rows, tile columns, bytes]."""
    assert weight.is_contiguous() and out.is_contiguous() and out.dtype == torch.uint8
    launch = kernel("tile", "tile", BITS=BITS[matrix.storage])
    launch(out.shape[0], 128, weight, scale, out, matrix.rows, matrix.columns)
