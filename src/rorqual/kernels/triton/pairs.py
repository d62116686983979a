"""Sorting (token, expert) pairs by expert, so that each expert's tokens are consecutive rows of one product.

A token has k + 1 *terms*, the last of which is the shared expert's, and pair `token * terms + term` names one. Group 0
is the shared expert and group e + 1 is routed expert e. The sort is stable, so every sum over a group has one order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK_PAIRS = 2048


class Sorted(NamedTuple):
    """Every group is padded to whole tiles of rows. All are int32, and sized for the worst case."""

    pairs: Tensor
    """[rows]: -1 in padding, and unset past the last group."""
    starts: Tensor
    """[groups + 1]: each group's first row, and then the end of the last."""
    owners: Tensor
    """[tiles]: the group of each tile, likewise unset past the last."""


@triton.jit
def _groups_of(chosen: tl.tensor, pair: tl.tensor, count: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    term = pair % TERMS
    routed = (pair < count) & (term < TERMS - 1)
    return tl.where(pair < count, tl.load(chosen + pair - pair // TERMS, mask=routed, other=-1) + 1, -1)


@triton.jit(do_not_specialize=["count"])
def _count_pairs(
    chosen: tl.tensor, counts: tl.tensor, count: tl.tensor, TERMS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    chunk, group = tl.program_id(0), tl.program_id(1)
    mine = _groups_of(chosen, chunk * CHUNK + tl.arange(0, CHUNK), count, TERMS) == group
    tl.store(counts + group * tl.num_programs(0) + chunk, tl.sum(mine.to(tl.int32)))


@triton.jit(do_not_specialize=["count"])
def _place_pairs(
    chosen: tl.tensor, running: tl.tensor, pairs: tl.tensor, starts: tl.tensor, owners: tl.tensor, count: tl.tensor,
    TERMS: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr, GROUP_LANES: tl.constexpr,
) -> None:  # fmt: skip
    chunk, group, chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    others = tl.arange(0, GROUP_LANES)
    sizes = tl.load(running + others * chunks + chunks - 1, mask=others < group, other=0)
    start = tl.sum((sizes + TILE - 1) // TILE * TILE)
    first = start + tl.load(running + group * chunks + chunk - 1, mask=chunk > 0, other=0)

    pair = chunk * CHUNK + tl.arange(0, CHUNK)
    mine = _groups_of(chosen, pair, count, TERMS) == group
    row = first + tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(pairs + row, pair, mask=mine)
    tl.store(owners + row // TILE, group, mask=mine & (row % TILE == 0))
    if chunk == 0:
        used = start + tl.load(running + group * chunks + chunks - 1)
        end = (used + TILE - 1) // TILE * TILE
        padding = used + tl.arange(0, TILE)
        tl.store(pairs + padding, -1, mask=padding < end)
        tl.store(starts + group + 1, end)
        tl.store(starts, 0, mask=group == 0)


def sort_pairs(chosen: Tensor, experts: int, tile: int) -> Sorted:
    """`chosen` is int32 [tokens, k], and `tile` a power of two."""
    chosen, terms, groups = chosen.contiguous(), chosen.shape[1] + 1, experts + 1
    count = len(chosen) * terms
    chunks, tiles = max(1, triton.cdiv(count, CHUNK_PAIRS)), count // tile + groups
    counts = chosen.new_empty(groups, chunks)
    _count_pairs[chunks, groups](chosen, counts, count, terms, CHUNK_PAIRS)
    order = Sorted(chosen.new_empty(tiles * tile), chosen.new_empty(groups + 1), chosen.new_empty(tiles))
    running, lanes = counts.cumsum(1, dtype=torch.int32), triton.next_power_of_2(groups)
    _place_pairs[chunks, groups](chosen, running, *order, count, terms, CHUNK_PAIRS, tile, lanes)
    return order
