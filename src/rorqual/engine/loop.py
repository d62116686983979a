"""The engine's thread. It alone touches the scheduler and the device; other threads talk to it through a queue.

It runs one step ahead: the next step is queued before the last one's results are read, so the device never waits for
the host. A sequence that turns out to have stopped has then run one token too many, which is dropped. Every sequence
that was submitted is ended, whatever happens.
"""

import itertools
import logging
import math
import queue
import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from rorqual.cache.outer import FETCHES
from rorqual.engine.reuse import Reuse
from rorqual.engine.runner import Launched, Runner
from rorqual.engine.scheduler import Batch, Scheduler
from rorqual.engine.sequence import Sequence
from rorqual.errors import CapacityError, ModelError, RequestError

log = logging.getLogger(__name__)

_CLOSED = "The engine was closed before this request finished."
_NOT_FINITE = "The model's logits for this request are not finite. Its weights may be damaged; fetch them again."


@dataclass(frozen=True)
class StepReport:
    finished_at: float
    """By `time.perf_counter`."""
    prefill_tokens: int
    decode_rows: int
    parked: int
    """How many sequences were moved to RAM to make room for it."""


class Loop:
    def __init__(self, runner: Runner, scheduler: Scheduler, reuse: Reuse) -> None:
        self.runner, self.scheduler, self.reuse = runner, scheduler, reuse
        scheduler.find = reuse.find
        self.on_step: Callable[[StepReport], None] | None = None
        """Called in this thread after each step, before the step's tokens are handed on."""
        self._live: set[Sequence] = set()
        self._inbox: queue.SimpleQueue[list[Sequence] | Sequence | None] = queue.SimpleQueue()
        """Sequences to add (or none, to wake it), one to cancel, or None to close. A finaliser may put here."""
        self._door = threading.RLock()
        self._closed = self._failed = False
        # Python joins other threads before its exit handlers run, and one of those is what closes this.
        self._thread = threading.Thread(target=self._main, name="rorqual-engine", daemon=True)
        self._thread.start()

    def submit(self, sequences: list[Sequence]) -> None:
        """They reach the scheduler together."""
        with self._door:
            if self._closed:
                raise RequestError("This engine is closed. Make a new one.")
            self._inbox.put(sequences)

    def cancel(self, sequence: Sequence) -> None:
        if not sequence.ended.is_set():
            self._inbox.put(sequence)

    def close(self) -> None:
        """End every request with an error, after the step in progress, and let go of the model and the cache."""
        with self._door:
            self._closed = True
            self._inbox.put(None)
        # A finaliser can run on any thread, and the engine's thread waits for those of the stores as it ends.
        if not threading.current_thread().name.startswith("rorqual-"):
            self._thread.join()

    def _main(self) -> None:
        device = self.runner.device
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            self._serve()
            if device.type == "cuda":
                torch.cuda.synchronize()
        finally:
            self.close()
            while not self._inbox.empty():
                self._read_inbox(wait=False)
            for sequence in self._live:
                sequence.end(RequestError(_CLOSED))
            self._live.clear()
            self.reuse.close()
            del self.runner, self.scheduler, self.reuse

    def _serve(self) -> None:
        previous: Launched | None = None
        idle = True
        while self._read_inbox(wait=idle):
            # With nothing queued and nothing to publish, only a message can change what the scheduler finds.
            idle = previous is None and not self.reuse.busy
            previous = self._step(previous)
            idle &= previous is None and not self.reuse.busy and not self._failed
        for sequence in list(self._live):
            self._end(sequence, RequestError(_CLOSED))
        self._step(previous)

    def _read_inbox(self, *, wait: bool) -> bool:
        """Returns whether to go on."""
        while wait or not self._inbox.empty():
            message, wait = self._inbox.get(), False
            if message is None:
                return False
            if isinstance(message, Sequence):
                self._end(message, RequestError("This request was cancelled."))
                continue
            self._live.update(message)
            for sequence in message:
                self.scheduler.add(sequence)
        return True

    def _step(self, previous: Launched | None) -> Launched | None:
        """Queue a step, and then hand on the results of the one before it."""
        self.reuse.prefetch(itertools.islice(self.scheduler.waiting, FETCHES), self._wake)
        batch, launched, failure, ripe = self.scheduler.schedule(), None, None, self.reuse.ripe()
        try:
            launched = self.runner.launch(batch, self.reuse) if batch.runs else None
        except Exception as error:
            failure = error
        if previous is not None:
            try:
                self._collect(previous)
            except Exception as error:
                self._fail(previous.batch.sequences, error)
        self.reuse.publish(ripe)
        self._failed = failure is not None
        if failure is not None:
            self._fail(batch.involved(), failure)
        for sequence, cause in launched.failed if launched is not None else ():
            self._fail([sequence], cause)
        return launched

    def _wake(self) -> None:
        self._inbox.put([])

    def _collect(self, launched: Launched) -> None:
        now = launched.wait()
        for sequence in launched.unsound():
            self.reuse.spoil(sequence)
        self._report(launched.batch, now)
        for sequence, scores in launched.prompt_logprobs:
            if scores.isnan().any():
                self._end(sequence, ModelError(_NOT_FINITE))
            elif sequence in self._live:
                sequence.prompt_logprobs += scores.tolist()
        if launched.tokens is None or launched.logprobs is None:
            return
        tokens, logprobs = launched.tokens.tolist(), launched.logprobs.tolist()
        ids, values = (part.tolist() for part in launched.alternatives) if launched.alternatives else ([], [])
        for row, sequence in enumerate(launched.sampling):
            if sequence not in self._live:
                continue
            if math.isnan(logprobs[row]):
                self._end(sequence, ModelError(_NOT_FINITE))
                continue
            if count := sequence.request.top_logprobs:
                sequence.top_logprobs.append(dict(zip(ids[row][:count], values[row][:count], strict=True)))
            if sequence.add(tokens[row], logprobs[row], now):
                self._end(sequence)

    def _report(self, batch: Batch, now: float) -> None:
        if batch.prefill_tokens:
            for sequence, run in zip(batch.sequences, batch.runs, strict=True):
                sequence.prefilled = min(run.stop, sequence.prompt_tokens)
        if (on_step := self.on_step) is not None:
            on_step(StepReport(now, batch.prefill_tokens, batch.decode_rows, len(batch.parked)))

    def _fail(self, sequences: Iterable[Sequence], cause: Exception) -> None:
        out_of_memory = isinstance(cause, torch.OutOfMemoryError | MemoryError)
        if not out_of_memory:
            log.error("A step failed, and the requests that depend on it.", exc_info=cause)
        traceback.clear_frames(cause.__traceback__)  # They hold the step's scratch memory.
        for sequence in sequences:
            error = (
                CapacityError("A step ran out of memory. Free some, or lower gpu_memory or max_num_batched_tokens.")
                if out_of_memory
                else RuntimeError(f"The step that ran this request failed: {cause!r}")
            )
            error.__cause__ = cause
            self.reuse.spoil(sequence)
            self._end(sequence, error)

    def _end(self, sequence: Sequence, error: Exception | None = None) -> None:
        if sequence in self._live:
            self._live.remove(sequence)
            self.reuse.ending(sequence)
            self.scheduler.remove(sequence)
            sequence.end(error)
