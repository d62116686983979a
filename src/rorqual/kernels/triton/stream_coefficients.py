"""From a token's mixes to its mHC coefficients, and back: two sigmoids, a softmax and Sinkhorn's rounds.

Mixes, coefficients and their gradients share one order: n for the read, n for the write, then n x n for the mixing.
A token's matrix lies in the registers of one thread, so the rounds need no shuffle and no barrier.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.config import Config

LAUNCH = {"TOKENS": 32, "num_warps": 1}
"""Keep a token for each thread: with fewer, Triton spreads each matrix over several warps."""


def coefficients(mixes: Tensor, scale: Tensor, base: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """`mixes` [tokens, n(n + 2)] to the coefficients, in the same shape, and a copy of the read weights. All fp32."""
    tokens = len(mixes)
    out, read = torch.empty_like(mixes), mixes.new_empty(tokens, config.hc_mult)
    grid = (triton.cdiv(tokens, LAUNCH["TOKENS"]),)
    _coefficients[grid](mixes, scale, base, out, read, tokens, config.hc_eps, **_sizes(config), **LAUNCH)
    return out, read


def coefficients_backward(
    mixes: Tensor, inverse: Tensor, scale: Tensor, base: Tensor, parts: Tensor, streams: Tensor, config: Config
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Take back the coefficients' gradient, which is the sum of fp32 `parts` [tokens, parts, n(n + 2)].

    Returns `d_products` and `shrink` for `project_backward`, then the gradients of `scale` and `base`.
    """
    tokens, programs = len(mixes), triton.cdiv(len(mixes), LAUNCH["TOKENS"])
    d_products, shrink = torch.empty_like(mixes, dtype=streams.dtype), torch.empty_like(inverse)
    d_parameters = mixes.new_empty(programs, len(base) + len(scale))
    _coefficients_backward[(programs,)](
        mixes, inverse, scale, base, parts, d_products, shrink, d_parameters, tokens, config.hc_eps,
        config.hc_mult * streams.shape[2], PARTS=parts.shape[1], **_sizes(config), **LAUNCH,
    )  # fmt: skip
    d_base, d_scale = d_parameters.sum(0).split([len(base), len(scale)])
    return d_products, shrink, d_scale, d_base


def _sizes(config: Config) -> dict[str, int]:
    return {"N": config.hc_mult, "SIDE": triton.next_power_of_2(config.hc_mult), "ROUNDS": config.hc_sinkhorn_iters}


