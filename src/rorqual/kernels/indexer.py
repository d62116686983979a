"""Index scores, and the way from a scored column to an entry's row in the paged cache.

A token scores either all of its sequence's entries, so that column j is entry j, or only the entries of its pool, so
that column j is entry `pool[j // block] * block + j % block`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.formats import Records
from rorqual.formats.floats import widen

TWIN_TILE_VALUES = 1 << 26


class Columns(NamedTuple):
    """The entries that each token of a step may choose from."""

    page_table: Tensor
    """int32 [slots, pages]"""
    per_page: int
    slot: Tensor
    """int32 [tokens]. A run's tokens are neighbours."""
    count: Tensor  # type: ignore[assignment]  # It hides tuple.count, which nothing needs.
    """int32 [tokens]: how many columns each token has."""
    width: int
    """No count is larger."""
    decoding: bool
    """Whether each token belongs to another sequence. It affects speed only."""
    pool: Tensor | None = None
    """int32 [tokens, blocks]: block numbers in increasing order, then -1."""
    block: int = 1

    def of(self, tokens: slice) -> "Columns":
        pool = None if self.pool is None else self.pool[tokens]
        return self._replace(slot=self.slot[tokens], count=self.count[tokens], pool=pool)


def locate(picks: Tensor, columns: Columns) -> Tensor:
    """The cache rows of the columns `picks`; both are int32 [tokens, n], with -1 for none."""
    entry = picks.clamp(min=0).long()
    if columns.pool is not None:
        entry = columns.pool.gather(1, entry // columns.block).clamp(min=0) * columns.block + entry % columns.block
    page = columns.page_table[columns.slot[:, None], entry // columns.per_page]
    return (page * columns.per_page + entry % columns.per_page).masked_fill(picks < 0, -1).int()


def index_scores(queries: Records, head_weights: Tensor, keys: Records, columns: Columns) -> Tensor:
    """Scores [tokens, columns.width], in the dtype of `head_weights` [tokens, heads].

    Row `t * heads + h` of `queries` is head h of token t. Beyond a token's count the result is undefined.
    """
    (tokens, heads), device = head_weights.shape, head_weights.device
    q = queries.read(torch.arange(tokens * heads, device=device)).to(head_weights.dtype).unflatten(0, (tokens, heads))
    alpha = head_weights * (q.shape[-1] * heads) ** -0.5
    scores = q.new_zeros(tokens, columns.width)
    for run in _key_sharers(columns, q.shape[-1]):
        readers = columns.of(run)
        if columns.pool is None:  # One token sees all of a run's keys. It need not be the last: padding may follow.
            furthest = int(readers.count.argmax())
            readers = readers.of(slice(furthest, furthest + 1))
        count, tile = int(readers.count.max()), max(1, TWIN_TILE_VALUES // max(q[run, :, 0].numel(), q.shape[-1]))
        for first in range(0, count, tile):
            column = torch.arange(first, min(first + tile, count), device=device)
            k = keys.read(locate(torch.where(column < readers.count[:, None], column, -1), readers)).to(q.dtype)
            dots = q[run] @ k.squeeze(0).mT
            scores[run, first : first + len(column)] = (alpha[run, :, None] * dots.relu()).sum(1)
    return scores


def selected_scores(queries: Records, head_weights: Tensor, keys: Records, rows: Tensor) -> Tensor:
    """The scores of only the keys in `rows`, int32 [tokens, n], in fp32 and with gradients. Row -1 scores 0."""
    (tokens, heads), alpha = head_weights.shape, widen(head_weights)
    q = queries.read(torch.arange(tokens * heads, device=rows.device)).to(alpha.dtype).unflatten(0, (tokens, heads))
    dots = q @ keys.read(rows).to(q.dtype).mT
    return (alpha[:, :, None] * dots.relu()).sum(1) * (q.shape[-1] * heads) ** -0.5


def _key_sharers(columns: Columns, key_width: int) -> list[slice]:
    """Stretches of tokens to score together: a run, which shares its keys, or a few with their own pools."""
    tokens = len(columns.slot)
    if columns.pool is None:
        stops = columns.slot.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    else:
        tile = max(1, TWIN_TILE_VALUES // (columns.width * key_width))
        stops = [*range(tile, tokens, tile), tokens]
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]
