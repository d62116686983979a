"""RMS normalisation, and the parts of it that `store.py` shares. The backward pass needs only the input."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_VALUES = 2048
GAIN_PROGRAMS = 1024
"""The most partial sums of a gain's gradient."""


class RowTiles(NamedTuple):
    """Tiles of whole rows."""

    rows: int
    lanes: int
    warps: int
    tiles: int

    @classmethod
    def of(cls, x: Tensor) -> "RowTiles":
        lanes = triton.next_power_of_2(x.shape[1])
        rows = max(1, TILE_VALUES // lanes)
        return cls(rows, lanes, min(16, max(4, lanes // 512)), triton.cdiv(len(x), rows))


def dense_rows(x: Tensor) -> Tensor:
    """[rows, width] with neighbouring channels. A slice of columns needs no copy."""
    return x if x.stride(1) == 1 else x.contiguous()


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def norm_gradients(
    x: tl.tensor, gain: tl.tensor, d_out: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For fp32 tiles with zeros past the width: the gradient of `x`, and each row's share of the gain's."""
    inverse = inverse_rms(x, eps, WIDTH)
    unit, d_unit = x * inverse, d_out * gain
    return (d_unit - unit * (tl.sum(d_unit * unit, 1, keep_dims=True) / WIDTH)) * inverse, d_out * unit


@triton.jit(do_not_specialize=["tokens"])
def _norm(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, tokens: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, LANES)[None, :]
    inside = (token < tokens) & (channel < WIDTH)
    values = tl.load(x + token * stride + channel, mask=inside, other=0.0).to(tl.float32)
    gains = tl.load(gain + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + channel, values * inverse_rms(values, eps, WIDTH) * gains, mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def _norm_gradient(
    x: tl.tensor, gain: tl.tensor, d_out: tl.tensor, d_x: tl.tensor, d_gains: tl.tensor, tokens: tl.tensor,
    stride: tl.tensor, d_stride: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, LANES)[None, :]
    gains = tl.load(gain + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)
    d_gain = tl.zeros((ROWS, LANES), tl.float32)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        token = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (token < tokens) & (channel < WIDTH)
        values = tl.load(x + token * stride + channel, mask=inside, other=0.0).to(tl.float32)
        d_values = tl.load(d_out + token * d_stride + channel, mask=inside, other=0.0).to(tl.float32)
        d_values, shares = norm_gradients(values, gains, d_values, eps, WIDTH)
        d_gain += tl.where(inside, shares, 0.0)
        tl.store(d_x + token * WIDTH + channel, d_values, mask=inside)
    tl.store(d_gains + tl.program_id(0) * WIDTH + channel, tl.sum(d_gain, 0, keep_dims=True), mask=channel < WIDTH)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        out, (rows, lanes, warps, tiles) = x.new_empty(x.shape), RowTiles.of(x)
        _norm[(tiles,)](x, gain, out, len(x), x.stride(0), eps, x.shape[1], rows, lanes, num_warps=warps)
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        d_out, d_x, (rows, lanes, warps, tiles) = dense_rows(d_out), x.new_empty(x.shape), RowTiles.of(x)
        d_gains = x.new_empty(min(tiles, GAIN_PROGRAMS), x.shape[1], dtype=torch.float32)
        _norm_gradient[(len(d_gains),)](
            x, gain, d_out, d_x, d_gains, len(x), x.stride(0), d_out.stride(0), ctx.eps,
            x.shape[1], rows, lanes, num_warps=warps,
        )  # fmt: skip
        return d_x, d_gains.sum(0).to(gain.dtype), None


def norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _Norm.apply(dense_rows(x), gain, float(eps))
