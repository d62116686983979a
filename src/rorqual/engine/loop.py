"""The engine's thread. It alone touches the scheduler and the device; other threads talk to it through a queue.

It runs one step ahead: the next step is queued before the last one's results are read, so the device never waits for
the host. A sequence that turns out to have stopped has then run one step too many, which is dropped. A constraint must
see a token before the next is drawn, so it does not run ahead of one. Every sequence that was submitted is ended,
whatever happens.

With offloaded experts the host has a part in every layer, so running ahead hands on each token a step late. It is done
only among decode steps, where it still hides the host's work between them. A prompt's step can take many seconds, and
the sequences that decode get steps of their own in the middle of it.
"""

import dataclasses
import itertools
import logging
import math
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future

import torch

from rorqual.engine.launched import Launched
from rorqual.engine.lookup import AHEAD_SEQUENCES
from rorqual.engine.reuse import Reuse
from rorqual.engine.runner import Runner
from rorqual.engine.scheduler import Batch, Scheduler
from rorqual.engine.sequence import Sequence
from rorqual.engine.status import Status, Totals, Usage
from rorqual.errors import CapacityError, ModelError, RequestError, RorqualError

log = logging.getLogger(__name__)

_CLOSED = "The engine was closed before this request finished."
_NOT_FINITE = "The model's logits for this request are not finite. Its weights may be damaged; fetch them again."


