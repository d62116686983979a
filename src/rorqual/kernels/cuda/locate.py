"""The way from a scored column to an entry's row. The twin is in `kernels/indexer.py`."""

from torch import Tensor

from rorqual.kernels.cuda.launch import kernel
from rorqual.kernels.cuda.rows import ceil_div, plain_integers
from rorqual.kernels.indexer import Columns

THREADS = 256


def locate(picks: Tensor, columns: Columns) -> Tensor:
    """The cache rows of the columns `picks`; both are int32 [tokens, n], with -1 for none."""
    (tokens, count), table, pool = picks.shape, columns.page_table, columns.pool
    assert plain_integers(picks, columns.slot, table) and len(columns.slot) == tokens
    assert pool is None or (plain_integers(pool) and len(pool) == tokens)
    rows, size = picks.new_empty(tokens, count), tokens * count
    paging = columns.slot, table, table.shape[1], columns.per_page
    pooling = pool, 0 if pool is None else pool.shape[1], columns.block
    launch = kernel("locate", "locate", THREADS=THREADS)
    launch(ceil_div(size, THREADS), THREADS, picks, count, size, *paging, *pooling, rows)
    return rows
