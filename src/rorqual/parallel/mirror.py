"""Rank 0 alone schedules, samples and keeps the stores. The others repeat each of its steps on their own weights.

For a step, rank 0 sends one short message with the runs. Whatever else the step needs goes from device to device:
token ids, image embeddings, rows of the page table, and pages and rings that came from another tier. Every rank has
the whole cache, so parking and saving concern rank 0 alone.

Once that message has gone, a failure would leave the ranks in different collectives. So it stops the engine.
"""

import abc
import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.cache.paged import STAGED_BYTES, Layout
from rorqual.cache.step import Run, Step
from rorqual.cache.transfers import upload
from rorqual.engine.launched import Launched
from rorqual.engine.runner import Runner
from rorqual.engine.scheduler import Batch
from rorqual.engine.sequence import Request, Sequence
from rorqual.model.transformer import Transformer
from rorqual.offload import experts as offloading
from rorqual.parallel.group import Group
from rorqual.parallel.ranks import Ranks


class Moves(NamedTuple):
    """What rank 0 has changed on its device since the step before."""

    mapped: list[int]
    """Slots with a new sequence or a new page."""
    rings: list[int]
    """Slots whose sequence starts from the cache, or is back from RAM."""
    pages: list[int]


class Order(NamedTuple):
    """The message for a step. Changing it needs a new `ranks.PROTOCOL`."""

    moves: Moves
    placed: list[tuple[int, int, bool, bool]]
    """For each new sequence: its slot, the length of its prompt, whether that is scored, and whether its answer is
    constrained."""
    runs: list[list[Any]]
    """Slot, start and unsure drafts; and for a run of a prompt its length, `decoder_from`, replay and image spans."""
    spare: list[int]
    size: int
    """Of a step with drafts, or 0."""


