"""The way into a float cache: normalise, rotate, quantise and write, with a straight-through gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.formats import FloatRecords, Quantiser, Records
from rorqual.kernels.triton.norm import GAIN_PROGRAMS, RowTiles, dense_rows, inverse_rms, norm_gradients
from rorqual.kernels.triton.quantisers import quantise


@triton.jit
def _rotate(
    x: tl.tensor, turns: tl.tensor, token: tl.tensor, channel: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr,
    ROTARY: tl.constexpr, BACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    turning = channel >= WIDTH - ROTARY
    turn = tl.load(turns + token * ROTARY + (channel - (WIDTH - ROTARY)), mask=inside & turning, other=0.0)
    cos, sin = turn.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    if BACK:
        sin = -sin
    u, v = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.where(turning, tl.join(u * cos - v * sin, u * sin + v * cos).reshape(x.shape), x)


@triton.jit(do_not_specialize=["count"])
def _store(
    x: tl.tensor, gain: tl.tensor, turns: tl.tensor, rows: tl.tensor, records: tl.tensor, count: tl.tensor,
    stride: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, HEADS: tl.constexpr, ROTARY: tl.constexpr,
    QUANTISER: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    source = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, LANES)[None, :]
    row = tl.load(rows + source, mask=source < count, other=-1).to(tl.int64)
    inside = (row >= 0) & (channel < WIDTH)
    values = tl.load(x + source * stride + channel, mask=inside, other=0.0).to(tl.float32)
    if gain is not None:
        gains = tl.load(gain + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)
        values = (values * inverse_rms(values, eps, WIDTH) * gains).to(x.dtype.element_ty).to(tl.float32)
    values = _rotate(values, turns, source // HEADS, channel, inside, WIDTH, ROTARY, False)
    values = values.to(x.dtype.element_ty).to(tl.float32)
    if QUANTISER is not None:
        values = quantise(values, QUANTISER, GROUP)
    tl.store(records + row * WIDTH + channel, values, mask=inside)


@triton.jit(do_not_specialize=["count"])
def _store_gradient(
    x: tl.tensor, gain: tl.tensor, turns: tl.tensor, rows: tl.tensor, d_records: tl.tensor, d_x: tl.tensor,
    d_gains: tl.tensor, count: tl.tensor, stride: tl.tensor, d_stride: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr,
    HEADS: tl.constexpr, ROTARY: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, LANES)[None, :]
    if gain is not None:
        gains = tl.load(gain + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)
        d_gain = tl.zeros((ROWS, LANES), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        source = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        row = tl.load(rows + source, mask=source < count, other=-1).to(tl.int64)
        inside = (row >= 0) & (channel < WIDTH)
        d_values = tl.load(d_records + row * d_stride + channel, mask=inside, other=0.0).to(tl.float32)
        d_values = _rotate(d_values, turns, source // HEADS, channel, inside, WIDTH, ROTARY, True)
        if gain is not None:
            # Ones keep a row that was not written finite when `eps` is zero.
            values = tl.load(x + source * stride + channel, mask=inside, other=0.0).to(tl.float32)
            d_values, shares = norm_gradients(tl.where(row >= 0, values, 1.0), gains, d_values, eps, WIDTH)
            d_gain += shares
        tl.store(d_x + source * WIDTH + channel, d_values, mask=(source < count) & (channel < WIDTH))
    if gain is not None:
        tl.store(d_gains + tl.program_id(0) * WIDTH + channel, tl.sum(d_gain, 0, keep_dims=True), mask=channel < WIDTH)


class _Store(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        records: Tensor,
        x: Tensor,
        gain: Tensor | None,
        rows: Tensor,
        turns: Tensor,
        heads: int,
        eps: float,
        quantiser: Quantiser | None,
    ) -> Tensor:
        tile, shape = RowTiles.of(x), (x.shape[1], heads, 2 * turns.shape[1])
        kind = (None, 1) if quantiser is None else (quantiser.name, quantiser.group)
        # A fused multiply-add in the rotation would move some values across the quantiser's thresholds.
        _store[(tile.tiles,)](
            x, gain, turns, rows, records, len(x), x.stride(0), eps, *shape, *kind, tile.rows, tile.lanes,
            num_warps=tile.warps, enable_fp_fusion=False,
        )  # fmt: skip
        ctx.mark_dirty(records)
        ctx.save_for_backward(None if gain is None else x, gain, rows, turns)
        ctx.shape, ctx.eps, ctx.dtype = shape, eps, x.dtype
        return records

    @staticmethod
    def backward(ctx: Any, d_records: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, rows, turns = ctx.saved_tensors
        d_records, d_x = dense_rows(d_records), rows.new_empty(len(rows), ctx.shape[0], dtype=ctx.dtype)
        tile = RowTiles.of(d_x)
        programs = tile.tiles if gain is None else min(tile.tiles, GAIN_PROGRAMS)
        d_gains = None if gain is None else d_x.new_empty(programs, len(gain), dtype=torch.float32)
        _store_gradient[(programs,)](
            x, gain, turns, rows, d_records, d_x, d_gains, len(rows), 0 if x is None else x.stride(0),
            d_records.stride(0), ctx.eps, *ctx.shape, tile.rows, tile.lanes, num_warps=tile.warps,
        )  # fmt: skip
        # An earlier store reads only its own rows of the gradient, so the rows written here need not be cleared.
        return d_records, d_x, None if d_gains is None else d_gains.sum(0).to(gain.dtype), *[None] * 5


def store(records: Records, rows: Tensor, x: Tensor, turns: Tensor, gain: Tensor | None = None, eps: float = 0) -> None:
    assert isinstance(records, FloatRecords) and records.values.is_contiguous()
    heads, x = x.shape[1] if x.dim() == 3 else 1, dense_rows(x.flatten(0, -2))
    _Store.apply(records.values, x, gain, rows.contiguous(), turns.contiguous(), heads, float(eps), records.quantiser)