@dataclasses.dataclass(frozen=True)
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
        if runner.offload is not None and runner.can_be_interrupted:
            runner.interlude, scheduler.prompts_apart = self._interlude, True
        self.on_step: Callable[[StepReport], None] | None = None
        """Called in this thread after each step, before the step's tokens are handed on."""
        self._live: set[Sequence] = set()
        self._totals, self._collected_at = Totals(), 0.0
        self._fault: str | None = None
        self._inbox: queue.SimpleQueue[list[Sequence] | Sequence | Callable[[], None] | None] = queue.SimpleQueue()
        """Sequences to add (or none, to wake it), one to cancel, a job, or None to close. A finaliser may put here."""
        self._door = threading.RLock()
        self._closed = self._failed = False
        # Python joins other threads before its exit handlers run, and one of those is what closes this.
        self._thread = threading.Thread(target=self._main, name="rorqual-engine", daemon=True)
        self._thread.start()

    def submit(self, sequences: list[Sequence]) -> None:
        """They reach the scheduler together."""
        with self._door:
            if self._closed:
                raise (
                    RuntimeError(self._fault) if self._fault else RequestError("This engine is closed. Make a new one.")
                )
            self._inbox.put(sequences)

    def prepare(self, job: Callable[[Runner], None]) -> None:
        """Before any request: run a job in this thread, and wait for it. If it fails, the engine closes."""
        done = Future[None]()

        def run() -> None:
            try:
                job(self.runner)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._inbox.put(run)
        try:
            done.result()
        except BaseException:
            self.close()
            raise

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

    def status(self) -> Status:
        """Any thread may ask."""
        totals = dataclasses.replace(self._totals)
        with self._door:
            if self._closed:
                return Status(self._fault or "The engine is closed.", 0, 0, 0, 0, {}, totals)
            scheduler, pages, layout = self.scheduler, self.scheduler.pages, self.runner.layout
            device = Usage(pages.filled * layout.page_bytes, pages.count * layout.page_bytes)
            counts = len(scheduler.running), len(scheduler.parked), len(scheduler.waiting)
            held = (pages.count - pages.free) * layout.page_tokens
            experts = {} if self.runner.offload is None else self.runner.offload.counts.by_tier()
            return Status(None, *counts, held, {"device": device, **self.reuse.usage()}, totals, experts)

    def _main(self) -> None:
        device = self.runner.device
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            self._serve()
            if device.type == "cuda":
                torch.cuda.synchronize()
        except Exception as error:
            log.exception("The engine has stopped.")
            self._fault = f"The engine has stopped: {error!r}"
        finally:
            self.close()
            while not self._inbox.empty():
                self._read_inbox(wait=False)
            for sequence in self._live:
                sequence.end(RequestError(_CLOSED) if self._fault is None else RuntimeError(self._fault))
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
            self._obey(message)
        return True

    def _obey(self, message: list[Sequence] | Sequence | Callable[[], None]) -> None:
        if callable(message):
            message()
        elif isinstance(message, Sequence):
            self._end(message, RequestError("This request was cancelled."))
        else:
            self._live.update(message)
            for sequence in message:
                self.scheduler.add(sequence)

    def _step(self, previous: Launched | None) -> Launched | None:
        """Queue a step, and then hand on the results of the one before it."""
        soon = itertools.islice(self.scheduler.waiting, self.scheduler.slots.free + AHEAD_SEQUENCES)
        self.reuse.prefetch(soon, self._wake)
        # With offloading, a prompt's step returns only near its end, and other steps run in the middle of it.
        prompting = previous is not None and previous.batch.prefill_tokens > 0
        apart = self.runner.offload is not None and (prompting or not self.scheduler.only_decodes)
        if previous is not None and (apart or any(s.request.constraint is not None for s in previous.sampling)):
            self._read(previous)
            previous = None
        if apart:  # An interlude publishes too, which would upset an older mark.
            self.reuse.publish(self.reuse.ripe())
        return self._launch(self.scheduler.schedule(), previous)

    def _interlude(self, interrupted: Batch) -> None:
        """Nothing may happen here to the sequences of the step that is interrupted, which goes on writing to them."""
        for message in [self._inbox.get() for _ in range(self._inbox.qsize())]:
            if isinstance(message, list) or (isinstance(message, Sequence) and message not in interrupted.sequences):
                self._obey(message)
            else:
                self._inbox.put(message)
        assert self.runner.offload is not None
        if (batch := self.scheduler.schedule_interlude(interrupted)).runs:
            self._collected_at = time.perf_counter()
            with self.runner.cache.borrowing_fresh_rows(self.runner.offload.places.decode_tokens):
                launched = self._launch(batch, None)
            if launched is not None:
                self._read(launched)
        self.reuse.publish(self.reuse.ripe())

    def _launch(self, batch: Batch, previous: Launched | None) -> Launched | None:
        launched, failure, ripe = None, None, self.reuse.ripe()
        try:
            launched = self.runner.launch(batch, self.reuse) if batch.runs else None
        except Exception as error:
            failure = error
        if previous is not None:
            self._read(previous)
        self.reuse.publish(ripe)
        self._failed = failure is not None
        if failure is not None:
            self._fail(batch.involved(), failure)
            self._check_device()
        for sequence, cause in launched.failed if launched is not None else ():
            self._fail_alone(sequence, cause)
        return launched

    def _wake(self) -> None:
        self._inbox.put([])

    def _read(self, launched: Launched) -> None:
        try:
            self._collect(launched)
        except Exception as error:
            self._fail(launched.batch.sequences, error)
            self._check_device()

    def _check_device(self) -> None:
        """After some faults no CUDA call works again. This one then stops the engine."""
        if self.runner.device.type == "cuda":
            torch.cuda.synchronize()

    def _collect(self, launched: Launched) -> None:
        now = launched.wait()
        for sequence in launched.unsound():
            self.reuse.spoil(sequence)
        self._report(launched.batch, now)
        if launched.shape is not None and self.runner.budget is not None:
            self.runner.budget.time(launched.shape, now - self._collected_at)
        self._collected_at = now
        for sequence, scores, alternatives in launched.scored:
            if scores.isnan().any():
                self._end(sequence, ModelError(_NOT_FINITE))
            elif sequence in self._live:
                sequence.prompt_logprobs += scores.tolist()
                if alternatives is not None:
                    sequence.prompt_top_logprobs += alternatives.read(slice(None), sequence.request.top_logprobs)
        if launched.tokens is None or launched.logprobs is None:
            return
        rows, first = zip(launched.sampling, launched.tokens.tolist(), launched.logprobs.tolist(), strict=False), 0
        for (sequence, tokens, logprobs), (verified, accepted) in zip(rows, self._settle(launched), strict=False):
            if sequence in self._live:
                tops, count = [], sequence.request.top_logprobs
                if count and launched.alternatives is not None:
                    tops = launched.alternatives.read(slice(first, first + accepted + 1), count)
                sequence.drafted += verified
                self._totals.drafted += verified
                try:
                    self._hand_on(sequence, tokens[: accepted + 1], logprobs, tops, now)
                except Exception as error:
                    self._fail_alone(sequence, error)
            first += verified + 1

    def _settle(self, launched: Launched) -> Iterable[tuple[int, int]]:
        """Move each sequence past the drafts that it has accepted. Returns how many it verified and accepted."""
        if launched.results is None:
            return itertools.repeat((0, 0))
        assert self.runner.budget is not None
        counts, survival = launched.results.counts.numpy(), launched.results.survival.numpy()
        verified, accepted = counts.T.tolist()
        for sequence, most, count in zip(launched.sampling, launched.offered, accepted, strict=True):
            sequence.position += count
            sequence.unsure -= most
        pairs = zip(launched.sampling, launched.batch.runs, strict=True)
        if staying := [row for row, (sequence, run) in enumerate(pairs) if sequence.slot == run.slot]:
            slots = [launched.sampling[row].slot for row in staying]
            self.runner.budget.learn(slots, counts[staying], survival[staying])
        return zip(verified, accepted, strict=True)

    def _hand_on(
        self, sequence: Sequence, tokens: list[int], logprobs: list[float], tops: list[dict[int, float]], now: float
    ) -> None:
        """All of `tokens` but the last are accepted drafts."""
        for at, token in enumerate(tokens):
            if math.isnan(logprobs[at]):
                raise ModelError(_NOT_FINITE)
            if tops:
                sequence.top_logprobs.append(tops[at])
            self._totals.generated += 1
            if at < len(tokens) - 1:
                sequence.accepted += 1
                self._totals.accepted += 1
            if sequence.add(token, logprobs[at], now):
                self._end(sequence)
                return
        sequence.notify()

    def _report(self, batch: Batch, now: float) -> None:
        if batch.prefill_tokens:
            self._totals.prefilled += batch.prefill_tokens
            for sequence, run in zip(batch.sequences, batch.runs, strict=True):
                sequence.prefilled = min(run.stop, sequence.prompt_tokens)
        if (on_step := self.on_step) is not None:
            on_step(StepReport(now, batch.prefill_tokens, batch.decode_rows, len(batch.parked)))

    def _fail_alone(self, sequence: Sequence, cause: Exception) -> None:
        if isinstance(cause, RorqualError):
            self.reuse.spoil(sequence)
            self._end(sequence, cause.with_traceback(None))
        else:
            self._fail([sequence], cause)

    def _fail(self, sequences: Iterable[Sequence], cause: Exception) -> None:
        out_of_memory = isinstance(cause, torch.OutOfMemoryError | MemoryError)
        if not out_of_memory:
            log.error("A step failed, and the requests that depend on it.", exc_info=cause)
        traceback.clear_frames(cause.__traceback__)  # They hold the step's scratch memory.
        for sequence in sequences:
            error: Exception = RuntimeError(f"The step that ran this request failed: {cause!r}")
            if out_of_memory:
                error = CapacityError(
                    "A step ran out of memory. Free some, or lower gpu_memory or max_num_batched_tokens."
                )
            elif isinstance(cause, ModelError):  # The checkpoint's files can't be read.
                error = ModelError(str(cause))
            error.__cause__ = cause
            self.reuse.spoil(sequence)
            self._end(sequence, error)

    def _end(self, sequence: Sequence, error: Exception | None = None) -> None:
        if sequence in self._live:
            self._live.remove(sequence)
            self.reuse.ending(sequence)
            self.scheduler.remove(sequence)
            sequence.end(error)
