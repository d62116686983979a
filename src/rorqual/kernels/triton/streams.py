"""Reading and writing the residual streams. The twins are in `kernels/streams.py`.

Memory traffic sets the speed. A token's coefficients depend on its whole row, so each direction of a write is two
passes over the streams, with the small kernel of `stream_coefficients.py` between them:

    forward    project: read the streams             mix: read them, write the new ones
    backward   mix: read the streams and a gradient, write a gradient
               project: read the streams, add to that gradient in place

The kernels here take one token at a time. Its row is a tile [chunks, columns] with a chunk for each warp, and the
streams are a tuple of such tiles, so that sums over streams stay within a thread.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.config import Config
from rorqual.kernels import streams as twin
from rorqual.kernels.streams import Connection
from rorqual.kernels.triton.stream_coefficients import coefficients, coefficients_backward
from rorqual.kernels.triton.stream_projection import project, project_backward

CHUNK = 256
"""A warp's columns: 16 bytes for each thread."""
MAX_WARPS = 16
FORWARD_TOKENS = 4
"""For each program."""
BACKWARD_WARPS = 132 * 16
"""As many as an H100 holds at 128 registers. More programs would only add partial sums."""

MAX_STREAMS, MAX_ROUNDS = 4, 32
"""Streams and Sinkhorn's rounds are unrolled into registers. The twins take over beyond these."""


def read_streams(streams: Tensor, weights: Tensor, gain: Tensor, eps: float) -> Tensor:
    """A sublayer's input [tokens, width], from `streams` [tokens, n, width] and fp32 read `weights` [tokens, n]."""
    if streams.shape[1] > MAX_STREAMS:
        return twin.read_streams(streams, weights, gain, eps)
    return _Read.apply(streams.contiguous(), weights.contiguous(), gain.contiguous(), eps)


