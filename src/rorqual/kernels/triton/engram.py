"""Engram's lookup and gate. The twins are in `kernels/engram.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.formats import Matrix
from rorqual.kernels import engram as twin
from rorqual.kernels.lookup import lookup

WARP_COLUMNS = 256
MAX_WARPS = 16
FORWARD_TOKENS = 4
"""For each program."""
BACKWARD_WARPS = 132 * 8
"""As many as an H100 holds at 256 registers. More programs would only add partial sums."""


def fetch_rows(table: Matrix, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The `rows` [tokens, columns] of a table, joined: [tokens, columns * width]."""
    weight = table.weight
    if table.scale is not None or weight.device != rows.device:
        return twin.fetch_rows(table, rows, dtype)
    return lookup(weight, rows).to(dtype).flatten(1)


def gate_streams(streams: Tensor, memory: Tensor, gains: tuple[Tensor, Tensor], is_image: Tensor, eps: float) -> Tensor:
    """Add a value to each of `streams` [tokens, n, width], as far as the stream agrees with its key.

    `memory` [tokens, n + 1, width] is n keys and then the value. Both `gains` are [n, width].
    """
    operands = streams, memory, gains[0].float() * gains[1], is_image
    return _Gate.apply(*(operand.contiguous() for operand in operands), eps)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, streams: Tensor, memory: Tensor, gain: Tensor, is_image: Tensor, eps: float) -> Tensor:
        tokens, n, _ = streams.shape
        out, sums = torch.empty_like(streams), gain.new_empty(tokens, 3, n)
        grid = (triton.cdiv(tokens, FORWARD_TOKENS),)
        _gate[grid](streams, memory, gain, is_image, out, sums, tokens, eps, **_tile(streams))
        ctx.save_for_backward(streams, memory, gain, is_image, sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        streams, memory, gain, is_image, sums = ctx.saved_tensors
        tokens, tile = len(streams), _tile(streams)
        programs = min(tokens, BACKWARD_WARPS // tile["num_warps"])
        d_streams, d_memory = torch.empty_like(streams), torch.empty_like(memory)
        d_gain = gain.new_empty(programs, *gain.shape)
        _gate_backward[(programs,)](
            streams, memory, gain, is_image, sums, d_out.contiguous(), d_streams, d_memory, d_gain, tokens, **tile
        )
        return d_streams, d_memory, d_gain.sum(0), None, None


def _tile(streams: Tensor) -> dict[str, int]:
    """A token's streams are one tile. Warps divide its columns, so that a sum over streams stays within a thread."""
    _, n, width = streams.shape
    columns = triton.next_power_of_2(width)
    warps = min(triton.cdiv(columns, WARP_COLUMNS), MAX_WARPS)
    return {"N": n, "WIDTH": width, "ROWS": triton.next_power_of_2(n), "COLUMNS": columns, "num_warps": warps}


@triton.jit
def _opening(agreement: tl.tensor, is_image: tl.tensor) -> tuple[tl.tensor, ...]:
    """The gate, and its derivative by the agreement."""
    root = tl.sqrt(tl.maximum(tl.abs(agreement), 1e-6))
    gate = tl.where(is_image != 0, 0.0, tl.sigmoid(tl.where(agreement < 0, -root, root)))
    return gate, tl.where(tl.abs(agreement) < 1e-6, 0.0, gate * (1 - gate) * 0.5 / root)


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    streams: tl.tensor, memory: tl.tensor, gain: tl.tensor, is_image: tl.tensor, out: tl.tensor, sums: tl.tensor,
    tokens: tl.tensor, eps: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    stream, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = stream * WIDTH + column, (stream < N) & (column < WIDTH)
    gains = tl.load(gain + at, inside, 0.0) * WIDTH**-0.5
    for token in range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0)):
        in_streams, in_memory = token * (N * WIDTH), token * ((N + 1) * WIDTH)
        x = tl.load(streams + in_streams + at, inside, 0.0).to(tl.float32)
        keys = tl.load(memory + in_memory + at, inside, 0.0).to(tl.float32)
        value = tl.load(memory + in_memory + N * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        image = tl.load(is_image + token)
        x_inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        key_inverse = tl.rsqrt(tl.sum(keys * keys, 1, keep_dims=True) / WIDTH + eps)
        agreement = tl.sum(x * gains * keys, 1, keep_dims=True) * x_inverse * key_inverse
        tl.store(out + in_streams + at, x + _opening(agreement, image)[0] * value, inside)
        own = sums + token * (3 * N) + stream
        tl.store(own, x_inverse, stream < N)
        tl.store(own + N, key_inverse, stream < N)
        tl.store(own + 2 * N, agreement, stream < N)


@triton.jit(do_not_specialize=["tokens"])
def _gate_backward(
    streams: tl.tensor, memory: tl.tensor, gain: tl.tensor, is_image: tl.tensor, sums: tl.tensor, d_out: tl.tensor,
    d_streams: tl.tensor, d_memory: tl.tensor, d_gain: tl.tensor, tokens: tl.tensor, N: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    stream, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = stream * WIDTH + column, (stream < N) & (column < WIDTH)
    gains = tl.load(gain + at, inside, 0.0) * WIDTH**-0.5
    d_gains = tl.zeros_like(gains)
    for token in range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0)):
        in_streams, in_memory = token * (N * WIDTH), token * ((N + 1) * WIDTH)
        own = sums + token * (3 * N) + stream
        x_inverse, key_inverse = tl.load(own, stream < N, 0.0), tl.load(own + N, stream < N, 0.0)
        agreement, image = tl.load(own + 2 * N, stream < N, 0.0), tl.load(is_image + token)
        d_x = tl.load(d_out + in_streams + at, inside, 0.0).to(tl.float32)
        value = tl.load(memory + in_memory + N * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        unit_x = tl.load(streams + in_streams + at, inside, 0.0).to(tl.float32) * x_inverse
        unit_keys = tl.load(memory + in_memory + at, inside, 0.0).to(tl.float32) * key_inverse
        gate, slope = _opening(agreement, image)
        d_agreement = slope * tl.sum(d_x * value, 1, keep_dims=True)
        d_value = tl.sum(gate * d_x, 0, keep_dims=True)
        d_x += d_agreement * x_inverse * (gains * unit_keys - agreement / WIDTH * unit_x)
        d_keys = d_agreement * key_inverse * (gains * unit_x - agreement / WIDTH * unit_keys)
        d_gains += d_agreement * unit_x * unit_keys
        tl.store(d_streams + in_streams + at, d_x, inside)
        tl.store(d_memory + in_memory + at, d_keys, inside)
        tl.store(d_memory + in_memory + N * WIDTH + column, d_value, column < WIDTH)
    tl.store(d_gain + tl.program_id(0) * (N * WIDTH) + at, d_gains * WIDTH**-0.5, inside)