@triton.jit
def _axes(TOKENS: tl.constexpr, SIDE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The indices of a tile [token, source, destination]. Read and write weights have a single source."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    return token[:, None, None], tl.arange(0, SIDE)[None, :, None], tl.arange(0, SIDE)[None, None, :]


@triton.jit
def _logits(
    mixes: tl.tensor, scale: tl.tensor, base: tl.tensor, place: tl.tensor, is_place: tl.tensor, is_token: tl.tensor
) -> tuple[tl.tensor, ...]:
    mix = tl.load(mixes + place, is_token & is_place, 0.0)
    return mix, tl.load(scale) * mix + tl.load(base + place, is_place, 0.0)


@triton.jit
def _softmax(logits: tl.tensor, is_destination: tl.tensor) -> tl.tensor:
    logits = tl.where(is_destination, logits, float("-inf"))
    powers = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    return powers / tl.sum(powers, 2, keep_dims=True)


@triton.jit
def _normalise(matrix: tl.tensor, is_real: tl.tensor, eps: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Half a round, and its divisors. Padding is divided by one, since `eps` may be zero."""
    sums = tl.sum(matrix, AXIS, keep_dims=True) + tl.where(is_real, eps, 1.0)
    return matrix * (1.0 / sums), sums


@triton.jit(do_not_specialize=["tokens"])
def _coefficients(
    mixes: tl.tensor, scale: tl.tensor, base: tl.tensor, out: tl.tensor, read_out: tl.tensor, tokens: tl.tensor,
    eps: tl.tensor, N: tl.constexpr, SIDE: tl.constexpr, ROUNDS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token, source, destination = _axes(TOKENS, SIDE)
    is_token, is_source, is_destination = token < tokens, source < N, destination < N
    row, is_weight = token * (N * (N + 2)), is_token & is_destination
    read = tl.sigmoid(_logits(mixes + row, scale, base, destination, is_destination, is_token)[1]) + eps
    write = 2 * tl.sigmoid(_logits(mixes + row, scale + 1, base, N + destination, is_destination, is_token)[1])
    place, is_place = (2 + source) * N + destination, is_source & is_destination
    logits = _logits(mixes + row, scale + 2, base, place, is_place, is_token)[1]
    matrix = tl.where(is_place, _softmax(logits, is_destination) + eps, 0.0)
    matrix = _normalise(matrix, is_destination, eps, 1)[0]
    for _ in range(ROUNDS - 1):
        matrix = _normalise(matrix, is_source, eps, 2)[0]
        matrix = _normalise(matrix, is_destination, eps, 1)[0]
    tl.store(read_out + token * N + destination, read, is_weight)
    tl.store(out + row + destination, read, is_weight)
    tl.store(out + row + N + destination, write, is_weight)
    tl.store(out + row + place, matrix, is_token & is_place)


@triton.jit
def _sinkhorn_backward(
    softmax: tl.tensor, gradient: tl.tensor, is_source: tl.tensor, is_destination: tl.tensor, eps: tl.tensor,
    ROUNDS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The gradient of the logits.

    The rounds run again, unrolled so that their divisors stay in registers. Multiplying by those undoes the rounds one
    by one. The gradient is carried for the *logarithm* of the matrix, which makes each step back one subtraction.
    """
    start = tl.where(is_source & is_destination, softmax + eps, 0.0)
    matrix, divisors = start, ()
    for half in tl.static_range(2 * ROUNDS - 1):
        matrix, sums = _normalise(matrix, is_source if half % 2 else is_destination, eps, 1 + half % 2)
        divisors += (sums,)
    d_log = gradient * matrix
    for half in tl.static_range(2 * ROUNDS - 2, -1, -1):
        d_log -= matrix * tl.sum(d_log, 1 + half % 2, keep_dims=True)
        matrix *= divisors[half]
    d_log *= softmax / tl.where(start > 0, start, 1.0)
    return d_log - softmax * tl.sum(d_log, 2, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def _coefficients_backward(
    mixes: tl.tensor, inverse: tl.tensor, scale: tl.tensor, base: tl.tensor, parts: tl.tensor, d_products: tl.tensor,
    shrink: tl.tensor, d_parameters: tl.tensor, tokens: tl.tensor, eps: tl.tensor, joined_width: tl.tensor,
    PARTS: tl.constexpr, N: tl.constexpr, SIDE: tl.constexpr, ROUNDS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    MIXES: tl.constexpr = N * (N + 2)
    token, source, destination = _axes(TOKENS, SIDE)
    is_token, is_source, is_destination = token < tokens, source < N, destination < N
    inverse_rms = tl.load(inverse + token, is_token, 0.0)
    d_parameters += tl.program_id(0) * (MIXES + 3)
    along_mixes = tl.zeros((TOKENS, 1, 1), tl.float32)
    for group in tl.static_range(3):  # Read, write, mixing.
        if group < 2:
            place, is_place = group * N + destination, is_destination
        else:
            place, is_place = (2 + source) * N + destination, is_source & is_destination
        mix, logits = _logits(mixes + token * MIXES, scale + group, base, place, is_place, is_token)
        gradient = tl.zeros_like(mix)
        for part in range(PARTS):
            gradient += tl.load(parts + (token * PARTS + part) * MIXES + place, is_token & is_place, 0.0)
        if group < 2:
            sigmoid = tl.sigmoid(logits)
            d_logits = (1 + group) * gradient * sigmoid * (1 - sigmoid)
        else:
            softmax = _softmax(logits, is_destination)
            d_logits = _sinkhorn_backward(softmax, gradient, is_source, is_destination, eps, ROUNDS)
        factor = tl.load(scale + group)
        d_scale = tl.sum(tl.sum(d_logits * mix, 2, keep_dims=True), 1, keep_dims=True)
        along_mixes += factor * d_scale
        tl.store(d_products + token * MIXES + place, d_logits * factor * inverse_rms, is_token & is_place)
        tl.store(d_parameters + place, tl.sum(d_logits, 0, keep_dims=True), is_place)
        tl.store(d_parameters + MIXES + group, tl.sum(d_scale))
    tl.store(shrink + token, along_mixes * inverse_rms * inverse_rms / joined_width, is_token)
