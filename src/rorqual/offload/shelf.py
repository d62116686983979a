"""The experts in RAM, as the checkpoint stores them, in front of its files.

The CPU computes from here and the GPU copies from here. What does not earn a slot passes through a few spare ones.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.errors import ModelError
from rorqual.offload.form import PARTS, Form
from rorqual.offload.ranking import Scores, Seats
from rorqual.offload.reader import ALIGNMENT, Pending, Reader
from rorqual.offload.row_lanes import refuse_damaged_scales
from rorqual.weights.checkpoint import Checkpoint
from rorqual.weights.placement import host_table
from rorqual.weights.source import Source
from rorqual.weights.synthetic import SyntheticSource

READS_AHEAD = 8
"""In experts. There is a spare slot for each."""


class Held(NamedTuple):
    key: int
    slot: int
    was_read: bool = False


def distinct_names(source: Source, names: Sequence[str]) -> list[str]:
    """For each key, the name under which its bytes are stored. Only synthetic experts can share theirs."""
    return [source.stored_as(name) for name in names] if isinstance(source, SyntheticSource) else list(names)


class Shelf:
    def __init__(
        self,
        source: Source,
        names: Sequence[str],
        form: Form,
        slots: int,
        device: torch.device,
        worth: Callable[[], Scores],
    ) -> None:
        """A source without files must fit. `worth` is that of `Seats`."""
        self._form, self.seats = form, Seats(len(names), slots, worth)
        self.memory = host_table((slots + READS_AHEAD, form.ram_bytes), device)
        self._bases = self.memory.data_ptr() + form.ram_bytes * np.arange(len(self.memory))[:, None]
        self.addresses = self._bases + form.starts
        """int64 [slots, 6]: where each slot's parts begin."""
        if isinstance(source, Checkpoint):
            self._extents = [[source.extent(name + part) for part in PARTS] for name in names]
            self._reader = Reader({extent.path for own in self._extents for extent in own})
            weakref.finalize(self, self._reader.close)

    def generate(self, source: Source, names: Sequence[str], advance: Callable[[int], None]) -> None:
        """Fill it from a source without files."""
        slots: dict[str, int] = {}
        for key, name in enumerate(distinct_names(source, names)):
            if name not in slots:
                slots[name] = len(slots)
                for part, out in zip(PARTS, self.parts(slots[name]), strict=True):
                    source.read_rows(name + part, 0, len(out), out)
            self.seats.slot_of[key] = slots[name]
            advance(sum(self._form.sizes))

    def starts(self, slot: int) -> list[int]:
        return (self.addresses[slot] - self._bases[slot]).tolist()

    def parts(self, slot: int) -> list[Tensor]:
        return self._form.parts(self.memory[slot], self.starts(slot))

    def rounds(
        self,
        keys: Sequence[int],
        score: Callable[[int], float],
        most: int,
        stop: Callable[[], bool] = lambda: False,
        in_use: Iterable[int] = (),
    ) -> Generator[list[Held], None, None]:
        """Yield `keys` in RAM, `most` at a time, while the disk reads ahead for later rounds.

        A round's spare slots may be overwritten once the next is asked for, but no other slot of these keys or of those
        `in_use`. After `stop` it ends as soon as the disk is idle, with some keys left out. No read outlasts it.
        """
        slots = [self.seats.slot_of.item(key) for key in keys]
        if 0 < len(keys) <= most and min(slots) >= 0:  # As in most layers of a decode step.
            yield list(map(Held, keys, slots))
            return
        near = deque(Held(key, slot) for key, slot in zip(keys, slots, strict=True) if slot >= 0)
        far, wanted = deque(key for key, slot in zip(keys, slots, strict=True) if slot < 0), {*keys, *in_use}
        spare, reading = list(range(self.seats.open, len(self.memory))), deque[tuple[Held, Pending]]()
        try:
            while near or far or reading:
                while far and len(reading) < READS_AHEAD:
                    slot = self.seats.claim(score(far[0]), wanted.__contains__)
                    reading.append(
                        self._read(Held(far.popleft(), spare.pop() if slot is None else slot, was_read=True))
                    )
                ready: list[Held] = []
                while reading and len(ready) < most and (reading[0][1].done() or not (ready or near)):
                    ready.append(self._finish(*reading.popleft()))
                while near and len(ready) < most:
                    ready.append(near.popleft())
                yield ready
                spare += [held.slot for held in ready if held.slot >= self.seats.open]
                if stop():
                    near.clear()
                    far.clear()
        finally:
            for _, pending in reading:
                with contextlib.suppress(ModelError):
                    pending.wait()

    def _read(self, held: Held) -> tuple[Held, Pending]:
        if held.slot < self.seats.open:
            self.seats.vacate(held.slot)
        extents, rooms = self._extents[held.key], self._bases[held.slot] + self._form.starts
        self.addresses[held.slot] = rooms + [extent.start % ALIGNMENT for extent in extents]
        return held, self._reader.read(extents, rooms.tolist())

    def _finish(self, held: Held, pending: Pending) -> Held:
        pending.wait()
        for scale, extent in zip(self.parts(held.slot)[1::2], self._extents[held.key][1::2], strict=True):
            refuse_damaged_scales(scale.numpy(), extent.path)
        if held.slot < self.seats.open:
            self.seats.seat(held.key, held.slot)
        return held
