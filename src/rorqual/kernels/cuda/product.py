"""A product with tiled weights, described as the kernels take it. See `product.cuh`."""

import ctypes
import math
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.formats import Matrix
from rorqual.kernels.cuda.quantise_inputs import Quantised
from rorqual.kernels.cuda.rows import in_vectors
from rorqual.kernels.cuda.tiles import BITS, TILE_COLUMNS, tiled_shape


class Shape(NamedTuple):
    """The constants of `product.cuh`."""

    BITS: int
    COLUMNS: int
    GROUPS: int
    GROUP_TILES: int
    FIRST_TILES: int
    GATED: bool
    ACTIVE: int
    WIDE: bool
    SPARSE: bool
    QUANTISED: bool

    @property
    def across(self) -> int:
        return -(-self.COLUMNS // TILE_COLUMNS)


class Routing(NamedTuple):
    """Which expert each pair of token and choice goes to."""

    chosen: Tensor
    weights: Tensor
    batch: int = 0
    """If not zero, the pairs have been sorted into batches of this size."""
    pairs: Tensor | None = None
    batches: Tensor | None = None
    ready: Tensor | None = None
    """The flag of `sort_pairs.cu`."""
    partial: bool = False
    """Whether a choice may be -1. Its outputs are then not written."""
    places: Tensor | None = None
    """int64 [experts]: the address of each one's tiles, or 0 if its outputs are not to be written."""


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("first", "second", "x", "out", "pair_weights", "x_scales")),
        *((name, ctypes.c_int) for name in ("x_stride", "out_stride", "tokens")),
        ("limit", ctypes.c_float),
        ("places", ctypes.c_void_p),
    )


class Product(NamedTuple):
    shape: Shape
    arguments: Arguments
    x: Tensor
    routing: Routing | None


def product(
    x: Tensor | Quantised,
    matrices: tuple[Matrix, ...],
    out: Tensor,
    *,
    groups: int = 1,
    limit: float | None = None,
    routing: Routing | None = None,
    offsets: tuple[int, ...] = (),
) -> Product:
    """One that fills `out`, whose rows are padded to whole tiles. Given a `limit`, the matrices are a gate and an up.

    If `routing` has places, the matrices give only shapes, and their tiles lie at `offsets` from an expert's place.
    """
    first, gated = matrices[0], limit is not None
    x, scales = x if isinstance(x, Quantised) else (x, None)
    assert (scales is not None or in_vectors(x)) and x.shape[1] == groups * first.columns
    tiles = [tiled_shape(matrix)[1] for matrix in matrices]
    active = 0 if routing is None else routing.chosen.shape[1]
    group_tiles, wide = tiles[0] if gated else sum(tiles) // groups, out.dtype == torch.float32
    kinds = gated, active, wide, routing is not None and routing.partial, scales is not None
    shape = Shape(BITS[first.storage], first.columns, groups, group_tiles, tiles[0], *kinds)
    starts = offsets or [address(matrix.tiles) for matrix in matrices]
    pointers = starts[0], starts[-1], *map(address, (x, out, routing and routing.weights, scales))
    places = address(routing and routing.places)
    arguments = Arguments(*pointers, x.stride(0), out.stride(0), len(x), limit or math.inf, places)
    return Product(shape, arguments, x, routing)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
