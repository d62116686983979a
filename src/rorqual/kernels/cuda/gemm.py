"""Launching a product for many tokens. See `gemm.cuh`."""

import ctypes
import functools
from typing import NamedTuple

import torch

from rorqual.kernels.cuda import Target, kernel, multiprocessors, scratch, target
from rorqual.kernels.cuda.product import Product, Shape, address
from rorqual.kernels.cuda.tiles import TILE_BYTES, TILE_COLUMNS

BATCHES = (16, 32, 64, 128)
CLAIM_BYTES, SHORT_KERNEL_BYTES = 48, 16 * 1024
ENOUGH_SPLITS = 4
STREAMED_TOKENS = 32
"""With more, gated products were measured to be quicker if their weights stay in L2 as long as anything else."""


class Tuning(NamedTuple):
    """The constants of `gemm.cuh` and `gemm.cu`."""

    TILES: int
    STAGES: int
    RESIDENT: int
    """A block takes only the registers that would let this many share a multiprocessor."""
    SPLITS: int
    REACH: int = 1
    STAGGERED: bool = False
    ONCE: bool = False
    """Whether weights are the first to leave L2."""
    CLAIMS: bool = False
    """Whether blocks take the next free job, and not a fixed share."""


class _Plan(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("pairs", "batches", "ready"))


def gemm(product: Product, *, invariant: bool = False, alongside: bool = False) -> None:
    """If `invariant`, each sum is one chain along its row, whatever the size of a job. Sorted pairs always are.

    If `alongside`, it runs with the kernel launched just before it, and so must not depend on that one.
    """
    shape, arguments, x, routing = product
    processors, card = multiprocessors(x.device), target(x.device)
    share = processors // 2 if alongside else processors
    if routing is None:
        batch = _narrowed(batch_size(len(x), shape.BITS, shape.GATED, x.device), len(x), shape, share)
        plan, batches = _Plan(), -(-len(x) // batch)
    else:
        assert routing.batches is not None
        batch, batches = routing.batch, len(routing.batches) - 1
        plan = _Plan(address(routing.pairs), address(routing.batches), address(routing.ready))
    tuning = tune(shape, batch, batches, share, card)
    if invariant:
        tuning = tuning._replace(SPLITS=1)
    if shape.GATED and len(x) > STREAMED_TOKENS:
        tuning = tuning._replace(ONCE=False)
    jobs = batches * _row_blocks(shape, tuning.TILES) * tuning.SPLITS
    floats = jobs * 128 * tuning.TILES * batch if tuning.SPLITS > 1 else 0
    purpose = "claims" if tuning.CLAIMS else "splits alongside" if alongside else "splits"
    if alongside and floats:  # The allocator may hand out what the kernels beside it are still reading.
        partials = scratch.reserved(x.device, purpose, 1 << (floats - 1).bit_length())
    else:
        partials = x.new_empty(floats, dtype=torch.float32)
    file = "gemm" if card.hopper else "portable_gemm"
    launch = kernel(file, "gemm", **shape._asdict(), ALONGSIDE=alongside, TOKENS=batch, **tuning._asdict())
    blocks, threads = (min(jobs, processors), 384) if card.hopper else (jobs, 256)
    shared = tuning.STAGES * _stage_bytes(shape.BITS, batch, tuning.TILES, tuning.REACH, shape.QUANTISED)
    shared += CLAIM_BYTES * card.hopper
    launch(blocks, threads, arguments, plan, partials, scratch.tickets(x.device, purpose), shared=shared)


def batch_size(columns: float, bits: int, gated: bool, device: torch.device) -> int:
    """The width of a job for about this many columns. Two stages must fit in shared memory."""
    room = target(device).shared_bytes // 2
    fitting = [size for size in BATCHES if _stage_bytes(bits, size, 1 + gated) <= room]
    return next((size for size in fitting if columns <= size), fitting[-1])


def _narrowed(batch: int, tokens: int, shape: Shape, processors: int) -> int:
    """A matrix with few rows fills the card better with narrow jobs, whose splits are also quicker to join."""
    most = processors // (ENOUGH_SPLITS * _row_blocks(shape, 1))
    return next((size for size in BATCHES if size < batch and -(-tokens // size) <= most), batch)


@functools.lru_cache(maxsize=4096)
def tune(shape: Shape, batch: int, batches: int, processors: int, card: Target) -> Tuning:
    """Tall jobs if they fit and there are enough of them; otherwise short ones, and then split ones."""
    fits = shape.BITS < 16 and 2 * _stage_bytes(shape.BITS, batch, 2) <= card.shared_bytes
    claims = card.hopper and shape.ACTIVE > 0 and batch == BATCHES[0]  # Claimed jobs end more evenly if they are short.
    tall = fits and not claims and batches * _row_blocks(shape, 2) >= processors * 0.9
    tiles = 2 if shape.GATED or tall else 1
    stage = _stage_bytes(shape.BITS, batch, tiles, quantised=shape.QUANTISED)
    room = 1 if shape.ACTIVE else processors // (batches * _row_blocks(shape, tiles))
    splits = max(split for split in (1, 2, 3, 4, 6, 8) if split == 1 or split <= min(room, shape.across // 2))
    if card.hopper:
        return _tune_hopper(shape, batch, tiles, splits, card)._replace(CLAIMS=claims)
    # A block waits at its start and at every step, so a second one is worth more than deeper buffers.
    half = card.shared_bytes // 2 - 1024
    resident = 2 if batch * tiles <= 64 and 2 * stage <= half else 1
    return Tuning(tiles, min(4, (half if resident == 2 else card.shared_bytes) // stage), resident, splits)


def _tune_hopper(shape: Shape, batch: int, tiles: int, splits: int, card: Target) -> Tuning:
    """A block takes most of the shared memory, or some multiprocessors would be given two and others none.

    A dense one with few sums leaves registers and a little memory for the short kernels that follow.
    """
    light = not shape.ACTIVE and batch <= (64 if tiles == 1 else 16)
    room = card.shared_bytes - (SHORT_KERNEL_BYTES if light else 1024)

    def stages(reach: int) -> int:
        return room // _stage_bytes(shape.BITS, batch, tiles, reach, shape.QUANTISED)

    # FP4 tiles are so small that memory is quicker with several in a copy.
    reads_once = batch < BATCHES[-1]
    longest = 2 + 2 * shape.GATED if shape.ACTIVE and reads_once else 1 + shape.QUANTISED
    reach = max(
        each for each in (1, 2, 4) if each == 1 or (each <= longest and not shape.across % each and stages(each) > 1)
    )
    depth = min(8 if shape.ACTIVE else 6, stages(reach))
    return Tuning(tiles, depth, 1 + light, splits, reach, shape.QUANTISED, reads_once)


def _row_blocks(shape: Shape, tiles: int) -> int:
    return shape.GROUPS * -(-shape.GROUP_TILES // (8 if shape.GATED else 8 * tiles))


def _stage_bytes(bits: int, batch: int, tiles: int, reach: int = 1, quantised: bool = False) -> int:
    """Inputs, weights and Hopper's two barriers."""
    return reach * (batch * TILE_COLUMNS * (1 if quantised else 2) + 8 * tiles * TILE_BYTES[bits]) + 16
