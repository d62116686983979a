"""Scoring and choosing entries, without gradients. The twins are in `kernels/indexer.py` and `kernels/topk.py`.

Scores rely on `Unpacked`: a document's pages are consecutive, so its keys are too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.formats import Records
from rorqual.kernels import cuda, topk
from rorqual.kernels.cuda import topk as tuned_topk
from rorqual.kernels.cuda.rows import in_vectors, round_up
from rorqual.kernels.indexer import Columns
from rorqual.kernels.triton.unions import MIN_DOT, floats, load_rows, product

TILE_TOKENS = 64
TILE_LAUNCH = {"BLOCK": 128, "num_warps": 4, "num_stages": 3}
TILE_PROGRAMS = 4096
"""Tiles of tokens share out their columns until there are about this many programs."""
POOL_LAUNCH = {"BLOCK": 64, "num_warps": 4, "num_stages": 3}
LOCATED = 1024
ALIGNMENT = 16
"""Rows of scores are padded to a multiple of this, so that they are written and read in vectors."""
NO_ROW = tl.constexpr(2**31 - 1)


def index_scores(queries: Records, head_weights: Tensor, keys: Records, columns: Columns) -> Tensor:
    q, (tokens, heads) = floats(queries).contiguous(), head_weights.shape
    scores = head_weights.new_empty(tokens, round_up(columns.width, ALIGNMENT))
    arguments = (
        *(q, head_weights.contiguous(), floats(keys).to(q.dtype).contiguous(), scores, scores.shape[1]),
        *(columns.page_table, columns.page_table.stride(0), columns.per_page),
        *(columns.slot.contiguous(), columns.count.contiguous()),
    )
    shape = {"HEADS": heads, "WIDTH": q.shape[1], "PADDED_WIDTH": max(MIN_DOT, triton.next_power_of_2(q.shape[1]))}
    if columns.pool is None:
        tiles = triton.cdiv(tokens, TILE_TOKENS)
        shares = min(triton.cdiv(TILE_PROGRAMS, tiles), triton.cdiv(columns.width, TILE_LAUNCH["BLOCK"]))
        _tile_kernel[(tiles, shares)](*arguments, tokens, TOKENS=TILE_TOKENS, **shape, **TILE_LAUNCH)
    else:
        pool = columns.pool.contiguous()
        shape |= {"PADDED_HEADS": max(MIN_DOT, triton.next_power_of_2(heads)), "POOL_BLOCK": columns.block}
        _pool_kernel[(tokens,)](*arguments, pool, pool.shape[1], **shape, **POOL_LAUNCH)
    return scores[:, : columns.width]


def locate(picks: Tensor, columns: Columns) -> Tensor:
    rows = picks.new_empty(picks.shape, dtype=torch.int32)
    pool = None if columns.pool is None else columns.pool.contiguous()
    _locate_kernel[(triton.cdiv(rows.numel(), LOCATED),)](
        *(picks, *picks.stride(), rows, rows.numel(), rows.shape[1]),
        *(columns.page_table, *columns.page_table.stride(), columns.per_page, columns.slot.contiguous()),
        *(pool, 0 if pool is None else pool.shape[1], columns.block),
        LOCATED=LOCATED,
    )
    return rows


def top_k(scores: Tensor, count: Tensor, k: int) -> Tensor:
    if _suits_engine(scores) and k <= tuned_topk.MAX_K:
        return tuned_topk.top_k(scores, count.contiguous(), k)
    return topk.top_k(scores, count, k)


def block_scores(scores: Tensor, count: Tensor, block: int) -> Tensor:
    if _suits_engine(scores):
        return tuned_topk.block_scores(scores, count.contiguous(), block)
    return topk.block_scores(scores, count, block)


def _suits_engine(scores: Tensor) -> bool:
    return scores.is_cuda and cuda.supported(scores.device) and in_vectors(scores)


@triton.jit(do_not_specialize=["table_stride", "per_page", "tokens"])
def _tile_kernel(
    queries: tl.tensor, head_weights: tl.tensor, keys: tl.tensor, scores: tl.tensor, scores_width: tl.tensor,
    page_table: tl.tensor, table_stride: tl.tensor, per_page: tl.tensor, slots: tl.tensor, counts: tl.tensor,
    tokens: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    live = token < tokens
    count = tl.load(counts + token, live, 0)
    starts = tl.load(page_table + tl.load(slots + token, live, 0) * table_stride) * per_page
    starts = tl.where(count > 0, starts, NO_ROW)

    start = tl.min(starts, 0)
    while start < NO_ROW:  # Once for each document in the tile.
        members = starts == start
        furthest = tl.max(tl.where(members, count, 0), 0)
        for first in range(tl.program_id(1) * BLOCK, furthest, tl.num_programs(1) * BLOCK):
            column = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
            k = load_rows(keys, start + column, column < furthest, WIDTH, PADDED_WIDTH)
            total = tl.zeros((TOKENS, BLOCK), tl.float32)
            for head in range(HEADS):
                q = load_rows(queries, token * HEADS + head, live, WIDTH, PADDED_WIDTH)
                alpha = tl.load(head_weights + token * HEADS + head, live, 0.0).to(tl.float32)
                total += alpha[:, None] * tl.maximum(product(q, tl.trans(k)), 0.0)
            result = (total * (WIDTH * HEADS) ** -0.5).to(scores.dtype.element_ty)
            wanted = members[:, None] & (column[None, :] < scores_width)
            tl.store(scores + token[:, None] * scores_width + column[None, :], result, wanted)
        start = tl.min(tl.where(starts > start, starts, NO_ROW), 0)


@triton.jit(do_not_specialize=["table_stride", "per_page"])
def _pool_kernel(
    queries: tl.tensor, head_weights: tl.tensor, keys: tl.tensor, scores: tl.tensor, scores_width: tl.tensor,
    page_table: tl.tensor, table_stride: tl.tensor, per_page: tl.tensor, slots: tl.tensor, counts: tl.tensor,
    pool: tl.tensor, pool_width: tl.tensor, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr, POOL_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HEADS)
    count, start = tl.load(counts + token), tl.load(page_table + tl.load(slots + token) * table_stride) * per_page
    q = load_rows(queries, token * HEADS + head, head < HEADS, WIDTH, PADDED_WIDTH)
    alpha = tl.load(head_weights + token * HEADS + head, head < HEADS, 0.0).to(tl.float32) * (WIDTH * HEADS) ** -0.5
    for first in range(0, count, BLOCK):
        column = first + tl.arange(0, BLOCK)
        block = tl.load(pool + token * pool_width + column // POOL_BLOCK, column < count, 0)
        k = load_rows(keys, start + block * POOL_BLOCK + column % POOL_BLOCK, column < count, WIDTH, PADDED_WIDTH)
        total = tl.sum(tl.maximum(product(k, tl.trans(q)), 0.0) * alpha[None, :], 1)
        tl.store(scores + token * scores_width + column, total.to(scores.dtype.element_ty), column < count)


@triton.jit(
    do_not_specialize=[
        *("token_stride", "pick_stride", "size", "width"),
        *("slot_stride", "page_stride", "per_page", "pool_width", "block"),
    ]
)
def _locate_kernel(
    picks: tl.tensor, token_stride: tl.tensor, pick_stride: tl.tensor, rows: tl.tensor, size: tl.tensor,
    width: tl.tensor, page_table: tl.tensor, slot_stride: tl.tensor, page_stride: tl.tensor, per_page: tl.tensor,
    slots: tl.tensor, pool: tl.tensor, pool_width: tl.tensor, block: tl.tensor, LOCATED: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * LOCATED + tl.arange(0, LOCATED)
    token = at // width
    entry = tl.load(picks + token * token_stride + (at - token * width) * pick_stride, at < size, -1)
    present = entry >= 0
    if pool is not None:
        entry = tl.maximum(tl.load(pool + token * pool_width + entry // block, present, 0), 0) * block + entry % block
    slot = tl.load(slots + token, present, 0).to(tl.int64)
    page = tl.load(page_table + slot * slot_stride + entry // per_page * page_stride, present, 0)
    tl.store(rows + at, tl.where(present, page * per_page + entry % per_page, -1), at < size)
