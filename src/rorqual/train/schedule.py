"""The learning rate: a linear warm-up, a hold, a cosine, and a second hold (report, section 4.2.2)."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Places are shares of all the steps that the schedule spans, so they keep their meaning under `--steps`."""

    peak: float = 1.0
    """A factor on the recipe's learning rate."""
    warmup: float = 0.03
    decay_start: float = 0.62
    decay_end: float = 0.89
    final: float = 0.1
    """The last rate, as a share of `peak`."""

    def factor(self, step: int, steps: int) -> float:
        """For `step`, from 0, of `steps`."""
        start, end = self.decay_start * steps, self.decay_end * steps
        decayed = 0.0 if step <= start else 1.0 if step >= end else (step - start) / (end - start)
        warmed = min(1.0, (step + 1) / max(1.0, self.warmup * steps))
        return self.peak * warmed * (self.final + (1 - self.final) * (1 + math.cos(math.pi * decayed)) / 2)
