"""Notices that a rank has failed, died or frozen, whatever the others are doing.

Each rank has a lifeline to rank 0. When one breaks, rank 0 cuts them all, and the other ranks end their processes. That
in turn breaks any collective that rank 0 is in. A rank that fails says why and waits for the cut, so that the first
error to arrive is the cause and not one of its effects.
"""

import contextlib
import selectors
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping

import torch

from rorqual import errors
from rorqual.parallel.links import Link, frame

BEAT_SECONDS = 1.0
FROZEN_BEATS = 60
"""Rank 0 gives up a rank that has missed this many. A pause of its own, as in a debugger, counts as one."""
STARTING_BEATS = 600
"""For a rank's first. Importing PyTorch from a network's disk can take minutes."""
_BEAT, _DONE = frame("beat"), frame("done")


class RankError(errors.RorqualError):
    """A rank has died or can't be reached."""


class Watch:
    def __init__(self, rank: int, lifelines: Mapping[int, Link], on_fault: Callable[[Exception], None]) -> None:
        """`on_fault` is called once at most, on the watch's thread."""
        self._rank, self._lifelines, self._on_fault = rank, lifelines, on_fault
        self.fault: Exception | None = None
        self._leaving = False
        self._limit: float | None = None
        self.waited = 0.0
        """The seconds for which some work has made no progress. Whoever sees any sets it to 0."""
        self.probe: Callable[[], Exception | None] | None = None
        """Finds a fault of this rank's own that raises no error."""
        self._thread = threading.Thread(target=self._main, name="rorqual-watch", daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> None:
        """Until there is a fault, or nobody is left to watch."""
        self._thread.join(seconds)

    @contextlib.contextmanager
    def limiting(self, seconds: float) -> Iterator[None]:
        """It is a fault if the block makes no progress for this long, even though all ranks live."""
        self.waited, self._limit = 0, seconds
        try:
            yield
        finally:
            self._limit = None

    def leave(self, error: BaseException | None, seconds: float) -> None:
        """Stop. Without an error, rank 0 gives the others `seconds` to finish."""
        self._leaving = True
        if self._rank:
            self._say(_DONE if error is None else frame(_last_words(self._rank, error)))
        if self._rank or error is None:
            self.wait(seconds)
        for lifeline in self._lifelines.values():
            lifeline.cut()
        self._thread.join()

    def _say(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self._lifelines[0].send(message)

    def _main(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, lifeline in self._lifelines.items():
                selector.register(lifeline, selectors.EVENT_READ, rank)
            fault = self._listen(selector)
        if fault is not None and not self._leaving:
            self.fault = fault
            self._on_fault(fault)
        for lifeline in self._lifelines.values():
            lifeline.cut()

    def _listen(self, selector: selectors.BaseSelector) -> Exception | None:
        patience, next_beat = dict.fromkeys(self._lifelines, STARTING_BEATS), 0.0
        while patience:
            reported = None
            for key, _ in selector.select(next_beat - time.monotonic()):
                rank, lifeline = key.data, self._lifelines[key.data]
                try:
                    message, patience[rank] = lifeline.receive(), FROZEN_BEATS
                except OSError:
                    return RankError(f"Rank {rank} has died, or can't be reached. The system may have run out of RAM.")
                if message == "done":
                    selector.unregister(lifeline)
                    del patience[rank]
                    lifeline.cut()
                elif message != "beat":
                    reported = reported or _rebuilt(*message)
            if reported is not None:
                return reported
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + BEAT_SECONDS
                self.waited += BEAT_SECONDS
                if (limit := self._limit) is not None and self.waited > limit:
                    return RankError(f"The ranks are stuck: a step has made no progress for {limit:.0f} s.")
                if self.probe is not None and (found := self.probe()) is not None:
                    if not self._rank:
                        return found
                    self.probe = None
                    self._say(frame(_last_words(self._rank, found)))
                for rank in patience:
                    patience[rank] -= 1
                    if not self._rank and patience[rank] < 0:
                        return RankError(f"Rank {rank} has not answered for {FROZEN_BEATS * BEAT_SECONDS:.0f} s.")
                    with contextlib.suppress(OSError):  # Reading will tell.
                        self._lifelines[rank].send(_BEAT, wait=False)
        return None


def _last_words(rank: int, error: BaseException) -> tuple[str, str, str]:
    """The name of a class of error, its message, and a traceback if it is not the user's to fix."""
    if isinstance(error, errors.RorqualError):
        return type(error).__name__, f"On rank {rank}: {error}", ""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "CapacityError", f"Rank {rank} ran out of memory. Free some, or lower its budget. {error}", ""
    return "RankError", f"Rank {rank} failed: {error!r}", "".join(traceback.format_exception(error))


def _rebuilt(kind: str, message: str, trace: str) -> Exception:
    if trace:  # A fault of the program's own is shown with its traceback.
        error = RuntimeError(message)
        error.add_note(trace)
        return error
    known = getattr(errors, kind, None)
    return (known if isinstance(known, type) and issubclass(known, errors.RorqualError) else RankError)(message)
