"""Index scores, a tile of keys at a time, and the choice of the best without sorting them."""

import itertools

import numpy as np
from torch import Tensor

from rorqual.formats import PackedRecords, Records
from rorqual.kernels import indexer as twins
from rorqual.kernels.cpu.arrays import Floats, Integers, array, tensor
from rorqual.kernels.cpu.linear import matmul
from rorqual.kernels.cpu.records import decode, read
from rorqual.kernels.indexer import Columns

TILE_KEY_VALUES = 1 << 16
TILE_DOTS = 1 << 18
"""Both fit the processor's cache, where several passes over them are cheap."""


def locate(picks: Tensor, columns: Columns) -> Tensor:
    return tensor(_locate(array(picks), columns))


def index_scores(queries: Records, head_weights: Tensor, keys: Records, columns: Columns) -> Tensor:
    if not isinstance(keys, PackedRecords):
        return twins.index_scores(queries, head_weights, keys, columns)
    (tokens, heads), counts = head_weights.shape, array(columns.count).tolist()
    q = read(queries, np.arange(tokens * heads, dtype=np.int32)).reshape(tokens, heads, -1)
    width = q.shape[2]
    alpha = array(head_weights) * (width * heads) ** -0.5
    scores = np.empty((tokens, columns.width), np.float32)
    if columns.pool is not None:
        column = np.arange(columns.width, dtype=np.int32)
        rows = _locate(np.where(column < array(columns.count)[:, None], column, -1), columns)
        for token, count in enumerate(counts):
            own = slice(token, token + 1)
            _score(q[own], alpha[own], read(keys, rows[token, :count]), scores[own, :count])
        return tensor(scores)
    codes, scales, table, per_page = array(keys.codes), array(keys.scales), array(columns.page_table), keys.per_page
    tile, stop = max(1, TILE_KEY_VALUES // (width * per_page)) * per_page, 0
    for slot, members in itertools.groupby(array(columns.slot).tolist()):
        run = slice(stop, stop := stop + len(list(members)))
        count = max(counts[run])
        for first in range(0, count, tile):
            last = min(first + tile, count)
            pages = table[slot, first // per_page : -(-last // per_page)]
            k = decode(keys.quantiser, codes[pages, : last - first], scales[pages, : last - first])
            _score(q[run], alpha[run], k[: last - first], scores[run, first:last])
    return tensor(scores)


def top_k(scores: Tensor, count: Tensor, k: int) -> Tensor:
    best = np.full((len(scores), k), -1, np.int32)
    for out, row, visible in zip(best, array(scores), array(count).tolist(), strict=True):
        if visible <= k:
            out[:visible] = np.arange(visible)
            continue
        seen = row[:visible]
        (kept,) = (~(seen < np.partition(seen, -k)[-k])).nonzero()  # So written, it keeps k even among NaNs.
        out[:] = kept if len(kept) == k else np.sort(kept[(-seen[kept]).argsort(kind="stable")[:k]])
    return tensor(best)


def block_scores(scores: Tensor, count: Tensor, block: int) -> Tensor:
    """Only the newest block can be partly visible, and its score is replaced, so nothing needs a mask."""
    values, counts = array(scores), array(count)
    best = values[:, ::block].copy()
    for offset in range(1, block):
        column = values[:, offset::block]
        whole = best[:, : column.shape[1]]
        np.maximum(whole, column, out=whole)
    best[np.arange(len(best)), (counts - 1) // block] = np.inf
    return tensor(best)


def _score(q: Floats, alpha: Floats, keys: Floats, out: Floats) -> None:
    """`q` is [tokens, heads, width], `alpha` [tokens, heads], `keys` [n, width] and `out` [tokens, n]."""
    tile = max(1, TILE_DOTS // (q.shape[1] * max(1, len(keys))))
    zeros = np.zeros(len(keys), np.float32)  # NumPy compares with an array in half the time of a number.
    for first in range(0, len(q), tile):
        part = slice(first, first + tile)
        tokens, heads, width = q[part].shape
        dots = matmul(q[part].reshape(-1, width), keys.T).reshape(tokens, heads, len(keys))
        np.maximum(dots, zeros, out=dots)
        # BLAS would round its last columns in another way, and equal keys would no longer tie.
        out[part] = np.einsum("thk,th->tk", dots, alpha[part])


def _locate(picks: Integers, columns: Columns) -> Integers:
    entry = np.maximum(picks, 0)
    if columns.pool is not None:
        block, within = np.divmod(entry, columns.block)
        entry = np.maximum(array(columns.pool)[np.arange(len(picks))[:, None], block], 0) * columns.block + within
    page, within = np.divmod(entry, columns.per_page)
    rows: Integers = array(columns.page_table)[array(columns.slot)[:, None], page] * columns.per_page + within
    rows[picks < 0] = -1
    return rows
