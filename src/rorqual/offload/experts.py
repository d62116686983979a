"""Routed experts in three tiers: the rack on the device, the shelf in RAM, and the checkpoint's files.

Each layer posts its choices to the host, and goes on with the experts that the rack has. Meanwhile the host fetches the
others in rounds, and shares each round between the bus and the CPU. Every expert writes its own terms, so the order in
which they arrive changes nothing. One thread at a time may run steps, on one CUDA stream.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rorqual.cache.step import Step
from rorqual.cache.transfers import to_device
from rorqual.kernels.experts import SwiGLU
from rorqual.kernels.ferry import Asked
from rorqual.kernels.pauses import pause
from rorqual.offload import placement
from rorqual.offload.form import Form, Stack, find_stacks
from rorqual.offload.host import Host
from rorqual.offload.mailbox import Desk, Mailbox
from rorqual.offload.placement import ExpertPlaces
from rorqual.offload.rack import WAVE, Delivery, Rack, TiledRack
from rorqual.offload.ranking import Popularity, Scores, Seats
from rorqual.offload.rates import cpu_shares, measure
from rorqual.offload.shelf import Held, Shelf
from rorqual.progress import Advance, progress_bar
from rorqual.weights.checkpoint import Checkpoint
from rorqual.weights.numerics import EXACT, Numerics
from rorqual.weights.placement import host_table
from rorqual.weights.source import Source

log = logging.getLogger(__name__)

INTERLUDE_SECONDS = 0.5
"""How long a prompt's step goes on before it lets others decode. It notices between rounds."""
ROUND = 4 * WAVE
"""The most experts that are shared between the bus and the CPU at once."""
SURPLUS = 0.25
"""Rates vary. So until the last round the bus gets this much of a round in advance, and the next makes up for it."""
_RECENT_EXPERTS = 8192


@dataclasses.dataclass
class Counts:
    """Of distinct experts in a layer and a step."""

    hit: int = 0
    in_ram: int = 0
    read: int = 0
    """From disk."""
    copied: int = 0
    """Of the last two. The CPU computed the others."""
    seconds: float = 0.0
    """Spent on misses."""
    seconds_each: float = 0.0
    """What decoding has lately spent on misses, for each expert that it asked for."""

    @property
    def missed(self) -> int:
        return self.in_ram + self.read

    @property
    def asked(self) -> int:
        return self.hit + self.missed

    def by_tier(self) -> dict[str, int]:
        return {"device": self.hit, "ram": self.in_ram, "disk": self.read}


class _Request(NamedTuple):
    stack: Stack
    asked: Asked
    terms: Tensor
    mailbox: Mailbox


@dataclasses.dataclass
class _Misses:
    """Of a request."""

    keys: list[int]
    left: dict[int, int]
    """The uses of those that nobody has begun."""
    pairs: dict[int, list[int]]
    """Of each key, if the host can compute them."""
    busy: float = 0.0
    """The seconds of work that the CPU has just begun."""


class Offloaded(nn.Module):
    """Stands for a layer's stack of `Experts`."""

    def __init__(self, offload: "Offload", stack: Stack) -> None:
        super().__init__()
        self.offload, self.stack = offload, stack

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, shared: SwiGLU, step: Step) -> Tensor:
        return self.offload.mix(self.stack, Asked(x, chosen, weights), shared, step)


def offload_of(model: nn.Module) -> "Offload | None":
    return next((module.offload for module in model.modules() if isinstance(module, Offloaded)), None)


