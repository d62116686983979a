"""Launching a product with tiled weights: `gemv.cu` for a few tokens and `gemm.cuh` for more. See `product.cuh`."""

import ctypes
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.formats import Matrix
from rorqual.kernels.cuda import Target, kernel, multiprocessors, scratch, target
from rorqual.kernels.cuda.tiles import BITS, TILE_BYTES, TILE_COLUMNS, tiled_shape

IN_FLIGHT_BYTES = 88 * 1024
"""The buffers of `gemv` on one multiprocessor. They leave room for the next kernel's."""
BATCHES = (16, 32, 64, 128)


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
    ALONGSIDE: bool
    SPARSE: bool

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
    partial: bool = False
    """Whether a choice may be -1. Its outputs are then not written."""
    places: Tensor | None = None
    """int64 [experts]: the address of each one's tiles, or 0 if its outputs are not to be written."""
    alongside: bool = True
    """Whether the product runs alongside the kernel launched just before it, and so must not depend on that one."""


class _Product(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("first", "second", "x", "out", "pair_weights")),
        *((name, ctypes.c_int) for name in ("x_stride", "out_stride", "tokens")),
        ("limit", ctypes.c_float),
        ("places", ctypes.c_void_p),
    )


class _Plan(ctypes.Structure):
    _fields_ = (("pairs", ctypes.c_void_p), ("batches", ctypes.c_void_p))


