"""Rings."""

import numpy as np
from torch import Tensor

from rorqual.kernels.cpu.arrays import array, tensor
from rorqual.kernels.rings import Ring, Tokens


def look_back(ring: Ring, tokens: Tokens, count: int) -> Tensor:
    own, slot, before, floor = (array(x)[:, None] for x in (tokens.position, tokens.slot, tokens.before, tokens.floor))
    back = np.arange(count - 1, -1, -1, dtype=np.int32)
    fresh = np.arange(ring.first_fresh, ring.first_fresh + len(own), dtype=np.int32)[:, None] - back
    position = own - back
    rows = np.where(back <= before, fresh, slot * ring.length + position % ring.length)
    rows[position < floor] = -1
    return tensor(rows)


def keep(ring: Ring, tokens: Tokens, data: Tensor) -> None:
    position, rows = array(tokens.position), array(data)
    (last,) = ((array(tokens.after) < ring.length) & (position >= 0)).nonzero()
    rows[:, (array(tokens.slot) * ring.length + position % ring.length)[last]] = rows[:, ring.first_fresh + last]