def write_streams(
    streams: Tensor, terms: Tensor, connection: Connection, gain: Tensor | None, config: Config
) -> tuple[Tensor, Tensor, Tensor | None]:
    """End a sublayer whose output is the sum of `terms` [tokens, terms, width].

    Returns the new streams, the next read weights and, given the next sublayer's `gain`, its input.
    """
    if config.hc_mult > MAX_STREAMS or config.hc_sinkhorn_iters > MAX_ROUNDS:
        return twin.write_streams(streams, terms, connection, gain, config)
    output = (terms.squeeze(1) if terms.shape[1] == 1 else terms.sum(1)).to(streams.dtype)
    operands = streams, output, *(parameter.float() for parameter in connection), gain
    return _Write.apply(*map(_dense, operands), config)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, streams: Tensor, weights: Tensor, gain: Tensor, eps: float) -> Tensor:
        tokens, _, width = streams.shape
        x, inverse = streams.new_empty(tokens, width), streams.new_empty(tokens, dtype=torch.float32)
        _read[(triton.cdiv(tokens, FORWARD_TOKENS),)](streams, weights, gain, x, inverse, tokens, eps, **_tile(streams))
        ctx.save_for_backward(streams, weights, gain, inverse)
        return x

    @staticmethod
    def backward(ctx: Any, d_x: Tensor) -> tuple[Tensor | None, ...]:
        streams, weights, gain, inverse = ctx.saved_tensors
        tile, programs = _tile(streams), _backward_programs(streams)
        d_streams, d_gain = torch.empty_like(streams), inverse.new_empty(programs, len(gain))
        d_weights = inverse.new_empty(len(streams), tile["CHUNKS"], tile["N"])
        _read_backward[(programs,)](
            streams, weights, gain, inverse, d_x.contiguous(), d_streams, d_weights, d_gain, len(streams), **tile
        )
        return d_streams, d_weights.sum(1), d_gain.sum(0).to(gain.dtype), None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, streams: Tensor, output: Tensor, fn: Tensor, scale: Tensor, base: Tensor, gain: Tensor | None,
        config: Config,
    ) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
        tokens, eps = len(streams), config.rms_norm_eps
        mixes, inverse = project(streams.flatten(1), fn, eps)
        weights, read = coefficients(mixes, scale, base, config)
        new = torch.empty_like(streams)
        x, x_inverse = (None, None) if gain is None else (torch.empty_like(output), torch.empty_like(inverse))
        grid = (triton.cdiv(tokens, FORWARD_TOKENS),)
        _mix[grid](streams, output, weights, gain, new, x, x_inverse, tokens, eps, **_tile(streams))
        ctx.save_for_backward(streams, output, fn, scale, base, gain, mixes, inverse, weights, x_inverse)
        ctx.set_materialize_grads(False)
        ctx.config = config
        return new, read, x

    @staticmethod
    def backward(
        ctx: Any, d_new: Tensor | None, d_read: Tensor | None, d_x: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        streams, output, fn, scale, base, gain, mixes, inverse, weights, x_inverse = ctx.saved_tensors
        tokens, tile, programs = len(streams), _tile(streams), _backward_programs(streams)
        d_streams, d_output = torch.empty_like(streams), torch.empty_like(output)
        parts = mixes.new_empty(tokens, tile["CHUNKS"], len(fn))
        d_gain = None if d_x is None else mixes.new_empty(programs, len(gain))
        _mix_backward[(programs,)](
            streams, output, weights, gain, x_inverse, _dense(d_new), _dense(d_x), d_streams, d_output, parts, d_gain,
            tokens, **tile, maxnreg=128,
        )  # fmt: skip
        if d_read is not None:
            parts[:, 0, : tile["N"]].add_(d_read)
        d_products, shrink, *d_affine = coefficients_backward(mixes, inverse, scale, base, parts, streams, ctx.config)
        d_fn = project_backward(streams.flatten(1), fn, d_products, shrink, d_streams.flatten(1))
        return d_streams, d_output, d_fn, *d_affine, None if d_gain is None else d_gain.sum(0).to(gain.dtype), None


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _tile(streams: Tensor) -> dict[str, int]:
    _, n, width = streams.shape
    padded = triton.next_power_of_2(width)
    chunks = min(triton.cdiv(padded, CHUNK), MAX_WARPS)
    return {"N": n, "WIDTH": width, "CHUNKS": chunks, "COLUMNS": padded // chunks, "num_warps": chunks}


def _backward_programs(streams: Tensor) -> int:
    return min(len(streams), BACKWARD_WARPS // _tile(streams)["num_warps"])


@triton.jit
def _columns(CHUNKS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, CHUNKS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _load_row(rows: tl.tensor, row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(rows + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _store_row(rows: tl.tensor, row: tl.tensor, column: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(rows + row * WIDTH + column, values, column < WIDTH)


@triton.jit
def _load_streams(
    streams: tl.tensor, token: tl.tensor, column: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    rows = ()
    for stream in tl.static_range(N):
        rows += (_load_row(streams, token * N + stream, column, WIDTH),)
    return rows


@triton.jit
def _load_weights(first: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    weights = ()
    for index in tl.static_range(COUNT):
        weights += (tl.load(first + index * STRIDE),)
    return weights


@triton.jit
def _weighted_sum(weights: tl.tensor, rows: tl.tensor) -> tl.tensor:
    total = weights[0] * rows[0]
    for index in tl.static_range(1, len(rows)):
        total += weights[index] * rows[index]
    return total


@triton.jit
def _dots(row: tl.tensor, others: tl.tensor) -> tl.tensor:
    """Each warp's part, [chunks], of the product of `row` with each of `others`."""
    parts = ()
    for index in tl.static_range(len(others)):
        parts += (tl.sum(row * others[index], 1),)
    return parts


@triton.jit
def _store_parts(out: tl.tensor, token: tl.tensor, parts: tl.tensor, CHUNKS: tl.constexpr) -> None:
    """Write to `out` [tokens, chunks, parts] in one store, since every store of a sum costs two barriers."""
    place = tl.arange(0, triton.next_power_of_2(len(parts)))[None, :]
    tile = parts[0][:, None]
    for index in tl.static_range(1, len(parts)):
        tile = tl.where(place == index, parts[index][:, None], tile)
    tl.store(out + (token * CHUNKS + tl.arange(0, CHUNKS)[:, None]) * len(parts) + place, tile, place < len(parts))


@triton.jit
def _rounded(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    return values.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _store_norm(
    collapsed: tl.tensor, gains: tl.tensor, x: tl.tensor, inverse: tl.tensor, token: tl.tensor, column: tl.tensor,
    eps: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    collapsed = _rounded(collapsed, x)
    inverse_rms = tl.rsqrt(tl.sum(tl.sum(collapsed * collapsed, 1), 0) / WIDTH + eps)
    _store_row(x, token, column, collapsed * inverse_rms * gains, WIDTH)
    tl.store(inverse + token, inverse_rms)


@triton.jit
def _norm_backward(
    collapsed: tl.tensor, gains: tl.tensor, inverse_rms: tl.tensor, d_x: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The gradients of the norm's input and of its gain."""
    unit, d_unit = collapsed * inverse_rms, d_x * gains
    along = tl.sum(tl.sum(d_unit * unit, 1), 0) / WIDTH
    return (d_unit - along * unit) * inverse_rms, d_x * unit


@triton.jit(do_not_specialize=["tokens"])
def _read(
    streams: tl.tensor, weights: tl.tensor, gain: tl.tensor, x: tl.tensor, inverse: tl.tensor, tokens: tl.tensor,
    eps: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr, CHUNKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = _columns(CHUNKS, COLUMNS)
    gains = _load_row(gain, 0, column, WIDTH)
    for token in range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0)):
        rows = _load_streams(streams, token, column, N, WIDTH)
        collapsed = _weighted_sum(_load_weights(weights + token * N, N, 1), rows)
        _store_norm(collapsed, gains, x, inverse, token, column, eps, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _read_backward(
    streams: tl.tensor, weights: tl.tensor, gain: tl.tensor, inverse: tl.tensor, d_x: tl.tensor, d_streams: tl.tensor,
    d_weights: tl.tensor, d_gain: tl.tensor, tokens: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = _columns(CHUNKS, COLUMNS)
    gains = _load_row(gain, 0, column, WIDTH)
    d_gains = tl.zeros_like(gains)
    for token in range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0)):
        rows, read = _load_streams(streams, token, column, N, WIDTH), _load_weights(weights + token * N, N, 1)
        d_collapsed, d_own_gains = _norm_backward(
            _weighted_sum(read, rows), gains, tl.load(inverse + token), _load_row(d_x, token, column, WIDTH), WIDTH
        )
        d_gains += d_own_gains
        for stream in tl.static_range(N):
            _store_row(d_streams, token * N + stream, column, read[stream] * d_collapsed, WIDTH)
        _store_parts(d_weights, token, _dots(d_collapsed, rows), CHUNKS)
    _store_row(d_gain, tl.program_id(0), column, d_gains, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _mix(
    streams: tl.tensor, output: tl.tensor, weights: tl.tensor, gain: tl.tensor, new: tl.tensor, x: tl.tensor,
    inverse: tl.tensor, tokens: tl.tensor, eps: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr, CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The write weights and the mixing matrix are one matrix [n + 1, n], whose first source is the output."""
    column = _columns(CHUNKS, COLUMNS)
    if gain is not None:
        gains = _load_row(gain, 0, column, WIDTH)
    for token in range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0)):
        sources = (_load_row(output, token, column, WIDTH),)
        sources += _load_streams(streams, token, column, N, WIDTH)
        own = weights + token * (N * (N + 2))
        read, rows = _load_weights(own, N, 1), ()
        for stream in tl.static_range(N):
            rows += (_rounded(_weighted_sum(_load_weights(own + N + stream, N + 1, N), sources), new),)
        for stream in tl.static_range(N):
            _store_row(new, token * N + stream, column, rows[stream], WIDTH)
        if gain is not None:
            _store_norm(_weighted_sum(read, rows), gains, x, inverse, token, column, eps, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _mix_backward(
    streams: tl.tensor, output: tl.tensor, weights: tl.tensor, gain: tl.tensor, inverse: tl.tensor, d_new: tl.tensor,
    d_x: tl.tensor, d_streams: tl.tensor, d_output: tl.tensor, d_weights: tl.tensor, d_gain: tl.tensor,
    tokens: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr, CHUNKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each warp writes its own part of the coefficients' gradient, which spares n(n + 2) sums across warps.

    The new streams are neither read nor rebuilt: the next read is a weighted sum of the sources too.
    """
    column = _columns(CHUNKS, COLUMNS)
    zeros = tl.zeros((CHUNKS, COLUMNS), tl.float32)
    d_gains = zeros
    for token in range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0)):
        sources = (_load_row(output, token, column, WIDTH),)
        sources += _load_streams(streams, token, column, N, WIDTH)
        d_rows = (zeros,) * N if d_new is None else _load_streams(d_new, token, column, N, WIDTH)
        own = weights + token * (N * (N + 2))
        if d_x is None:
            parts = (tl.zeros((CHUNKS,), tl.float32),) * N
        else:
            read, shares = _load_weights(own, N, 1), ()
            for source in tl.static_range(N + 1):
                shares += (_weighted_sum(_load_weights(own + (1 + source) * N, N, 1), read),)
            gains, d_own_x = _load_row(gain, 0, column, WIDTH), _load_row(d_x, token, column, WIDTH)
            collapsed = _weighted_sum(shares, sources)
            d_collapsed, d_own_gains = _norm_backward(collapsed, gains, tl.load(inverse + token), d_own_x, WIDTH)
            d_gains += d_own_gains
            d_shares, d_totals, parts = _dots(d_collapsed, sources), (), ()
            for stream in tl.static_range(N):
                parts += (_weighted_sum(_load_weights(own + N + stream, N + 1, N), d_shares),)
                d_totals += (d_rows[stream] + read[stream] * d_collapsed,)
            d_rows = d_totals

        _store_row(d_output, token, column, _weighted_sum(_load_weights(own + N, N, 1), d_rows), WIDTH)
        for stream in tl.static_range(N):
            d_row = _weighted_sum(_load_weights(own + (2 + stream) * N, N, 1), d_rows)
            _store_row(d_streams, token * N + stream, column, d_row, WIDTH)
        for source in tl.static_range(N + 1):
            parts += _dots(sources[source], d_rows)
        _store_parts(d_weights, token, parts, CHUNKS)
    if d_x is not None:
        _store_row(d_gain, tl.program_id(0), column, d_gains, WIDTH)
