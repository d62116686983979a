"""The mixture of experts. The shared expert is one more group of the routed experts' products."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.kernels.experts import SwiGLU
from rorqual.kernels.triton import expert_products as products
from rorqual.kernels.triton.pairs import Sorted, sort_pairs

SUM_BLOCK = 1024
GRADIENT_PROGRAMS = 384
"""With fewer tiles than this in an expert's matrices, the sum over its tokens is split among programs too."""


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int = 255

    @property
    def options(self) -> dict[str, int]:
        names = "ROWS", "COLUMNS", "DEPTH", "num_warps", "num_stages", "maxnreg"
        return dict(zip(names, self, strict=True))


class Tiles(NamedTuple):
    """For each product. The first three have the same rows, which the last one's depth divides."""

    expand: Tile
    contract: Tile
    expand_gradient: Tile
    matrix_gradients: Tile


def _tiles(width: int, inner: int, dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:
        return Tiles(*[Tile(32, 64, 32, 4, 2)] * 4)
    # Short products wait for memory, so two programs share a multiprocessor. Long ones want the widest tile.
    paired, wide = Tile(128, 128, 64, 8, 3, registers=128), Tile(128, 256, 64, 8, 4)
    return Tiles(*[paired] * 4) if min(width, inner) < 512 else Tiles(wide, wide, paired, wide)


@triton.jit(do_not_specialize=["tokens"])
def _add_terms(
    terms: tl.tensor, out: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, TERMS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < tokens.to(tl.int64) * WIDTH
    first = terms + place // WIDTH * (TERMS * WIDTH) + place % WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for term in tl.static_range(TERMS):
        total += tl.load(first + term * WIDTH, mask=inside).to(tl.float32)
    tl.store(out + place, total, mask=inside)


@triton.jit(do_not_specialize=["slots"])
def _add_slots(
    parts: tl.tensor, out: tl.tensor, starts: tl.tensor, span: tl.tensor, slots: tl.tensor, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    which, group = tl.program_id(1), tl.program_id(2)
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in range(group + tl.load(starts + group) // span, group + tl.load(starts + group + 1) // span + 1):
        total += tl.load(parts + (which * slots + slot).to(tl.int64) * SIZE + place, mask=place < SIZE)
    tl.store(out + (which * tl.num_programs(2) + group).to(tl.int64) * SIZE + place, total, mask=place < SIZE)


def _contract(
    planes: Tensor, matrices: tuple[Tensor, ...], order: Sorted, shape: tuple[int, ...], tile: Tile
) -> Tensor:
    """[tokens, width]: the sum of the terms, of this `shape`, that one or two `planes` [rows, inner] give."""
    (tokens, count, width), (parts, _, inner) = shape, planes.shape
    terms, out = planes.new_empty(shape), planes.new_empty(tokens, width)
    products.contract[(len(order.owners) * triton.cdiv(width, tile.columns),)](
        planes, *matrices, terms, *_layout(order), width, inner, parts == 2, **tile.options
    )
    _add_terms[(triton.cdiv(out.numel(), SUM_BLOCK),)](terms, out, tokens, width, count, SUM_BLOCK)
    return out


def _layout(order: Sorted) -> tuple[Tensor, Tensor, Tensor, int]:
    return order.pairs, order.starts[-1:], order.owners, len(order.pairs)


def _matrix_gradients(
    x: Tensor, d_out: Tensor, hidden: Tensor, d_inner: Tensor, order: Sorted, terms: int, tile: Tile
) -> tuple[Tensor, ...]:
    """Those of the routed gate, up and down matrices, and then of the shared ones."""
    (rows, inner), width, groups = hidden.shape, x.shape[1], len(order.starts) - 1
    tiles = triton.cdiv(inner, tile.rows) * triton.cdiv(width, tile.columns)
    spans = GRADIENT_PROGRAMS // (3 * tiles)
    span = (rows // (spans if spans > 2 else 1) // tile.depth + 1) * tile.depth
    slots = groups + rows // span
    out = x.new_empty(3, groups, inner * width)
    parts = out if slots == groups else x.new_empty(3, slots, inner * width, dtype=torch.float32)
    products.matrix_gradients[tiles, 3, slots](
        x, d_out, hidden, d_inner, parts, order.pairs, order.starts, rows, span, slots,
        width, inner, terms, groups, triton.next_power_of_2(groups), **tile.options,
    )  # fmt: skip
    if parts is not out:
        grid = triton.cdiv(inner * width, SUM_BLOCK), 3, groups
        _add_slots[grid](parts, out, order.starts, span, slots, inner * width, SUM_BLOCK)
    stacks = *out[:2].unflatten(2, (inner, width)), out[2].unflatten(1, (width, inner))
    return *(stack[1:] for stack in stacks), *(stack[0] for stack in stacks)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, chosen: Tensor, limits: tuple[float, float], *matrices: Tensor
    ) -> Tensor:
        gates, ups, downs, shared_gate, shared_up, shared_down = matrices
        (count, size, width), terms = gates.shape, chosen.shape[1] + 1
        tiles = _tiles(width, size, x.dtype)
        order = sort_pairs(chosen, count, tiles.expand.rows)
        inner = x.new_empty(3, len(order.pairs), size)
        products.expand[(len(order.owners) * triton.cdiv(2 * size, tiles.expand.columns),)](
            x, weights, gates, ups, shared_gate, shared_up, inner, *_layout(order), *limits,
            width, size, terms, **tiles.expand.options,
        )  # fmt: skip
        ctx.save_for_backward(x, weights, inner, *matrices, *order)
        ctx.limits = limits
        last = downs, downs, shared_down, shared_down
        return _contract(inner[2:], last, order, (len(x), terms, width), tiles.contract)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, inner, gates, ups, downs, shared_gate, shared_up, shared_down, *sorting = ctx.saved_tensors
        order, d_out = Sorted(*sorting), d_out.contiguous()
        (tokens, width), size, terms = x.shape, inner.shape[2], weights.shape[1] + 1
        tiles = _tiles(width, size, x.dtype)
        across = triton.cdiv(size, tiles.expand_gradient.columns)
        d_inner, shares = torch.empty_like(inner[:2]), weights.new_empty(tokens, terms, across)
        products.expand_gradient[(len(order.owners) * across,)](
            d_out, weights, downs, shared_down, inner, d_inner, shares, *_layout(order), *ctx.limits,
            width, size, terms, **tiles.expand_gradient.options,
        )  # fmt: skip
        d_weights = shares[:, :-1, 0] if across == 1 else shares[:, :-1].sum(2)
        d_x = None
        if ctx.needs_input_grad[0]:
            first = gates, ups, shared_gate, shared_up
            d_x = _contract(d_inner, first, order, (tokens, terms, width), tiles.contract)
        if not any(ctx.needs_input_grad[4:]):
            return d_x, d_weights, *[None] * 8
        d_matrices = _matrix_gradients(x, d_out, inner[2], d_inner, order, terms, tiles.matrix_gradients)
        return d_x, d_weights, None, None, *d_matrices


def experts(x: Tensor, chosen: Tensor, weights: Tensor, routed: SwiGLU, shared: SwiGLU) -> Tensor:
    """The terms come added up, as [tokens, 1, width]."""
    matrices = [matrix.values().to(x.dtype).contiguous() for mlp in (routed, shared) for matrix in mlp[:3]]
    assert matrices[0].shape[1:] == matrices[3].shape
    limits = tuple(float(mlp.limit) if mlp.limit > 0 else math.inf for mlp in (routed, shared))
    return _Experts.apply(x.contiguous(), weights.contiguous(), chosen, limits, *matrices).unsqueeze(1)
