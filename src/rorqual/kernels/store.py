"""The way into every cache: normalise, rotate, quantise and write."""

from typing import NamedTuple

from torch import Tensor

from rorqual.formats import Records
from rorqual.kernels.norm import norm
from rorqual.kernels.rotary import rotate


class Window(NamedTuple):
    """Where a step's window entries go, and their rotations."""

    records: Records
    rows: Tensor
    turns: Tensor


def store(records: Records, rows: Tensor, x: Tensor, turns: Tensor, gain: Tensor | None = None, eps: float = 0) -> None:
    """Write `x`, [tokens, width] or [tokens, heads, width], to `rows`, int32 [tokens] or [tokens * heads].

    It is normalised first if there is a `gain`. All channels are quantised, the rotated ones too.
    """
    if gain is not None:
        x = norm(x, gain, eps)
    records.write(rows, rotate(x, turns).flatten(0, -2))
