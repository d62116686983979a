"""Rings: where a sequence keeps what its last few tokens left behind.

A ring's tensor has `length` rows for each slot, indexed by position modulo `length`, and after them one *fresh* row for
each token of the step in progress. A step writes only fresh rows, so however long it is, it can't overwrite what its
first tokens need. `keep` then moves each run's last rows into its slot.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Ring(NamedTuple):
    slots: int
    length: int

    @property
    def first_fresh(self) -> int:
        return self.slots * self.length


class Tokens(NamedTuple):
    """Where each token of a step stands. All are int32 [tokens]."""

    position: Tensor
    """In its sequence. A padding token has -1: it sees nothing and leaves nothing."""
    slot: Tensor
    before: Tensor
    """How many tokens of its run come before it in this step."""
    after: Tensor
    floor: Tensor
    """The first position that it may look back to."""
    is_image: Tensor


def look_back(ring: Ring, tokens: Tokens, count: int) -> Tensor:
    """The rows, int32 [tokens, count], of each token's last `count` positions, oldest first; -1 below its floor."""
    device = tokens.position.device
    back = torch.arange(count - 1, -1, -1, device=device)
    position = tokens.position[:, None] - back
    fresh = ring.first_fresh + torch.arange(len(position), device=device)[:, None] - back
    kept = tokens.slot[:, None] * ring.length + position % ring.length
    rows = torch.where(back <= tokens.before[:, None], fresh, kept)
    return rows.masked_fill(position < tokens.floor[:, None], -1).int()


def keep(ring: Ring, tokens: Tokens, data: Tensor) -> None:
    """Copy each run's last fresh rows to its slot, in every layer of `data` [layers, rows, width]."""
    (last,) = torch.where((tokens.after < ring.length) & (tokens.position >= 0))
    data[:, tokens.slot[last] * ring.length + tokens.position[last] % ring.length] = data[:, ring.first_fresh + last]
