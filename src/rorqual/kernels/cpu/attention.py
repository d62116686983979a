"""Sparse attention. An entry is unpacked once for all the tokens that attend to it."""

import numpy as np
from torch import Tensor

from rorqual.kernels.attention import Entries
from rorqual.kernels.cpu.arrays import Floats, Integers, array, tensor
from rorqual.kernels.cpu.linear import matmul
from rorqual.kernels.cpu.records import as_complex, read, rotate

UNPACKED_VALUES = 1 << 23
"""The most that are unpacked at once, if no two tokens share an entry."""
GATHERED_VALUES = 1 << 17
"""Tokens get their own copies of this many at once, which stay in the processor's cache for both products."""


def attend(queries: Tensor, turns: Tensor, sink: Tensor, window: Entries, main: Entries | None) -> Tensor:
    sources, turn, sinks = [window] if main is None else [window, main], as_complex(turns), array(sink)[:, None]
    rows, q = [array(source.rows) for source in sources], array(queries)
    tokens, _, width = q.shape
    q = q * width**-0.5
    rotate(q, turn)
    if tokens == 1:
        entries = np.concatenate(
            [read(source.records, own[own >= 0]) for source, own in zip(sources, rows, strict=True)]
        )
        q = matmul(_shares(matmul(q, entries.T), sinks), entries)
    else:
        tile = max(1, UNPACKED_VALUES // (width * sum(own.shape[1] for own in rows)))
        for first in range(0, tokens, tile):
            part = slice(first, first + tile)
            _attend_in_place(q[part], sinks, *_unpack(sources, [own[part] for own in rows], width))
    rotate(q, turn.conj())
    return tensor(q)


def _unpack(sources: list[Entries], rows: list[Integers], width: int) -> tuple[Floats, Integers]:
    """The distinct entries [1 + n, width] after one of zeros, and which of them each token has, [tokens, count]."""
    values, picks, used = [np.zeros((1, width), np.float32)], [], 1
    for source, own in zip(sources, rows, strict=True):
        present, pick = own >= 0, np.zeros_like(own)
        distinct, inverse = np.unique(own[present], return_inverse=True)
        pick[present] = inverse + used
        values.append(read(source.records, distinct))
        picks.append(pick)
        used += len(distinct)
    return np.concatenate(values), np.concatenate(picks, 1)


def _attend_in_place(q: Floats, sinks: Floats, values: Floats, picks: Integers) -> None:
    tile = max(1, GATHERED_VALUES // (values.shape[1] * picks.shape[1]))
    mask = np.where(picks[:, None] == 0, np.float32(-np.inf), np.float32(0))
    for first in range(0, len(q), tile):
        part = slice(first, first + tile)
        entries = values.take(picks[part], 0)
        q[part] = matmul(_shares(matmul(q[part], entries.transpose(0, 2, 1)) + mask[part], sinks), entries)


def _shares(logits: Floats, sinks: Floats) -> Floats:
    """The softmax of `logits` [tokens, heads, count] and `sinks` [heads, 1], in place."""
    top = np.maximum(np.maximum.reduce(logits, 2, keepdims=True, initial=-np.inf), sinks)
    logits -= top
    np.exp(logits, out=logits)
    logits /= np.add.reduce(logits, 2, keepdims=True) + np.exp(sinks - top)
    return logits
