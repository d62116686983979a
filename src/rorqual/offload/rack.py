"""The experts on the device. Each has a slot, which kernels find through a table of addresses.

The last slots lie in blocks of their own, whose memory can be lent to a long prompt's step as scratch. Slots are
written and read on one stream, so an expert can be evicted while a queued kernel has yet to read it.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.formats import Storage
from rorqual.kernels import experts as twins
from rorqual.kernels.cuda import experts as tuned
from rorqual.kernels.cuda import tiles
from rorqual.kernels.cuda.product import Routing
from rorqual.kernels.experts import SwiGLU
from rorqual.kernels.ferry import Asked
from rorqual.offload.form import Form

WAVE = 12
"""The most experts that come in for one round of products. Those that earn no slot use this many spare ones."""
STAGES = 4
"""Copies land here to be tiled, so that the bus goes on while a round's products run."""
BLOCK_SLOTS = 32


class Delivery(NamedTuple):
    slot: int
    stored: Tensor
    """An expert in RAM."""
    starts: Sequence[int]
    """Of its parts."""


class Rack:
    """For the twins, which read experts as the checkpoint stores them. The spare slots have negative numbers."""

    tuned = False
    invariant = False
    """As the kernels are. Only tuned ones can be."""

    def __init__(self, form: Form, slots: int, lendable: int, spare: int, device: torch.device) -> None:
        self._form, self._device, self.spare = form, device, spare
        self.kept = slots - lendable
        """The slots that are never lent."""
        self._ends = [*range(self.kept, slots, BLOCK_SLOTS), slots]
        self._blocks = [self._allocate(self.kept + spare)]
        self._slots = dict(enumerate(self._blocks[0], -spare))
        self.resize(slots)

    @property
    def open(self) -> int:
        return self._ends[len(self._blocks) - 1]

    def address(self, slot: int) -> int:
        return self._slots[slot].data_ptr()

    def resize(self, most: int) -> None:
        """Have as many slots as whole blocks and the device's memory allow, up to `most`. It frees idle scratch."""
        blocks = max(1, sum(end <= most for end in self._ends))
        del self._blocks[blocks:]
        self._slots = {slot: memory for slot, memory in self._slots.items() if slot < self.open}
        if self._device.type == "cuda":  # PyTorch would hold on to the blocks, or to the scratch, and take more.
            torch.cuda.empty_cache()
        with contextlib.suppress(torch.OutOfMemoryError):
            while len(self._blocks) < blocks:
                first = self.open
                self._blocks.append(self._allocate(self._ends[len(self._blocks)] - first))
                self._slots |= enumerate(self._blocks[-1], first)

    def put(self, deliveries: Sequence[Delivery]) -> None:
        """Queue the copies of experts. See `wait_for_copies`."""
        form = self._form
        for slot, stored, starts in deliveries:
            for out, part in zip(form.parts(self._slots[slot], form.starts), form.parts(stored, starts), strict=True):
                out.copy_(part, non_blocking=True)

    def wait_for_copies(self) -> None:
        """After this, the memory that was given to `put` may change."""
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def backlog(self) -> int:
        """How many of the copies have yet to end."""
        return 0

    def fill_terms(self, asked: Asked, table: Tensor, shared: SwiGLU | None, terms: Tensor) -> None:
        """Queue the terms of the experts that have an address in `table`, int64 [experts], and of the shared one."""
        (x, chosen, weights), places, form = asked, table.tolist(), self._form
        present = [expert for expert in chosen[chosen >= 0].unique().tolist() if places[expert]]
        by_address = {memory.data_ptr(): memory for memory in self._slots.values()} if present else {}
        for expert in present:
            token, term = torch.where(chosen == expert)
            mlp = form.packed(form.parts(by_address[places[expert]], form.starts))
            terms[token, term] = twins.expert(x[token], mlp, None, weights[token, term, None])
        if shared is not None:
            terms[:, -1] = twins.expert(x, shared, None, 1.0)

    def _allocate(self, slots: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(slots, self._form.device_bytes(tuned=self.tuned), dtype=torch.uint8, device=self._device)


class TiledRack(Rack):
    """For the tuned kernels. Copies run on a stream of their own, and each expert is tiled as it arrives."""

    tuned = True

    def __init__(self, form: Form, slots: int, lendable: int, spare: int, device: torch.device) -> None:
        super().__init__(form, slots, lendable, spare, device)
        self._copies = deque[torch.cuda.Event]()
        if device.type == "cuda":
            self._bus = torch.cuda.Stream(device)
            stages = torch.empty(STAGES, form.ram_bytes, dtype=torch.uint8, device=device)
            self._bus.wait_stream(torch.cuda.current_stream(device))  # Which may have had this memory before.
            stages.record_stream(self._bus)
            self._stages = itertools.cycle([(stage, torch.cuda.Event()) for stage in stages])

    def put(self, deliveries: Sequence[Delivery]) -> None:
        if self._device.type != "cuda":
            for delivery in deliveries:
                self._tile(*delivery)
            return
        bus, main = self._bus, torch.cuda.current_stream(self._device)
        for slot, stored, starts in deliveries:
            stage, emptied = next(self._stages)
            emptied.wait(bus)
            torch.cuda.set_stream(bus)  # `torch.cuda.stream` takes longer than all the rest.
            try:
                stage.copy_(stored, non_blocking=True)
            finally:
                torch.cuda.set_stream(main)
            self._copies.append(filled := bus.record_event())
            filled.wait(main)
            self._tile(slot, stage, starts)
            emptied.record(main)
        self.backlog()  # It lets go of old events.

    def wait_for_copies(self) -> None:
        if self._device.type == "cuda":
            self._bus.synchronize()

    def backlog(self) -> int:
        while self._copies and self._copies[0].query():
            self._copies.popleft()
        return len(self._copies)

    def fill_terms(self, asked: Asked, table: Tensor, shared: SwiGLU | None, terms: Tensor) -> None:
        routing = Routing(asked.chosen, asked.weights, partial=True, places=table)
        mlp, starts = self._form.mlp, tuple(self._form.tiled_starts)
        tuned.fill_terms(asked.x, routing, len(table), mlp, shared, terms, starts, invariant=self.invariant)

    def _tile(self, slot: int, stored: Tensor, starts: Sequence[int]) -> None:
        matrices = zip(starts[::2], starts[1::2], self._form.tiled_starts, self._form.mlp[:3], strict=True)
        placed = [tiles.Placed(weight, scale, at, each.rows, each.columns) for weight, scale, at, each in matrices]
        tiles.tile_together(Storage.FP4, placed, stored, stored, self._slots[slot])
