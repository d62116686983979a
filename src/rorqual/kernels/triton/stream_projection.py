"""mHC's projection of a token's joined streams to its n(n + 2) mixes, and the backward pass of that projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

FORWARD = {"TOKENS": 128, "COLUMNS": 64, "num_warps": 8, "num_stages": 4}
BACKWARD = {"TOKENS": 32, "COLUMNS": 128, "STAGES": 4, "num_warps": 4}
BACKWARD_PROGRAMS = 264
"""Two for each multiprocessor of an H100. More would only add partial sums."""


def project(joined: Tensor, fn: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`joined` [tokens, n * width] to its fp32 mixes [tokens, n(n + 2)] and its fp32 inverse RMS [tokens]."""
    tokens = len(joined)
    mixes = joined.new_empty(tokens, len(fn), dtype=torch.float32)
    inverse = mixes.new_empty(tokens)
    grid = (triton.cdiv(tokens, FORWARD["TOKENS"]),)
    _project[grid](joined, fn, mixes, inverse, tokens, eps, **_sizes(fn), **FORWARD)
    return mixes, inverse


def project_backward(joined: Tensor, fn: Tensor, d_products: Tensor, shrink: Tensor, d_joined: Tensor) -> Tensor:
    """Add `d_products @ fn - shrink * joined` to `d_joined`, and return the gradient of `fn` from the same pass.

    `d_products` [tokens, n(n + 2)] has the dtype of `joined`, and `shrink` [tokens] is fp32.
    """
    tokens, blocks = len(joined), triton.cdiv(fn.shape[1], BACKWARD["COLUMNS"])
    shares = max(1, min(BACKWARD_PROGRAMS // blocks, triton.cdiv(tokens, BACKWARD["TOKENS"])))
    d_fn = fn.new_empty(shares, *fn.shape, dtype=torch.float32)
    _project_backward[blocks, shares](joined, fn, d_products, shrink, d_joined, d_fn, tokens, **_sizes(fn), **BACKWARD)
    return d_fn.sum(0)


def _sizes(fn: Tensor) -> dict[str, int]:
    return {"MIXES": len(fn), "PADDED": max(16, triton.next_power_of_2(len(fn))), "WIDTH": fn.shape[1]}


@triton.jit(do_not_specialize=["tokens"])
def _project(
    joined: tl.tensor, fn: tl.tensor, mixes: tl.tensor, inverse: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    MIXES: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    mix = tl.arange(0, PADDED)[None, :]
    is_token = token[:, None] < tokens
    products = tl.zeros((TOKENS, PADDED), tl.float32)
    squares = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        x = tl.load(joined + token[:, None] * WIDTH + column[None, :], is_token & (column[None, :] < WIDTH), 0.0)
        weights = tl.load(fn + mix * WIDTH + column[:, None], (mix < MIXES) & (column[:, None] < WIDTH), 0.0)
        # Two bf16 halves keep 16 bits of each weight, as the engine does. TF32 would keep 11.
        high = weights.to(x.dtype)
        low = (weights - high.to(tl.float32)).to(x.dtype)
        products = tl.dot(x, high, products, input_precision="ieee")
        products = tl.dot(x, low, products, input_precision="ieee")
        wide = x.to(tl.float32)
        squares += wide * wide
    inverse_rms = tl.rsqrt(tl.sum(squares, 1) / WIDTH + eps)
    tl.store(inverse + token, inverse_rms, token < tokens)
    tl.store(mixes + token[:, None] * MIXES + mix, products * inverse_rms[:, None], is_token & (mix < MIXES))


@triton.jit(do_not_specialize=["tokens"])
def _project_backward(
    joined: tl.tensor, fn: tl.tensor, d_products: tl.tensor, shrink: tl.tensor, d_joined: tl.tensor, d_fn: tl.tensor,
    tokens: tl.tensor, MIXES: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns some columns, and a share of the tokens."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mix = tl.arange(0, PADDED)
    in_fn, is_weight = mix[:, None] * WIDTH + column, (mix[:, None] < MIXES) & (column < WIDTH)
    weights = tl.load(fn + in_fn, is_weight, 0.0).to(joined.dtype.element_ty)
    d_weights = tl.zeros((PADDED, COLUMNS), tl.float32)
    tiles = tl.cdiv(tokens, TOKENS)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        # The last tokens come first, because the pass that wrote `d_joined` left them in L2.
        token = (tiles - 1 - tile).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
        at, inside = token * WIDTH + column, (token < tokens) & (column < WIDTH)
        x = tl.load(joined + at, inside, 0.0)
        d_x = tl.load(d_joined + at, inside, 0.0).to(tl.float32)
        d_mix = tl.load(d_products + token * MIXES + mix[None, :], (token < tokens) & (mix[None, :] < MIXES), 0.0)
        d_x -= tl.load(shrink + token, token < tokens, 0.0) * x.to(tl.float32)
        d_x = tl.dot(d_mix, weights, d_x, input_precision="ieee")
        d_weights = tl.dot(tl.trans(d_mix), x, d_weights, input_precision="ieee")
        tl.store(d_joined + at, d_x.to(x.dtype), inside)
    tl.store(d_fn + tl.program_id(1) * (MIXES * WIDTH) + in_fn, d_weights, is_weight)