class Offload:
    def __init__(
        self, source: Source, tensors: Iterable[str], places: ExpertPlaces, numerics: Numerics, device: torch.device
    ) -> None:
        """For the routed experts among the names in `tensors`."""
        config, dtype, slots = source.config, numerics.dtype, places.rack_slots
        self.stacks, self._names = find_stacks(tensors)
        self.places, self.counts, self._device, keys = places, Counts(), device, len(self._names)
        self._form = form = Form(config, quantises_inputs=numerics.quantises_inputs)
        self._popularity = popularity = Popularity(keys)
        self.seats = Seats(keys, slots or 0, lambda: popularity.scores)
        kind = TiledRack if numerics.ops.tuned else Rack
        self._rack = kind(form, slots or 0, places.lendable_slots, 0 if slots is None else WAVE, device)
        self._rack.invariant = numerics.ops.invariant
        self.seats.open = self._rack.open
        worth_in_ram = functools.partial(_worth_in_ram, popularity, self.seats, self._rack.kept)
        self.shelf = Shelf(source, self._names, form, places.shelf_slots, device, worth_in_ram)
        self._host = Host(form, self.shelf, exact=numerics == EXACT or numerics.quantises_inputs)
        self._addresses = host_table((8 * keys,), device).view(torch.int64)
        """Of each key in the rack, or 0. A layer's are read as it posts, and no other layer has posted since."""
        self._address_of = self._addresses.numpy()
        self._table = torch.empty(max(len(stack.keys) for stack in self.stacks), dtype=torch.int64, device=device)
        self._desk = Desk(config, places.decode_tokens, dtype, device)
        self._decoding = Mailbox(config, places.decode_tokens, places.decode_tokens, dtype, device, polled=True)
        self._prompting = Mailbox(config, places.step_tokens, places.host_tokens, dtype, device)
        self._mailbox = self._decoding
        self._interlude: Callable[[], None] | None = None
        self._decoded_at, self._lent_for = 0.0, placement.SHORT_TOKENS
        experts = (places.shelf_slots if isinstance(source, Checkpoint) else keys) + self._rack.open
        with progress_bar("Placing experts", experts * sum(form.sizes), in_bytes=True) as advance:
            self._fill(source, advance)
        self.rates = rates = measure(self.shelf, self._rack, self._host, self._prompting)
        log.info("A missed expert takes %.2f ms to copy, or %.2f ms on the CPU.", 1e3 * rates.copy, 1e3 * rates.compute)

    def _fill(self, source: Source, advance: Advance) -> None:
        """Every layer gets the same share of each tier. The shelf starts with what the rack may lack."""
        shares = np.concatenate([np.arange(len(stack.keys)) / len(stack.keys) for stack in self.stacks])
        order, size, shelf = np.argsort(shares, kind="stable"), sum(self._form.sizes), self.shelf
        if isinstance(source, Checkpoint):
            first = np.sort(np.roll(order, -self._rack.kept)[: shelf.seats.open]).tolist()
            for ready in shelf.rounds(first, lambda _: 0, WAVE):
                advance(size * len(ready))
        else:
            shelf.generate(source, self._names, advance)
        slots = {key: slot for slot, key in enumerate(order[: self._rack.open].tolist())}
        for ready in shelf.rounds(sorted(slots), lambda _: -math.inf, WAVE):
            self._put([(held, slots[held.key]) for held in ready])
            self._rack.wait_for_copies()
            advance(size * len(ready))

    @contextlib.contextmanager
    def step(self, prompt_tokens: int, interlude: Callable[[], None] | None) -> Iterator[None]:
        """Around a step. One with a prompt calls `interlude` now and then, which may run a step without."""
        outer = self._mailbox, self._interlude
        nested = self._mailbox is self._prompting
        if not nested:
            self._lend(prompt_tokens)
        self._mailbox, self._interlude = (self._prompting, interlude) if prompt_tokens else (self._decoding, None)
        counts, asked, seconds = self.counts, self.counts.asked, self.counts.seconds
        try:
            with self._popularity.interrupted() if nested else contextlib.nullcontext():
                yield
        finally:
            self._host.wait()
            self._mailbox, self._interlude = outer
        if not prompt_tokens:
            self._decoded_at, asked = time.perf_counter(), counts.asked - asked
            counts.seconds_each += (counts.seconds - seconds - asked * counts.seconds_each) / max(
                asked, _RECENT_EXPERTS
            )

    def forget(self) -> None:
        """The steps so far were made up."""
        self._popularity.forget(len(self._names))
        vars(self.counts).update(vars(Counts()))

    def mix(self, stack: Stack, asked: Asked, shared: SwiGLU, step: Step) -> Tensor:
        """`ops.experts`."""
        mailbox, table, shape = self._mailbox, self._table[: len(stack.keys)], asked.chosen.shape
        if shape[0] > self.places.decode_tokens:  # As when the model is called on whole sequences.
            mailbox = self._prompting
        if mailbox is self._decoding:
            kept, terms = self._desk.asked(*shape), self._desk.terms(*shape)
            copy = kept
        else:
            kept = Asked(asked.x, torch.empty_like(asked.chosen), torch.empty_like(asked.weights))
            copy, terms = kept._replace(x=asked.x[:0]), asked.x.new_empty(shape[0], shape[1] + 1, asked.x.shape[1])
        addresses = self._addresses[stack.keys.start : stack.keys.stop]
        step.ops.post(asked, step.tokens.position, addresses, mailbox.asked(*shape), copy, table, terms, mailbox.ready)
        if mailbox.posted is not None:
            pause(mailbox.posted.record)
        with self._withdrawing(mailbox):
            self._rack.fill_terms(kept, table, shared, terms)
        pause(functools.partial(self._serve, _Request(stack, kept, terms, mailbox)))
        step.ops.collect(mailbox.tensors["results"], mailbox.tensors["pairs"], terms)
        return terms

    @contextlib.contextmanager
    def _withdrawing(self, mailbox: Mailbox) -> Iterator[None]:
        """Between posting a request and reading it. After a failure the next step would take it for its own."""
        try:
            yield
        except BaseException:
            self._host.wait()  # The GPU may be waiting for the layer before.
            mailbox.withdraw()
            raise

    def _serve(self, request: _Request) -> None:
        with self._withdrawing(request.mailbox):
            misses = self._receive(request)
        while True:
            if self._is_interlude_due():
                assert self._interlude is not None
                self._interlude()
                self._decoded_at = time.perf_counter()
            if not misses.left:
                break
            self._fetch(request, misses)
        if not self._can_leave(request.mailbox):
            self._host.wait()

    def _receive(self, request: _Request) -> _Misses:
        keys, mailbox, (tokens, active) = request.stack.keys, request.mailbox, request.asked.chosen.shape
        if request.stack is self.stacks[0]:
            self._popularity.begin_step(tokens)
            self.seats.begin_step()
            self.shelf.seats.begin_step()
            self.seats.rank()
        begun = self._begin_at_once(keys, mailbox, active) if tokens == 1 else 0
        if not begun:
            self._host.wait()  # It joins in what is left of the layer before.
        uses, pairs = mailbox.read(tokens, active, keys.start, begun)
        self._popularity.note(uses)
        missing = {key: count for key, count in uses.items() if not self._address_of.item(key)}
        misses = _Misses(list(missing), missing, pairs, begun and begun * self.rates.compute)
        self.counts.hit += len(uses) - len(missing)
        self.counts.in_ram += begun
        self.counts.seconds += misses.busy
        for pair in mailbox.pairs[1 : 1 + begun].tolist():
            del missing[keys.start + mailbox.chosen.item(pair)]
        return misses

    def _begin_at_once(self, keys: range, mailbox: Mailbox, active: int) -> int:
        """Start the CPU on its share of one token's misses, among those in RAM that would earn no slot."""
        if self._rack.invariant:
            return 0
        own, rates, popularity = slice(keys.start, keys.stop), self.rates, self._popularity
        passing = popularity.scores[own] <= popularity.score_for(self.seats.price() + rates.toll)
        slots = np.where(passing, self.shelf.seats.slot_of[own], -1)
        return self._host.start_on_request(mailbox, self._address_of[own], slots, cpu_shares(rates, active))

    def _can_leave(self, mailbox: Mailbox) -> bool:
        """Whether the GPU can wait for the CPU by itself, while this thread queues the next layer."""
        return mailbox is self._decoding and self._rack.tuned and not self._host.needs_help

    def _is_interlude_due(self) -> bool:
        return self._interlude is not None and time.perf_counter() - self._decoded_at > INTERLUDE_SECONDS

    def _fetch(self, request: _Request, misses: _Misses) -> None:
        """Queue or compute the terms of the misses that are left, and strike them off, until an interlude is due."""
        start = end = time.perf_counter() + misses.busy
        mailbox, (tokens, active), counts, left = request.mailbox, request.asked.chosen.shape, self.counts, misses.left
        # The CPU rounds in another way than the GPU.
        rates = self.rates if misses.pairs and not self._rack.invariant else self.rates._replace(compute=math.inf)
        rounds = self.shelf.rounds(list(left), self._popularity.claim_of, ROUND, self._is_interlude_due, misses.keys)
        try:
            for ready in rounds:
                held = {each.key: each for each in ready}
                slots, uses = self._admit(held, rates.toll / tokens), {key: left.pop(key) for key in held}
                # Copies may outlast the round, unless the disk is about to overwrite them or they would pile up.
                spills = rates.compute < math.inf and all(each.slot < self.shelf.seats.open for each in ready)
                queued = self._rack.backlog() - (SURPLUS * len(ready) if left and spills else 0)
                (copied, computed), misses.busy = rates.after(queued, misses.busy).share(uses, slots), 0
                if computed:
                    own = [misses.pairs[key] for key in computed]
                    self._host.start(mailbox, active, [held[key].slot for key in computed], own)
                    end = time.perf_counter() + (rates.compute * len(computed) if self._can_leave(mailbox) else 0)
                for first in range(0, len(copied), WAVE):
                    wave = enumerate(copied[first : first + WAVE])
                    self._copy(request, [(held[key], slots.get(key, -1 - at)) for at, key in wave])
                if left or not self._can_leave(mailbox):
                    self._host.wait()
                # After the last round the next layer's request shows that they are done.
                if left and not spills:
                    self._rack.wait_for_copies()
                read = sum(each.was_read for each in ready)
                counts.read += read
                counts.in_ram += len(ready) - read
                counts.copied += len(copied)
        except BaseException:
            self._host.wait()
            rounds.close()
            raise
        counts.seconds += max(time.perf_counter(), end) - start

    def _admit(self, keys: Iterable[int], toll: float) -> dict[int, int]:
        """The slots that some of these earn in the rack. An interlude may have put one there already."""
        seats, popularity = self.seats, self._popularity
        absent = (key for key in keys if seats.slot_of.item(key) < 0)
        claims = ((key, seats.claim(popularity.claim_of(key) - toll, popularity.is_used)) for key in absent)
        return {key: slot for key, slot in claims if slot is not None}

    def _copy(self, request: _Request, wave: list[tuple[Held, int]]) -> None:
        self._put(wave)
        keys = request.stack.keys
        table = np.zeros(len(keys), np.int64)
        for held, slot in wave:
            table[held.key - keys.start] = self._rack.address(slot)
        self._rack.fill_terms(request.asked, to_device(torch.from_numpy(table), self._device), None, request.terms)

    def _put(self, wave: list[tuple[Held, int]]) -> None:
        seated, shelf = [(held.key, slot) for held, slot in wave if slot >= 0], self.shelf
        for _, slot in seated:
            self._evict(slot)
        self._rack.put([Delivery(slot, shelf.memory[held.slot], shelf.starts(held.slot)) for held, slot in wave])
        for key, slot in seated:
            self.seats.seat(key, slot)
            self._address_of[key] = self._rack.address(slot)

    def _evict(self, slot: int) -> None:
        if (key := self.seats.vacate(slot)) >= 0:
            self._address_of[key] = 0

    def _lend(self, prompt_tokens: int) -> None:
        """PyTorch can seldom use one long step's scratch for another of a different length, so it is freed."""
        if (tokens := max(prompt_tokens, placement.SHORT_TOKENS)) != self._lent_for:
            self._lent_for = tokens
            self._rack.resize((self.places.rack_slots or 0) - self.places.lent(tokens))
            for slot in range(self._rack.open, self.seats.open):
                self._evict(slot)
            self.seats.open = self._rack.open
            self.seats.begin_step()


def _worth_in_ram(popularity: Popularity, rack: Seats, kept: int) -> Scores:
    """RAM is wasted on an expert that the rack has, unless its slot there may be lent."""
    return np.where((rack.slot_of >= 0) & (rack.slot_of < kept), -1, popularity.scores)
