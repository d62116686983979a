"""Batch invariance for the kernels that PyTorch and NumPy make: every token goes through an operation alone.

Their products and reductions choose an order of summation by the shapes, and may choose it by the alignment too. So
each token gets a call of its own, on copies of its rows. Operations that only compare or move values need none.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rorqual.formats import FloatRecords, Records
from rorqual.kernels.attention import Entries
from rorqual.kernels.indexer import Columns
from rorqual.kernels.table import Kernels

_TOKEN_ARGUMENTS = {
    "linear": (0,),
    "grouped_linear": (0,),
    "norm": (0,),
    "read_streams": (0, 1),
    "write_streams": (0, 1),
    "pool_groups": (1,),
    "attend": (0, 1, 3, 4),
    "route": (0, 2),
    "experts": (0, 1, 2),
    "gate_streams": (0, 1, 3),
}
"""The places of the arguments that have a row for each token."""


def by_token(ops: Kernels) -> Kernels:
    """Kernels of the same class. The sampler takes one row at a time as it is."""
    apart = copy.copy(ops)
    apart.invariant = True
    vars(apart).update(
        {name: partial(_each, getattr(ops, name), places) for name, places in _TOKEN_ARGUMENTS.items()},
        store=partial(_store, ops),
        index_scores=partial(_index_scores, ops),
    )
    return apart


def _each(operation: Callable[..., Any], places: tuple[int, ...], *args: Any, **options: Any) -> Any:
    results = [
        operation(*(_row(arg, token) if place in places else arg for place, arg in enumerate(args)), **options)
        for token in range(max(1, len(args[places[0]])))
    ]
    if len(results) == 1:
        return results[0]
    if isinstance(results[0], Tensor):
        return torch.cat(results)
    return tuple(None if parts[0] is None else torch.cat(parts) for parts in zip(*results, strict=True))


def _row(value: Tensor | Entries | None, token: int) -> Tensor | Entries | None:
    if isinstance(value, Entries):
        return Entries(value.records, value.rows[token : token + 1])
    return None if value is None else value[token : token + 1].clone(memory_format=torch.contiguous_format)


def _store(
    ops: Kernels, records: Records, rows: Tensor, x: Tensor, turns: Tensor, gain: Tensor | None = None, eps: float = 0
) -> None:
    for own_rows, own, turn in zip(rows.view(x.shape[:-1]).split(1), x.split(1), turns.split(1), strict=True):
        ops.store(records, own_rows.flatten(), own.clone(), turn.clone(), gain, eps)


def _index_scores(ops: Kernels, queries: Records, head_weights: Tensor, keys: Records, columns: Columns) -> Tensor:
    values = queries.read(torch.arange(head_weights.numel(), device=head_weights.device))
    scores = [
        ops.index_scores(FloatRecords(None, own.clone()), weights.clone(), keys, columns.of(slice(token, token + 1)))
        for token, (own, weights) in enumerate(zip(values.chunk(len(head_weights)), head_weights.split(1), strict=True))
    ]
    return torch.cat(scores)
