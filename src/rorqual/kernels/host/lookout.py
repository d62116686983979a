"""Waits for one token's choices and starts the crew on those that the device lacks, without returning to Python.

The device soon has nothing left to do, and Python would take half as long to start an expert as the crew to compute it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rorqual.kernels.host import native
from rorqual.kernels.host.crew import begin_job
from rorqual.kernels.host.native import atomic_load, compiled, now
from rorqual.kernels.host.work import JOB

PATIENCE_NS = 10_000_000
"""Looking at a flag would never reveal a fault of the device."""


class Choices(NamedTuple):
    """What the device is about to write, and where it looks for an answer."""

    flag: NDArray[np.int64]
    """[1]. It is not zero once the next two are there, and the token's input."""
    chosen: NDArray[np.int32]
    """[k]: distinct experts, or -1."""
    weights: NDArray[np.float32]
    pairs: NDArray[np.int32]
    """The count of results, with its bits inverted until they are complete, and then which choice each is."""


class Offer(NamedTuple):
    """Which experts the crew may take."""

    places: NDArray[np.int64]
    """[experts]: zero for those that the device lacks."""
    slots: NDArray[np.int64]
    """[experts]: each one's row of `addresses`, or -1 if it is to be left alone."""
    addresses: NDArray[np.int64]
    shares: NDArray[np.int64]
    """[k + 1]: the most to take, by how many the device lacks."""


class Picked(NamedTuple):
    """Room for `HostExperts.start`'s arrays, and for the clock."""

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    addresses: NDArray[np.int64]
    clock: NDArray[np.int64]

    @classmethod
    def blank(cls, k: int) -> "Picked":
        return cls(np.zeros(k, np.int32), np.zeros(k, np.float32), np.zeros((k, 6), np.int64), np.zeros(2, np.int64))


@functools.cache
def compile_lookout() -> Callable[..., int]:
    rows, picked = np.zeros((1, 1), np.uint16), Picked.blank(1)
    choices = Choices(picked.clock, picked.tokens, picked.weights, picked.tokens)
    offer = Offer(picked.clock, picked.clock, picked.addresses, picked.clock)
    return native.entry(_look_out, 0, np.zeros(1, JOB), rows, rows, *choices, *offer, *picked)


_begin_job = compiled(begin_job)


# Numba takes ten times as long to be called with tuples of arrays.
def _look_out(
    crew: int, jobs: Any, x: Any, out: Any,
    flag: Any, chosen: Any, weights: Any, pairs: Any,
    places: Any, slots: Any, addresses: Any, shares: Any,
    own_tokens: Any, own_weights: Any, own_addresses: Any, clock: Any,
) -> int:  # fmt: skip
    end = now(clock.ctypes.data) + PATIENCE_NS
    while not atomic_load(flag.ctypes.data):
        if now(clock.ctypes.data) > end:
            return 0
        native.pause()
    missed = count = 0
    for expert in chosen:
        missed += expert >= 0 and places[expert] == 0
    for choice, expert in enumerate(chosen):
        if expert >= 0 and places[expert] == 0 and slots[expert] >= 0 and count < shares[missed]:
            pairs[1 + count], own_weights[count] = choice, weights[choice]
            for part in range(6):
                own_addresses[count, part] = addresses[slots[expert], part]
            count += 1
    if count:
        pairs[0], jobs[0].signal = ~count, pairs.ctypes.data
        _begin_job(crew, jobs, x, own_tokens[:count], own_weights, own_addresses, out)
    return count