class _RankRunner(Runner, abc.ABC):
    """What both sides do. They differ in whether a broadcast reads or fills its tensor."""

    can_step_alone = False

    def __init__(self, model: Transformer, layout: Layout, ranks: Ranks, group: Group) -> None:
        super().__init__(model, layout)
        self.ranks, self._group = ranks, group
        self._interrupted: Batch | None = None
        """The step of prompts that is running, unless a decode step is running within it."""
        # This is a barrier too: a collective would not wait for as long as another rank may take to load.
        if ranks.exchange(self.offload is not None)[0]:
            for layer in model.layers:
                layer.register_forward_pre_hook(self._before_layer)

    def _run_plain(self, launched: Launched) -> Tensor | None:
        self._interrupted = launched.batch if launched.batch.prefill_tokens else None
        try:
            return super()._run_plain(launched)
        finally:
            self._interrupted = None

    def _offloading(self, batch: Batch | None) -> contextlib.AbstractContextManager[None]:
        """Offloading would start interludes by each rank's own clock. Here they come between layers, by rank 0's."""
        if self.offload is None or batch is None or not batch.prefill_tokens:
            return super()._offloading(batch)
        return self.offload.step(sum(run.length for run in batch.runs), None)

    def _before_layer(self, *_: object) -> None:
        if (batch := self._interrupted) is not None:
            self._interrupted = None
            self._let_others_decode(batch)
            self._interrupted = batch

    @abc.abstractmethod
    def _let_others_decode(self, interrupted: Batch) -> None: ...

    def _move(self, moves: Moves) -> None:
        if moves.mapped:
            positions = [] if self.speculator is None else [self.speculator.positions]
            self._copy_rows(moves.mapped, self.cache.page_table, self.sampler.anchors, *positions)
        for slot in moves.rings:
            for ring in self.cache.slot_rings(slot):
                ring.copy_(self._group.broadcast(ring))
        count = max(1, STAGED_BYTES // max(1, self.layout.page_bytes))
        for first in range(0, len(moves.pages), count):
            self._copy_rows(moves.pages[first : first + count], self.cache.pool)

    def _copy_rows(self, rows: list[int], *tensors: Tensor) -> None:
        index = upload(rows, self.device).long()
        for tensor in tensors:
            tensor.index_copy_(0, index, self._group.broadcast(tensor.index_select(0, index)))

    def _token_ids(self, work: list[tuple[Sequence, Run]], step: Step) -> Tensor:
        return self._group.broadcast(super()._token_ids(work, step).int())


class Leader(_RankRunner):
    def __init__(self, model: Transformer, layout: Layout, ranks: Ranks, group: Group) -> None:
        super().__init__(model, layout, ranks, group)
        self._moves, self._own_fault = Moves([], [], []), list[BaseException]()
        self._decoded_at = 0.0
        model.register_forward_pre_hook(lambda _, inputs: ranks.tell({"forward": inputs[0].tolist()}))

    @property
    def fault(self) -> BaseException | None:
        """Once it is set, even the results of earlier steps that were still running mean nothing."""
        return self._own_fault[0] if self._own_fault else self.ranks.fault

    def close(self) -> None:
        """After the last step has finished or been broken off."""
        self.graphs = None  # NCCL lets go of a group only after the graphs that use it.
        if self.fault is None:
            with contextlib.suppress(Exception):  # A rank that dies now has nothing left to do.
                self.ranks.tell({"stop": None})
        self.ranks.close(self.fault)

    def _arrange(self, batch: Batch) -> None:
        mapped = sorted({sequence.slot for sequence in (*batch.placed, *batch.grown)})
        resumed = [each for each in batch.placed if each.snapshot is not None or each.cached_tokens]
        pages = [page for sequence in resumed for page in self._loaded_pages(sequence)]
        self._moves = Moves(mapped, [sequence.slot for sequence in resumed], pages)
        super()._arrange(batch)

    def _loaded_pages(self, sequence: Sequence) -> list[int]:
        if sequence.snapshot is not None:
            return sequence.pages[: len(sequence.snapshot.pages)]
        assert sequence.hit is not None
        in_pool = {page for page in sequence.hit.pages if isinstance(page, int)}
        return [p for p in sequence.pages[: self.layout.pages_for(sequence.hit.choice.position)] if p not in in_pool]

    def _run_plain(self, launched: Launched) -> Tensor | None:
        with self._together(launched.batch, 0):
            return super()._run_plain(launched)

    def _run_drafts(self, launched: Launched, size: int) -> Tensor:
        with self._together(launched.batch, size):
            return super()._run_drafts(launched, size)

    @contextlib.contextmanager
    def _together(self, batch: Batch, size: int) -> Iterator[None]:
        placed = [
            (each.slot, each.prompt_tokens, each.request.prompt_logprobs, each.request.constraint is not None)
            for each in batch.placed
        ]
        runs = list(map(_describe, batch.sequences, batch.runs))
        try:
            self.ranks.tell({"step": Order(self._moves, placed, runs, batch.spare, size)})
            self._move(self._moves)
            yield
        except Exception as error:
            self._own_fault.append(cause := self.ranks.cause(error))
            self.ranks.break_off()
            raise cause from None
        if not batch.prefill_tokens:
            self._decoded_at = time.perf_counter()

    def _let_others_decode(self, interrupted: Batch) -> None:
        if self.interlude is not None and time.perf_counter() - self._decoded_at > offloading.INTERLUDE_SECONDS:
            self.interlude(interrupted)
        self.ranks.tell({"go on": None})

    def _constrain(self, launched: Launched) -> None:
        super()._constrain(launched)
        if _may_withdraw(launched):
            self.ranks.tell(launched.offered)

    def _embed_images(self, sequence: Sequence, run: Run, launched: Launched) -> list[Tensor]:
        pieces = super()._embed_images(sequence, run, launched)
        return [self._group.broadcast(piece) for piece in pieces]


class Follower(_RankRunner):
    def __init__(self, model: Transformer, layout: Layout, ranks: Ranks, group: Group) -> None:
        super().__init__(model, layout, ranks, group)
        self._shadows: dict[int, Sequence] = {}
        """By slot: a sequence that has the length of its prompt, but no tokens."""
        self._constrained: dict[int, bool] = {}

    def serve(self) -> None:
        """Until rank 0 closes."""
        while "stop" not in (message := self.ranks.hear()):
            if "forward" in message:  # Someone has called rank 0's model on whole sequences, as `bench` does.
                with torch.no_grad():
                    self.model(torch.tensor(message["forward"]))
                continue
            with torch.inference_mode(self.device.type == "cpu"), torch.no_grad(), np.errstate(all="ignore"):
                self._follow(Order(*message["step"]))

    def _let_others_decode(self, interrupted: Batch) -> None:
        while "step" in (message := self.ranks.hear()):
            with self.cache.borrowing_fresh_rows(self.layout.slots * (self.layout.drafts + 1)):
                self._follow(Order(*message["step"]))

    def _follow(self, order: Order) -> None:
        for slot, prompt_tokens, scored, constrained in order.placed:
            prompt = np.broadcast_to(np.int32(0), prompt_tokens)
            self._shadows[slot] = Sequence(Request(prompt, 1, prompt_logprobs=scored))
            self._constrained[slot] = constrained
        batch = Batch(spare=order.spare)
        for slot, start, unsure, *rest in order.runs:
            batch.sequences.append(self._shadows[slot])
            batch.sequences[-1].unsure = unsure
            batch.runs.append(_prompt_run(slot, start, *rest) if rest else Run(slot, start, 1))
            batch.prefill_tokens += rest[0] if rest else 0
        self._move(Moves(*order.moves))
        launched = Launched(batch)
        if order.size:
            assert self.budget is not None
            launched.shape = self.budget.shape(len(batch.runs), order.size)
            self._run_drafts(launched, order.size)
        else:
            self._run_plain(launched)

    def _constrain(self, launched: Launched) -> None:
        if launched.offered and any(self._constrained[run.slot] for run in launched.batch.runs):
            launched.offered[:] = self.ranks.hear()

    def _embed_images(self, sequence: Sequence, run: Run, launched: Launched) -> list[Tensor]:
        counts = (min(span.stop, run.stop) - max(span.start, run.start) for span in run.image_spans)
        shapes = [(count, self.model.config.hidden_size) for count in counts if count > 0]
        return [self._group.broadcast(torch.empty(s, dtype=self.model.dtype, device=self.device)) for s in shapes]


def _may_withdraw(launched: Launched) -> bool:
    return bool(launched.offered) and any(each.request.constraint is not None for each in launched.sampling)


def _describe(sequence: Sequence, run: Run) -> list[Any]:
    if run.start >= sequence.prompt_tokens:
        return [run.slot, run.start, sequence.unsure]
    spans = ((span.start, span.stop) for span in (run.replay, *run.image_spans))
    return [run.slot, run.start, sequence.unsure, run.length, run.decoder_from, *spans]


def _prompt_run(slot: int, start: int, length: int, decoder_from: int, *bounds: list[int]) -> Run:
    replay, *images = itertools.starmap(range, bounds)
    return Run(slot, start, length, decoder_from, images, replay)
