"""Between a layer and the host, when experts are offloaded: what the tokens ask for, and the terms that come back."""

from typing import NamedTuple

from torch import Tensor


class Asked(NamedTuple):
    """A layer's inputs to its experts. A *pair* is a token and one of its choices."""

    x: Tensor
    """[tokens, width]"""
    chosen: Tensor
    """int32 [tokens, k], or -1."""
    weights: Tensor
    """fp32 [tokens, k]"""


def post(
    asked: Asked,
    position: Tensor,
    places: Tensor,
    host: Asked,
    kept: Asked,
    table: Tensor,
    terms: Tensor,
    ready: Tensor | None,
) -> None:
    """Copy `asked` to `host`, which is pinned, and to `kept`, and the pinned int64 `places` [experts] to `table`.

    Padding chooses -1, and the `terms` [tokens, k + 1, width] of every such choice become zero. A copy of `x` may be
    empty, and is then left out. At the end `ready`, a pinned int64, becomes 1.
    """
    chosen = asked.chosen.masked_fill(position[:, None] < 0, -1)
    for copy in host, kept:
        copy.chosen.copy_(chosen)
        copy.weights.copy_(asked.weights)
        if len(copy.x):
            copy.x.copy_(asked.x)
    table.copy_(places)
    terms[:, :-1].masked_fill_(chosen[..., None] < 0, 0)
    if ready is not None:
        ready.fill_(1)


def collect(results: Tensor, pairs: Tensor, terms: Tensor) -> None:
    """Put the host's `results` [rows, width] among the `terms`. `pairs`, int32, is their count and then their pairs.

    The tuned kernel waits while the count is negative. This one must be called only after that.
    """
    count, active = int(pairs[0]), terms.shape[1] - 1
    if count:
        own = pairs[1 : 1 + count].to(terms.device)
        terms[own // active, own % active] = results[:count].to(terms.device)
