"""Products with dense weight matrices."""

import torch
from torch import Tensor

from rorqual.formats import Q8, Matrix
from rorqual.formats.floats import widen


def product(x: Tensor, matrix: Matrix, expert: int | None = None) -> Tensor:
    """W·x in the dtype of `x`."""
    return torch.nn.functional.linear(Q8(x) if matrix.quantises_input else x, matrix.values(expert).to(x.dtype))


def linear(x: Tensor, *matrices: Matrix, wide: bool = False) -> Tensor:
    """[tokens, columns] to [tokens, rows]: the products with one or two matrices of one storage, side by side.

    With `wide` the result is not rounded from fp32.
    """
    products = [product(widen(x) if wide else x, matrix) for matrix in matrices]
    return products[0] if len(products) == 1 else torch.cat(products, -1)


def grouped_linear(x: Tensor, matrix: Matrix) -> Tensor:
    """[tokens, groups, columns] to [tokens, rows]. Each group has its own consecutive rows of the matrix."""
    blocks = matrix.values().to(x.dtype).unflatten(0, (x.shape[1], -1))
    return torch.einsum("tgc,grc->tgr", Q8(x) if matrix.quantises_input else x, blocks).flatten(1)
