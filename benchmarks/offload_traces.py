"""Routing that follows a trace in place of the router, and the timing of decode steps, for benchmarks/offload.py."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rorqual import Engine
from rorqual.offload.experts import Offload, Offloaded

POSITIONS = 512
SETTLING_STEPS = 3


class Traces:
    """Enter it before the engine starts, so that its graphs hold the lookup. The router still runs."""

    def __init__(self) -> None:
        self._tables: dict[str, Tensor] = {}
        """For each stack, int32 [POSITIONS, k]: what each position chooses, or -1 for the router's choice."""
        self._random = np.random.default_rng(0)

    def __enter__(self) -> "Traces":
        self._usual = usual = Offloaded.forward

        def forward(module, x, chosen, weights, shared, step):
            if module.stack.path not in self._tables:
                with torch.inference_mode(False):
                    self._tables[module.stack.path] = chosen.new_full((POSITIONS, chosen.shape[1]), -1)
            if not hasattr(step, "trace_rows"):
                step.trace_rows = step.tokens.position % POSITIONS
            traced = self._tables[module.stack.path].index_select(0, step.trace_rows)
            return usual(module, x, torch.where(traced < 0, chosen, traced), weights, shared, step)

        Offloaded.forward = forward
        return self

    def __exit__(self, *_: object) -> None:
        Offloaded.forward = self._usual

    def follow(self, offload: Offload, hit_rate: float) -> None:
        """Hits come from a fixed set that fits on the device, and misses evenly from all the others."""
        hot = (offload.places.rack_slots or 0) // len(offload.stacks)
        for stack in offload.stacks:
            table, experts = self._tables[stack.path], np.tile(np.arange(len(stack.keys)), (POSITIONS, 1))
            hits, misses = (self._random.permuted(tier, axis=1) for tier in np.split(experts, [hot], axis=1))
            active = table.shape[1]
            # Each row is hits and then misses, and the count of hits says where its window of choices starts.
            starts = hot - self._random.binomial(active, hit_rate, (POSITIONS, 1))
            window = starts.clip(0, len(stack.keys) - active) + np.arange(active)
            table.copy_(torch.from_numpy(np.take_along_axis(np.hstack([hits, misses]), window, 1)))

    def stop(self) -> None:
        for table in self._tables.values():
            table.fill_(-1)


def decode_seconds(engine: Engine, steps: int, each_step: Callable[[], object] = lambda: None) -> float:
    """The mean of one stream's steps, after a prompt of one token. `each_step` is called at their bounds."""
    ends: list[float] = []

    def observe(report) -> None:
        if report.decode_rows and next(seen) >= SETTLING_STEPS:
            ends.append(report.finished_at)
            each_step()

    seen = itertools.count()
    engine._observe_steps(observe)
    engine.generate([5], max_tokens=SETTLING_STEPS + steps + 2, temperature=0, ignore_eos=True)
    engine._observe_steps(None)
    return (ends[-1] - ends[0]) / (len(ends) - 1)
