"""Pooling a group of tokens. In training, member j of token t is row `t - ratio + 1 + j` or -1.

So a row's gradient is a gather from the `ratio` groups that can hold it, each of which is pooled again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS = 8
TILE_COLUMNS = 128


@triton.jit
def _member(projections: tl.tensor, row: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The values and the gates of rows, which are zeros for -1."""
    first, inside = projections + row.to(tl.int64) * (2 * WIDTH) + channel, (row >= 0) & (channel < WIDTH)
    return tl.load(first, mask=inside, other=0.0), tl.load(first + WIDTH, mask=inside, other=0.0)


@triton.jit
def _pool(
    projections: tl.tensor, members: tl.tensor, token: tl.tensor, wanted: tl.tensor, channel: tl.tensor,
    WIDTH: tl.constexpr, RATIO: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The gated average, and the largest gate and the denominator of its softmax."""
    total, top = _member(projections, tl.load(members + token * RATIO, mask=wanted, other=-1), channel, WIDTH)
    mass = tl.full(top.shape, 1, tl.float32)
    for member in range(1, RATIO):
        row = tl.load(members + token * RATIO + member, mask=wanted, other=-1)
        values, gates = _member(projections, row, channel, WIDTH)
        higher = tl.maximum(top, gates)
        kept, share = tl.exp(top - higher), tl.exp(gates - higher)
        total, mass, top = total * kept + values * share, mass * kept + share, higher
    return total / mass, top, mass


@triton.jit(do_not_specialize=["tokens"])
def _pool_groups(
    projections: tl.tensor, members: tl.tensor, out: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr,
    RATIO: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pooled, _, _ = _pool(projections, members, token, token < tokens, channel, WIDTH, RATIO)
    tl.store(out + token * WIDTH + channel, pooled, mask=(token < tokens) & (channel < WIDTH))


@triton.jit(do_not_specialize=["tokens", "rows"])
def _pool_gradient(
    projections: tl.tensor, members: tl.tensor, d_out: tl.tensor, d_projections: tl.tensor, tokens: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, RATIO: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values, gates = _member(projections, tl.where(row < tokens, row, -1), channel, WIDTH)
    d_values, d_gates = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for ahead in range(RATIO):
        token = row + ahead
        holds = tl.load(members + token * RATIO + (RATIO - 1 - ahead), mask=token < tokens, other=-1) == row
        pooled, top, mass = _pool(projections, members, token, holds, channel, WIDTH, RATIO)
        d_pooled = tl.load(d_out + token * WIDTH + channel, mask=holds & (channel < WIDTH), other=0.0)
        d_value = d_pooled.to(tl.float32) * tl.exp(tl.minimum(gates - top, 0.0)) / mass
        d_values, d_gates = d_values + d_value, d_gates + d_value * (values - pooled)
    first, inside = d_projections + row * (2 * WIDTH) + channel, (row < rows) & (channel < WIDTH)
    tl.store(first, d_values, mask=inside)
    tl.store(first + WIDTH, d_gates, mask=inside)


class _PoolGroups(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projections: Tensor, members: Tensor, dtype: torch.dtype) -> Tensor:
        (tokens, ratio), width = members.shape, projections.shape[1] // 2
        out = projections.new_empty(tokens, width, dtype=dtype)
        grid = triton.cdiv(tokens, TILE_ROWS), triton.cdiv(width, TILE_COLUMNS)
        _pool_groups[grid](projections, members, out, tokens, width, ratio, TILE_ROWS, TILE_COLUMNS)
        ctx.save_for_backward(projections, members)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        projections, members = ctx.saved_tensors
        (tokens, width), rows, d_projections = d_out.shape, len(projections), torch.empty_like(projections)
        _pool_gradient[triton.cdiv(rows, TILE_ROWS), triton.cdiv(width, TILE_COLUMNS)](
            projections, members, d_out.contiguous(), d_projections, tokens, rows,
            width, members.shape[1], TILE_ROWS, TILE_COLUMNS,
        )  # fmt: skip
        return d_projections, None, None


def pool_groups(projections: Tensor, members: Tensor, dtype: torch.dtype) -> Tensor:
    return _PoolGroups.apply(projections.contiguous(), members.contiguous(), dtype)