def multiply(
    x: Tensor,
    matrices: tuple[Matrix, ...],
    out: Tensor,
    *,
    groups: int = 1,
    limit: float | None = None,
    routing: Routing | None = None,
    offsets: tuple[int, ...] = (),
    invariant: bool = False,
) -> None:
    """Fill `out`, whose rows are padded to whole tiles. Given a `limit`, the two matrices are a SwiGLU's gate and up.

    If `routing` has places, the matrices give only shapes, and their tiles lie at `offsets` from an expert's place.

    If `invariant`, each sum is one chain along its row, in a `gemm` without splits. The size of a job can't change it.
    Sorted pairs are always summed in that way.
    """
    first, gated = matrices[0], limit is not None
    assert (
        x.dtype == torch.bfloat16 and x.stride(1) == 1 and x.stride(0) % 8 == 0 and x.shape[1] == groups * first.columns
    )
    tiles = [tiled_shape(matrix)[1] for matrix in matrices]
    active = 0 if routing is None else routing.chosen.shape[1]
    group_tiles, wide = tiles[0] if gated else sum(tiles) // groups, out.dtype == torch.float32
    alongside, sparse = (False, False) if routing is None else (routing.alongside, routing.partial)
    shape = Shape(
        BITS[first.storage], first.columns, groups, group_tiles, tiles[0], gated, active, wide, alongside, sparse
    )
    starts = offsets or [_address(matrix.tiles) for matrix in matrices]
    pointers = starts[0], starts[-1], *map(_address, (x, out, routing and routing.weights))
    places = _address(routing and routing.places)
    product = _Product(*pointers, x.stride(0), out.stride(0), len(x), limit or math.inf, places)
    if routing is None and not invariant and len(x) <= few_tokens(first.columns, x.device):
        _gemv(shape, product, 1, len(x), x)
    elif routing is None:
        batch = batch_size(len(x), first, gated, x.device)
        _gemm(shape, product, _Plan(), batch, -(-len(x) // batch), x, invariant)
    elif routing.batches is None:
        _gemv(shape, product, routing.chosen.numel(), 1, routing.chosen)
    else:
        plan = _Plan(_address(routing.pairs), _address(routing.batches))
        _gemm(shape, product, plan, routing.batch, len(routing.batches) - 1, x, invariant)


def few_tokens(columns: int, device: torch.device) -> int:
    """Up to this many, each block of `gemv` can afford its own copy of the inputs."""
    card = target(device)
    return min(8 if columns <= 1024 else 4, (card.shared_bytes - _in_flight_bytes(card)) // _input_bytes(columns))


def batch_size(columns: float, matrix: Matrix, gated: bool, device: torch.device) -> int:
    """The width of a job for about this many columns. Two stages must fit in shared memory."""
    room = target(device).shared_bytes // 2
    fitting = [size for size in BATCHES if _stage_bytes(BITS[matrix.storage], size, 1 + gated) <= room]
    return next((size for size in fitting if columns <= size), fitting[-1])


def _in_flight_bytes(card: Target) -> int:
    return min(IN_FLIGHT_BYTES, card.shared_bytes // 2)


def _input_bytes(columns: int) -> int:
    return -(-columns // TILE_COLUMNS) * TILE_COLUMNS * 2 + 64


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _gemv(shape: Shape, product: _Product, pairs: int, tokens: int, chosen: Tensor) -> None:
    tuning = gemv_tuning(shape, multiprocessors(chosen.device), target(chosen.device))
    blocks = shape.GROUPS * -(-shape.GROUP_TILES // tuning["ROW_WARPS"])
    warps, inputs = tuning["ROW_WARPS"] * tuning["K_WARPS"], tokens * _input_bytes(shape.COLUMNS)
    threads, shared = 32 * warps, warps * tuning["DEPTH"] * (1 + shape.GATED) * TILE_BYTES[shape.BITS] + inputs
    kernel("gemv", "gemv", **shape._asdict(), **tuning)((blocks, pairs), threads, product, chosen, shared=shared)


@functools.cache
def gemv_tuning(shape: Shape, processors: int, card: Target) -> dict[str, int]:
    """Share each row among enough warps to keep the memory busy, and the buffers among the warps."""
    rows = shape.GROUPS * shape.GROUP_TILES * max(1, shape.ACTIVE)
    buffers = _in_flight_bytes(card) // ((1 + shape.GATED) * TILE_BYTES[shape.BITS])
    divisors = [warps for warps in range(1, min(10, buffers) + 1) if shape.across % warps == 0]
    k_warps = next((warps for warps in divisors if rows * warps >= 12 * processors), divisors[-1])
    fitting = processors * _in_flight_bytes(card) // (rows * k_warps * (1 + shape.GATED) * TILE_BYTES[shape.BITS])
    depth = min(shape.across // k_warps, max(2, fitting), buffers // max(4, k_warps))
    return {"K_WARPS": k_warps, "ROW_WARPS": max(1, 4 // k_warps), "DEPTH": depth}


def _gemm(shape: Shape, product: _Product, plan: _Plan, batch: int, batches: int, x: Tensor, invariant: bool) -> None:
    processors, card = multiprocessors(x.device), target(x.device)
    tuning = gemm_tuning(shape, batch, batches, processors, card)
    if invariant:
        tuning = tuning | {"SPLITS": 1}
    jobs = batches * _row_blocks(shape, tuning["TILES"]) * tuning["SPLITS"]
    partials = x.new_empty(jobs * 128 * tuning["TILES"] * batch if tuning["SPLITS"] > 1 else 0, dtype=torch.float32)
    shared = tuning["STAGES"] * _stage_bytes(shape.BITS, batch, tuning["TILES"])
    launch = kernel("gemm" if card.hopper else "portable_gemm", "gemm", **shape._asdict(), TOKENS=batch, **tuning)
    blocks, threads = (min(jobs, processors * tuning["RESIDENT"]), 384) if card.hopper else (jobs, 256)
    launch(blocks, threads, product, plan, partials, scratch.tickets(x.device, "splits"), shared=shared)


@functools.lru_cache(maxsize=4096)
def gemm_tuning(shape: Shape, batch: int, batches: int, processors: int, card: Target) -> dict[str, int]:
    """Tall jobs if they fit and there are enough of them; otherwise short ones, and then split ones."""
    fits = shape.BITS < 16 and 2 * _stage_bytes(shape.BITS, batch, 2) <= card.shared_bytes
    tiles = 2 if shape.GATED or (fits and batches * _row_blocks(shape, 2) >= processors * 0.9) else 1
    stage = _stage_bytes(shape.BITS, batch, tiles)
    room = 1 if shape.ACTIVE else processors // (batches * _row_blocks(shape, tiles))
    splits = max(split for split in (1, 2, 3, 4, 6, 8) if split == 1 or split <= min(room, shape.across // 2))
    half = card.shared_bytes // 2 - 1024
    if card.hopper:
        resident = 2 if batch * tiles <= 32 and 3 * stage <= half else 1
        stages = min(8, (card.shared_bytes // resident - 1024) // stage)
        return {"TILES": tiles, "STAGES": stages, "RESIDENT": resident, "SPLITS": splits, "BURST": 2}
    # A block waits at its start and at every step, so a second one is worth more than deeper buffers.
    resident = 2 if batch * tiles <= 64 and 2 * stage <= half else 1
    stages = min(4, (half if resident == 2 else card.shared_bytes) // stage)
    return {"TILES": tiles, "STAGES": stages, "RESIDENT": resident, "SPLITS": splits}


def _row_blocks(shape: Shape, tiles: int) -> int:
    return shape.GROUPS * -(-shape.GROUP_TILES // (8 if shape.GATED else 8 * tiles))


def _stage_bytes(bits: int, batch: int, tiles: int) -> int:
    """Inputs, weights and Hopper's two barriers."""
    return batch * TILE_COLUMNS * 2 + 8 * tiles * TILE_BYTES[bits] + 16
