"""One temperature for each slot's confidence, so that the drafter's estimate of a prefix's survival can be trusted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.train.drafting import Slots

BINS = 15
GRID = [2 ** (eighths / 8) for eighths in sorted(range(-24, 25), key=abs)]
"""From 1/8 to 8. A tie goes to the temperature nearest 1."""


class Calibration(NamedTuple):
    temperatures: list[float]
    error_before: float
    error_after: float
    """The expected calibration error of survival, as a mean over the slots."""


def calibrate(blocks: Sequence[Slots]) -> Calibration:
    """Fit the slots in turn, each with the earlier ones fixed."""
    joined = Slots(*(torch.cat(field).cpu() for field in zip(*blocks, strict=True)))
    logits, survived = joined.confidence.double(), joined.acceptance.double().cumprod(1)
    unscaled, earlier = logits.sigmoid().cumprod(1), torch.ones_like(logits[:, 0])
    temperatures, before, after = [], [], []
    for slot, valid in enumerate(joined.valid.unbind(1)):
        truth = survived[valid, slot]
        errors = [_error((earlier * (logits[:, slot] / each).sigmoid())[valid], truth) for each in GRID]
        temperatures.append(GRID[errors.index(min(errors))])
        earlier = earlier * (logits[:, slot] / temperatures[-1]).sigmoid()
        before.append(_error(unscaled[valid, slot], truth))
        after.append(min(errors))
    return Calibration(temperatures, sum(before) / len(before), sum(after) / len(after))


def _error(predicted: Tensor, truth: Tensor) -> float:
    bins = (predicted * BINS).long().clamp(max=BINS - 1)
    return float(predicted.new_zeros(BINS).index_add(0, bins, predicted - truth).abs().sum()) / max(1, len(truth))
