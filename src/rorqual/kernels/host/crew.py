"""The threads that share a job's items, without the GIL.

Items are numbered by *tickets* that only ever rise, across phases and jobs. A thread takes the next ticket if it is
below `OPEN`, and whoever finishes a phase's last item opens the next phase. So nobody waits while holding an item, no
phase waits for a thread to arrive, and the caller can do everything alone. A thread reads the job only while it holds
a ticket.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rorqual.kernels.host import native
from rorqual.kernels.host.native import atomic_add, atomic_load, atomic_replace, atomic_swap, compiled, now, pointer
from rorqual.kernels.host.work import JOB, PHASES, SCRATCH_BYTES, count_items, describe_job, do_item

# Byte offsets in the crew's memory. What different threads write is two cache lines apart: they travel in pairs.
NEXT, DONE, OPEN, PHASE, PHASE_START, THREADS, STOP, SEATS = 0, 128, 256, 264, 272, 280, 288, 384
# Each thread has a seat. The first is the caller's.
ASLEEP, LOCK, CLOCK, SCRATCH = 0, 8, 128, 256
SEAT_BYTES = SCRATCH + SCRATCH_BYTES

SPIN_NS = 10_000_000
"""How long a thread looks for work before it sleeps: a whole decode step in which no expert misses."""
PATIENCE_NS = 100_000
"""How long a thread looks for work before it offers its core, which one that holds an item may need."""
FAN_OUT = 4
"""Waking a thread takes microseconds, so each wakes only a few others."""


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    memory = np.zeros(size + 128, np.uint8)
    return memory[-memory.ctypes.data % 128 :][:size]


class Crew:
    """`threads` counts the caller, who works inside `finish`."""

    def __init__(self, threads: int) -> None:
        self.jobs = np.zeros(1, JOB)
        """The one job. It may change only between `finish` and `begin`."""
        self._memory = aligned_zeros(SEATS + threads * SEAT_BYTES)
        self.address, self._entries = self._memory.ctypes.data, _compile()
        self._entries.prepare(self.address, threads)
        self._workers: list[threading.Thread] = []
        try:
            for index in range(1, threads):
                arguments = self.address, self.jobs, index
                worker = threading.Thread(None, self._entries.serve, f"rorqual-experts-{index}", arguments, daemon=True)
                worker.start()
                self._workers.append(worker)
        except BaseException:
            self.close()
            raise

    def begin(self, *arrays: NDArray[Any]) -> bool:
        """Opens the job, unless `describe_job` refuses these arrays."""
        return self._entries.begin(self.address, self.jobs, *arrays)

    def finish(self) -> None:
        self._entries.serve(self.address, self.jobs, 0)

    def close(self) -> None:
        self.finish()
        self._entries.stop(self.address)
        for worker in self._workers:
            worker.join()
        self._entries.release(self.address)


class _Entries(NamedTuple):
    prepare: Callable[..., None]
    begin: Callable[..., bool]
    serve: Callable[..., None]
    stop: Callable[..., None]
    release: Callable[..., None]


@functools.cache
def _compile() -> _Entries:
    jobs, out = np.zeros(1, JOB), np.zeros((1, 1), np.uint16)
    inputs: list[Any] = [out.copy(), np.zeros(1, np.int32), np.zeros(1, np.float32), np.zeros((1, 6), np.int64)]
    for array in inputs:
        array.flags.writeable = False  # So that both kinds are taken.
    return _Entries(
        native.entry(_prepare, 0, 0),
        native.entry(begin_job, 0, jobs, *inputs, out),
        native.entry(_serve, 0, jobs, 0),
        native.entry(_stop, 0),
        native.entry(_release, 0),
    )


def _prepare(crew: int, threads: int) -> None:
    atomic_swap(crew + THREADS, threads)
    atomic_swap(crew + PHASE, PHASES)
    for index in range(threads):
        lock = native.allocate_lock()
        native.acquire_lock(lock, 1)
        atomic_swap(crew + SEATS + index * SEAT_BYTES + LOCK, lock)


def begin_job(crew: int, jobs: Any, x: Any, tokens: Any, weights: Any, addresses: Any, out: Any) -> bool:
    valid = describe_job(jobs[0], x, tokens, weights, addresses, out)
    if valid and len(tokens):
        _open_phase(crew, jobs[0], 0)
    return valid


def _serve(crew: int, jobs: Any, index: int) -> None:
    """A worker stays until the crew stops, and the caller until the job is done."""
    seat, job = crew + SEATS + index * SEAT_BYTES, jobs[0]
    idle_since = now(seat + CLOCK)
    while not (atomic_load(crew + STOP) if index else atomic_load(crew + PHASE) == PHASES):
        ticket = atomic_load(crew + NEXT)
        if ticket < atomic_load(crew + OPEN):
            if atomic_replace(crew + NEXT, ticket, ticket + 1):
                _wake_after(crew, index)
                phase, end = atomic_load(crew + PHASE), atomic_load(crew + OPEN)
                do_item(job, phase, ticket - atomic_load(crew + PHASE_START), seat + SCRATCH)
                if atomic_add(crew + DONE, 1) + 1 == end:
                    _open_phase(crew, job, phase + 1)
                idle_since = now(seat + CLOCK)
            continue
        idle = now(seat + CLOCK) - idle_since
        if idle > SPIN_NS and index:
            _sleep(crew, seat)
            _wake_after(crew, index)
            idle_since = now(seat + CLOCK)
        elif idle > SPIN_NS:
            native.usleep(50)
        elif idle > PATIENCE_NS:
            native.sched_yield()
        for _ in range(8):
            native.pause()


def _stop(crew: int) -> None:
    atomic_swap(crew + STOP, 1)
    for index in range(atomic_load(crew + THREADS)):
        _wake(crew + SEATS + index * SEAT_BYTES)


def _release(crew: int) -> None:
    for index in range(atomic_load(crew + THREADS)):
        native.free_lock(atomic_load(crew + SEATS + index * SEAT_BYTES + LOCK))


@compiled
def _open_phase(crew: int, job: Any, phase: int) -> None:
    if phase == PHASES and job.signal:
        signal = pointer(job.signal, np.int32)
        signal[0] = ~signal[0]
    end = atomic_load(crew + OPEN)
    atomic_swap(crew + PHASE_START, end)
    atomic_swap(crew + PHASE, phase)
    if phase < PHASES:
        atomic_swap(crew + OPEN, end + count_items(job, phase))
        _wake_after(crew, 0)


@compiled
def _sleep(crew: int, seat: int) -> None:
    atomic_swap(seat + ASLEEP, 1)
    # Whoever changed these just now may have seen this thread awake.
    if atomic_load(crew + STOP) or atomic_load(crew + NEXT) < atomic_load(crew + OPEN):
        _wake(seat)
    native.acquire_lock(atomic_load(seat + LOCK), 1)


@compiled
def _wake(seat: int) -> None:
    if atomic_load(seat + ASLEEP) and atomic_swap(seat + ASLEEP, 0):
        native.release_lock(atomic_load(seat + LOCK))


@compiled
def _wake_after(crew: int, index: int) -> None:
    for other in range(FAN_OUT * index + 1, min(FAN_OUT * (index + 1) + 1, atomic_load(crew + THREADS))):
        _wake(crew + SEATS + other * SEAT_BYTES)
