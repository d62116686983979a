"""The operations of `plain` as Triton kernels. Tensors are contiguous, and nothing waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recipes.teacher.plain import LANES


@triton.jit
def _add_norm(residual, update, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0) * WIDTH + column
    x = tl.load(residual + at, inside, 0.0) + tl.load(update + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, x, inside)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(out + at, x * scale * tl.load(weight + column, inside, 0.0).to(tl.float32), inside)


def add_norm(residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    slots, width = residual.shape
    out = torch.empty_like(update)
    _add_norm[(slots,)](residual, update, weight, out, eps, width, triton.next_power_of_2(width), num_warps=2)
    return out


@triton.jit
def _swiglu(gate_up, out, INNER: tl.constexpr, BLOCK: tl.constexpr):
    slot, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < INNER
    gate = tl.load(gate_up + slot * 2 * INNER + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + slot * 2 * INNER + INNER + column, inside, 0.0).to(tl.float32)
    tl.store(out + slot * INNER + column, gate * tl.sigmoid(gate) * up, inside)


def swiglu(gate_up: Tensor) -> Tensor:
    slots, inner = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(slots, inner)
    _swiglu[(slots,)](gate_up, out, inner, triton.next_power_of_2(inner), num_warps=4)
    return out


@triton.jit
def _attend(
    qkv, keys, values, positions, rotary, out, scale,
    GROUPS: tl.constexpr, SHARE: tl.constexpr, CAPACITY: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program serves the SHARE query heads of one slot that share a key, padded to the 16 rows of a product."""
    slot, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    position = tl.load(positions + slot).to(tl.int32)
    d, head = tl.arange(0, DIM), tl.arange(0, 16)[:, None]
    partner = (d + DIM // 2) % DIM
    cos = tl.load(rotary + position * 2 * DIM + d)
    sin = tl.load(rotary + position * 2 * DIM + DIM + d)
    dtype = qkv.dtype.element_ty

    row = qkv + slot * (SHARE + 2) * GROUPS * DIM
    q_at = row + (group * SHARE + head) * DIM
    q = tl.load(q_at + d[None, :], head < SHARE, 0.0).to(tl.float32) * cos[None, :]
    q = (q + tl.load(q_at + partner[None, :], head < SHARE, 0.0).to(tl.float32) * sin[None, :]).to(dtype)
    k_at = row + (GROUPS * SHARE + group) * DIM
    k = (tl.load(k_at + d).to(tl.float32) * cos + tl.load(k_at + partner).to(tl.float32) * sin).to(dtype)
    v = tl.load(k_at + GROUPS * DIM + d)
    start = tl.program_id(0).to(tl.int64) * CAPACITY * DIM
    tl.store(keys + start + position * DIM + d, k)
    tl.store(values + start + position * DIM + d, v)

    # The softmax starts from the new token, so the loop never reads what was just written.
    top = tl.sum(q.to(tl.float32) * k.to(tl.float32)[None, :], 1) * scale
    total = tl.full([16], 1.0, tl.float32)
    mixed = tl.zeros([16, DIM], tl.float32) + v.to(tl.float32)[None, :]
    for first in range(0, position, BLOCK):
        past = first + tl.arange(0, BLOCK)
        at = past[:, None] * DIM + d[None, :]
        past_keys = tl.load(keys + start + at, past[:, None] < position, 0.0)
        past_values = tl.load(values + start + at, past[:, None] < position, 0.0)
        scores = tl.where(past[None, :] < position, tl.dot(q, tl.trans(past_keys)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(dtype), past_values)
        top = new_top
    tl.store(out + (tl.program_id(0) * SHARE + head) * DIM + d[None, :], mixed / total[:, None], head < SHARE)


def attend(qkv: Tensor, cache: Tensor, positions: Tensor, rotary: Tensor) -> Tensor:
    _, slots, groups, capacity, dim = cache.shape
    share = qkv.shape[1] // (groups * dim) - 2
    assert share <= 16
    out = qkv.new_empty(slots, groups * share * dim)
    _attend[(slots * groups,)](
        qkv, cache[0], cache[1], positions, rotary, out, dim**-0.5, groups, share, capacity, dim, 32,
        num_warps=1, num_stages=3,
    )  # fmt: skip
    return out


@triton.jit
def _odds(logits, token, top, temperature, min_p, VOCABULARY: tl.constexpr):
    odds = tl.exp((tl.load(logits + token, token < VOCABULARY, float("-inf")).to(tl.float32) - top) / temperature)
    return tl.where(odds >= min_p, odds, 0.0)


@triton.jit
def _sample(
    logits, temperatures, min_ps, noise, out,
    VOCABULARY: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, PADDED_ROWS: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(0).to(tl.int64)
    logits += slot * VOCABULARY
    noise += slot * (LANES + ROWS)
    temperature, min_p = tl.load(temperatures + slot), tl.load(min_ps + slot)
    lanes, rows = tl.arange(0, LANES), tl.arange(0, PADDED_ROWS)
    tops = tl.full([LANES], float("-inf"), tl.float32)
    for i in range(ROWS):
        token = i * LANES + lanes
        tops = tl.maximum(tops, tl.load(logits + token, token < VOCABULARY, float("-inf")).to(tl.float32))
    top = tl.max(tops)
    mass = tl.zeros([LANES], tl.float32)
    for i in range(ROWS):
        mass += _odds(logits, i * LANES + lanes, top, temperature, min_p, VOCABULARY)
    lane = tl.argmax(mass / tl.load(noise + lanes), 0)
    odds = _odds(logits, rows * LANES + lane, top, temperature, min_p, VOCABULARY)
    row = tl.argmax(odds / tl.load(noise + LANES + rows, rows < ROWS, 1.0), 0)
    tl.store(out + slot, tl.minimum(row * LANES + lane, VOCABULARY - 1))


def sample(logits: Tensor, temperature: Tensor, min_p: Tensor, noise: Tensor) -> Tensor:
    slots, vocabulary = logits.shape
    rows = noise.shape[1] - LANES
    out = torch.empty(slots, dtype=torch.int64, device=logits.device)
    _sample[(slots,)](
        logits, temperature, min_p, noise, out, vocabulary, LANES, rows, triton.next_power_of_2(rows), num_warps=4
    )
    return out
