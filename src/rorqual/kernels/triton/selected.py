"""The index scores of chosen keys, with gradients. The twin is in `kernels/indexer.py`, the method in `unions.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.formats import Records
from rorqual.kernels.triton.scatter import scatter, stretches
from rorqual.kernels.triton.unions import (
    MIN_DOT,
    columns_of,
    floats,
    grouping,
    lines_of,
    load_rows,
    product,
    store_rows,
    unions_of,
)

LINES = 32
"""Tokens times heads in a program. An indexer with half of attention's heads then shares attention's unions."""
LAUNCH = {"BLOCK": 64, "num_warps": 4, "num_stages": 3}


def selected_scores(queries: Records, head_weights: Tensor, keys: Records, rows: Tensor) -> Tensor:
    return _SelectedScores.apply(floats(queries), head_weights, floats(keys), rows)


class _SelectedScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, head_weights: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
        (tokens, heads), width = head_weights.shape, keys.shape[1]
        assert len(queries) == tokens * heads
        group, padded_heads = grouping(heads, LINES, rows.shape[1])
        ctx.unions = unions = unions_of(rows, group, len(keys))
        ctx.arguments = tokens, rows.shape[1], *unions.tables, unions.columns
        padded = {"PADDED_HEADS": padded_heads, "PADDED_WIDTH": max(MIN_DOT, triton.next_power_of_2(width))}
        ctx.constants = {"HEADS": heads, "GROUP": group, "WIDTH": width} | padded | LAUNCH
        inputs = queries.contiguous(), head_weights.contiguous(), keys.to(queries.dtype).contiguous()
        scores = queries.new_zeros(rows.shape, dtype=torch.float32)
        _forward_kernel[(len(unions.counts),)](*inputs, scores, *ctx.arguments, **ctx.constants)
        ctx.save_for_backward(*inputs)
        return scores

    @staticmethod
    def backward(ctx: Any, d_scores: Tensor) -> tuple[Tensor | None, ...]:
        queries, head_weights, keys = inputs = ctx.saved_tensors
        unions, d_scores = ctx.unions, d_scores.contiguous()
        d_queries, d_weights = torch.empty_like(queries), torch.empty_like(head_weights)
        d_keys = torch.empty_like(keys, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        pieces = stretches(len(unions.counts), unions.capacity * keys.shape[1] * keys.itemsize)
        parts = keys.new_empty(len(pieces[0]) * unions.capacity, keys.shape[1])
        for stretch in pieces:
            outputs = d_queries, d_weights, parts, stretch.start
            _backward_kernel[(len(stretch),)](*inputs, d_scores, *outputs, *ctx.arguments, **ctx.constants)
            if d_keys is not None:
                scatter(d_keys, parts, unions, stretch)
        return d_queries, d_weights, d_keys, None


@triton.jit(do_not_specialize=["tokens"])
def _forward_kernel(
    queries: tl.tensor, head_weights: tl.tensor, keys: tl.tensor, scores: tl.tensor, tokens: tl.tensor,
    scores_width: tl.tensor, counts: tl.tensor, rows: tl.tensor, all_readers: tl.tensor, capacity: tl.tensor,
    columns: tl.tensor, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    line, _, _, live, _ = lines_of(group, tokens, HEADS, GROUP, PADDED_HEADS)
    count = tl.load(counts + group)
    q = load_rows(queries, line, live, WIDTH, PADDED_WIDTH)
    alpha = tl.load(head_weights + line, live, 0.0).to(tl.float32) * (WIDTH * HEADS) ** -0.5
    for first in range(0, count, BLOCK):
        place = first + tl.arange(0, BLOCK)
        row = tl.load(rows + group * capacity + place, place < count, -1)
        readers = tl.load(all_readers + group * capacity + place, place < count, 0)
        dots = product(load_rows(keys, row, row >= 0, WIDTH, PADDED_WIDTH), tl.trans(q))
        summed = tl.sum(tl.reshape(tl.maximum(dots, 0.0) * alpha[None, :], (BLOCK, GROUP, PADDED_HEADS)), 2)
        reader, column, listed = columns_of(columns, group, capacity, place, readers, GROUP)
        tl.store(scores + reader * scores_width + column, summed, listed)


@triton.jit(do_not_specialize=["first_group", "tokens"])
def _backward_kernel(
    queries: tl.tensor, head_weights: tl.tensor, keys: tl.tensor, d_scores: tl.tensor, d_queries: tl.tensor,
    d_weights: tl.tensor, parts: tl.tensor, first_group: tl.tensor, tokens: tl.tensor, scores_width: tl.tensor,
    counts: tl.tensor, rows: tl.tensor, all_readers: tl.tensor, capacity: tl.tensor, columns: tl.tensor,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    LINES: tl.constexpr = GROUP * PADDED_HEADS
    SCALE: tl.constexpr = (WIDTH * HEADS) ** -0.5
    group = (first_group + tl.program_id(0)).to(tl.int64)
    line, _, _, live, _ = lines_of(group, tokens, HEADS, GROUP, PADDED_HEADS)
    count = tl.load(counts + group)
    q = load_rows(queries, line, live, WIDTH, PADDED_WIDTH)
    alpha = tl.load(head_weights + line, live, 0.0).to(tl.float32) * SCALE
    d_alpha, d_q = tl.zeros((BLOCK, LINES), tl.float32), tl.zeros((PADDED_WIDTH, LINES), tl.float32)
    for first in range(0, count, BLOCK):
        place = first + tl.arange(0, BLOCK)
        row = tl.load(rows + group * capacity + place, place < count, -1)
        readers = tl.load(all_readers + group * capacity + place, place < count, 0)
        k = load_rows(keys, row, row >= 0, WIDTH, PADDED_WIDTH)
        reader, column, listed = columns_of(columns, group, capacity, place, readers, GROUP)
        d_summed = tl.load(d_scores + reader * scores_width + column, listed, 0.0)
        d_terms = tl.reshape(tl.broadcast_to(d_summed[:, :, None], (BLOCK, GROUP, PADDED_HEADS)), (BLOCK, LINES))
        dots = product(k, tl.trans(q))
        d_alpha += d_terms * tl.maximum(dots, 0.0)
        d_dots = tl.where(dots > 0, d_terms * alpha[None, :], 0.0).to(q.dtype)
        d_q = product(tl.trans(k), d_dots, d_q)
        store_rows(parts, tl.program_id(0) * capacity + place, place < count, product(d_dots, q), WIDTH, PADDED_WIDTH)
    store_rows(d_queries, line, live, tl.trans(d_q), WIDTH, PADDED_WIDTH)
    tl.store(d_weights + line, (tl.sum(d_alpha, 0) * SCALE).to(d_weights.dtype.element_ty), live)
