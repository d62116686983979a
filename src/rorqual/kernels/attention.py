"""Sparse attention: one softmax over a token's window and its selected main entries."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.formats import Records
from rorqual.formats.floats import widen
from rorqual.kernels.rotary import rotate

TWIN_TILE_VALUES = 1 << 26


class Entries(NamedTuple):
    """What each token attends to. One vector is both key and value, for all heads."""

    records: Records
    rows: Tensor
    """int32 [tokens, count], with -1 for none."""


def attend(queries: Tensor, turns: Tensor, sink: Tensor, window: Entries, main: Entries | None) -> Tensor:
    """[tokens, heads, width] to the same.

    The queries are rotated here. Keys are also the values, so the result is rotated back. The `sink`, fp32 [heads], is
    a logit without a value.
    """
    tiles = _softmaxes(queries, turns, sink, [window] if main is None else [window, main])
    return rotate(torch.cat([(shares @ entries).to(queries.dtype) for shares, entries in tiles]), turns, back=True)


def attention_mass(queries: Tensor, turns: Tensor, sink: Tensor, window: Entries, main: Entries) -> Tensor:
    """fp32 [tokens, count]: each main entry's share of `attend`'s softmax, summed over heads, without a gradient."""
    with torch.no_grad():
        tiles = _softmaxes(queries, turns, sink, [window, main])
        return torch.cat([shares[..., window.rows.shape[1] :].sum(1) for shares, _ in tiles])


def _softmaxes(queries: Tensor, turns: Tensor, sink: Tensor, sources: list[Entries]) -> Iterator[tuple[Tensor, Tensor]]:
    """For some tokens at a time: their shares [tokens, heads, count] of their entries [tokens, count, width]."""
    width = queries.shape[-1]
    tile = max(1, TWIN_TILE_VALUES // (width * sum(source.rows.shape[1] for source in sources)))
    for first in range(0, len(queries), tile):
        part = slice(first, first + tile)
        q = widen(rotate(queries[part], turns[part]))
        entries = torch.cat([records.read(rows[part]).to(q.dtype) for records, rows in sources], 1)
        absent = torch.cat([rows[part] < 0 for _, rows in sources], 1)
        logits = (q @ entries.mT * width**-0.5).masked_fill(absent[:, None], -torch.inf)
        yield torch.cat((logits, sink.to(q.dtype).expand(len(q), -1)[..., None]), -1).softmax(-1)[..., :-1], entries
