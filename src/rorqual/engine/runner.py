"""Puts a batch on the device: the cache's moves, the model, the sampler, and the copies that bring the results back.

With the tuned kernels `launch` only queues work, and needs no result of the step before: each slot's last token stays
on the device. The exceptions wait for their copies: parking, resuming, and showing drafts to a constraint. And with
offloaded experts it returns only when the last layer has begun.
"""

import bisect
import contextlib
import functools
import itertools
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from rorqual.cache.paged import Layout, PagedCache
from rorqual.cache.step import Run, Step, describe
from rorqual.cache.transfers import download, upload
from rorqual.engine.budget import Budget, drafted_sequences
from rorqual.engine.graphs import Graphs, Result, bucket_sizes
from rorqual.engine.launched import Alternatives, Launched, Scored
from rorqual.engine.reuse import Reuse
from rorqual.engine.sampling import Sampler
from rorqual.engine.scheduler import Batch
from rorqual.engine.sequence import Sequence
from rorqual.engine.speculation import Speculator, describe_round
from rorqual.kernels.rings import Tokens
from rorqual.kernels.speculation import Results
from rorqual.model.images import Image
from rorqual.model.transformer import Transformer
from rorqual.offload.experts import offload_of

TILE_LOGITS = 1 << 25
"""The most logits that exist at once while a prompt is scored."""


class Sampled(NamedTuple):
    logits: Tensor
    """fp32 [rows, vocabulary]"""
    tokens: Tensor
    """int32 [rows, 1]"""
    logprobs: Tensor
    """fp32 [rows, 1]"""


class Runner:
    can_be_interrupted = True
    """Whether `launch` may be called again from within `interlude`."""
    can_step_alone = True
    """Whether the model runs without other ranks."""

    def __init__(self, model: Transformer, layout: Layout) -> None:
        self.model, self.layout, self.device = model, layout, model.device
        self.cache = PagedCache(layout, model.ops, model.dtype, self.device)
        self.sampler = Sampler(layout.slots, model.config.vocab_size, layout.drafts, model.ops, self.device)
        self.graphs = Graphs(self.device) if model.ops.tuned else None
        self._queues = self.device.type == "cuda" and self.graphs is not None
        self._buckets = bucket_sizes(min(layout.slots, layout.step_tokens))
        self.speculator = Speculator(model, self.cache, self.sampler) if layout.drafter else None
        self.offload = offload_of(model)
        misses = None if self.offload is None else self.offload.counts
        self.budget = Budget(layout, self.device.type, misses) if layout.drafter else None
        self.interlude: Callable[[Batch], None] | None = None
        """With offloaded experts it is called now and then during a step with prompt tokens, given that step."""

    def launch(self, batch: Batch, reuse: Reuse) -> Launched:
        # Inference mode makes views cheaper, which shows on a CPU. Logits that are not finite are reported by the loop.
        with torch.inference_mode(self.device.type == "cpu"), torch.no_grad(), np.errstate(all="ignore"):
            self._park(batch)
            copies = reuse.load(batch)
            self._arrange(batch)
            launched = self._launch(batch)
            reuse.copy_out(batch, copies)
            return launched

    def _launch(self, batch: Batch) -> Launched:
        launched, size = Launched(batch), 0
        if self.budget is not None and not batch.prefill_tokens:
            size = self.budget.choose([run.slot for run in batch.runs], batch.spare)
            launched.shape = self.budget.shape(len(batch.runs), size)
        try:
            logits = self._run_drafts(launched, size) if size else self._run_plain(launched)
        except Exception:
            if size and self.budget is not None:
                self.budget.give_up(size)
            raise
        if logits is not None and (most := max(sequence.request.top_logprobs for sequence in launched.sampling)):
            launched.alternatives = self._alternatives(self._log_softmax(logits), most)
        if self.device.type == "cuda":
            launched.event = torch.cuda.Event()
            launched.event.record()
        if self._has_run(batch):
            launched.finished_at = time.perf_counter()
        return launched

    def _has_run(self, batch: Batch) -> bool:
        """Whether a step is over once it is launched. An offloaded one nearly is, and is read only after the next."""
        return not self._queues or (self.offload is not None and not batch.prefill_tokens)

    def _park(self, batch: Batch) -> None:
        for sequence, slot, pages in batch.parked:
            sequence.snapshot = self.cache.save(slot, pages)

    def _arrange(self, batch: Batch) -> None:
        for sequence in batch.placed:
            request, slot = sequence.request, sequence.slot
            if sequence.snapshot is None:
                self.cache.map_pages(slot, 0, sequence.pages)
                self._recall_tokens(sequence)
                sequence.hit = None
            else:
                self.cache.restore(sequence.snapshot, slot, sequence.pages[: len(sequence.snapshot.pages)])
                sequence.snapshot = None
            constrained = request.constraint is not None
            self.sampler.begin(slot, request.sampling, request.seed, request.prompt, sequence.token_ids, constrained)
            if self.speculator is not None and self.budget is not None:
                self.speculator.positions[slot].fill_(sequence.prompt_tokens + max(0, len(sequence.token_ids) - 1))
                self.budget.begin(slot)
        for sequence in batch.grown:
            self.cache.map_pages(sequence.slot, len(sequence.pages) - 1, sequence.pages[-1:])

    def _recall_tokens(self, sequence: Sequence) -> None:
        """Encoder replay starts with no windows, but Engram needs the tokens before it."""
        request, stop, hasher = sequence.request, sequence.replay.start, self.model.hasher
        if stop and hasher is not None:
            positions = range(max(0, stop - self.model.config.engram_max_ngram_size), stop)
            in_image = upload([any(at in span for span in request.images) for at in positions], self.device)
            ids = upload(request.prompt[positions.start : stop], self.device)
            self.cache.write_history(sequence.slot, stop, hasher.classes_of(ids, in_image))

    def _run_plain(self, launched: Launched) -> Tensor | None:
        """Returns the logits that were sampled from, if any."""
        batch = launched.batch
        if self.graphs is not None and not batch.prefill_tokens:
            launched.sampling, size = batch.sequences, self._buckets[bisect.bisect_left(self._buckets, len(batch.runs))]
            self._constrain(launched)
            sampled: Sampled | None = self._queue(self.decode, size, describe(batch.runs, size))
        else:
            with self._offloading(batch):
                sampled = self._run_ragged(launched)
        if sampled is None:
            return None
        launched.tokens, launched.logprobs = download(sampled.tokens), download(sampled.logprobs)
        return sampled.logits

    def _run_drafts(self, launched: Launched, size: int) -> Tensor:
        runs, speculator, count = launched.batch.runs, self.speculator, len(launched.batch.runs)
        assert speculator is not None and launched.shape is not None
        launched.sampling = launched.batch.sequences
        launched.offered = offered = [min(spare, size - count) for spare in launched.batch.spare]
        bucket = count if self.graphs is None else launched.shape[0]
        self._queue(speculator.draft, bucket, describe_round(runs, [speculator.block - 1] * count, bucket))
        self._constrain(launched)
        longest, rows = self.layout.context_tokens, min(size - 1, drafted_sequences(self.layout))
        if self.graphs is None:  # The twins take time over padding, and over the whole of `longest`.
            longest, rows = max(run.stop + drafts for run, drafts in zip(runs, offered, strict=True)), count
            size = min(size, count + sum(offered))

        def verify(fields: Tensor) -> tuple[Tensor, Tensor]:
            return speculator.verify(fields, size, longest)

        logits, table = self._queue(verify, size, describe_round(runs, offered, rows))
        for sequence, drafts in zip(launched.sampling, offered, strict=True):
            sequence.unsure += drafts
        launched.results = Results.of(download(table[:count]))
        launched.tokens, launched.logprobs = launched.results[:2]
        return logits

    def _queue(self, function: Callable[[Tensor], Result], size: int, fields: npt.NDArray[np.int32]) -> Result:
        with self._offloading(None):
            if self.graphs is None:
                return function(upload(fields, self.device))
            return self.graphs.run(function, size, fields)

    def _offloading(self, batch: Batch | None) -> contextlib.AbstractContextManager[None]:
        if self.offload is None:
            return contextlib.nullcontext()
        if batch is None or not batch.prefill_tokens:
            return self.offload.step(0, None)
        interlude = self.interlude and functools.partial(self.interlude, batch)
        return self.offload.step(sum(run.length for run in batch.runs), interlude)

    def _constrain(self, launched: Launched) -> None:
        """Send the masks of those that have a constraint, and withdraw the drafts that it forbids."""
        drafts: list[list[int]] = []
        offered = launched.offered
        for row, sequence in enumerate(launched.sampling):
            if (constraint := sequence.request.constraint) is None:
                continue
            if offered and self.speculator is not None:
                drafts = drafts or self.speculator.drafts[: len(offered)].tolist()
            own = drafts[row][: offered[row]] if offered else []
            masks = self.sampler.open_masks(len(own) + 1)
            try:
                allowed = constraint.fill(masks, own)
            except Exception as error:
                launched.failed.append((sequence, _without_frames(error)))
                allowed = 0
            self.sampler.constrain(sequence.slot, masks)
            if offered:
                offered[row] = allowed

    def decode(self, fields: Tensor) -> Sampled:
        """A whole decode step as a function of device tensors alone, which is what a graph holds."""
        tokens = Tokens(*fields)
        if self.speculator is not None:
            tokens = tokens._replace(position=self.speculator.settle(tokens.position, tokens.slot))
        step = Step(self.cache, tokens, self.layout.context_tokens, decoding=True)
        hidden = self.model.run(self.sampler.anchors.index_select(0, tokens.slot), step)
        return self._sample(hidden, tokens.slot, tokens.position)

    def _sample(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> Sampled:
        logits = self.model.logits(hidden)
        tokens, logprobs = self.sampler.sample(logits, slots, positions)
        rows = self.sampler.rows(slots, positions)
        self.sampler.anchors.scatter_(0, rows, tokens)
        if self.speculator is not None:
            self.speculator.positions.scatter_(0, rows, positions + 1)
        return Sampled(logits, tokens[:, None], logprobs[:, None])

    def _run_ragged(self, launched: Launched) -> Sampled | None:
        batch = launched.batch
        work = list(zip(batch.sequences, batch.runs, strict=True))
        images = [rows for each, run in work if run.image_spans for rows in self._embed_images(each, run, launched)]
        step, unsure = Step.of(self.cache, batch.runs), any(sequence.unsure for sequence in batch.sequences)
        if self.speculator is not None and unsure:
            for tokens in (step.tokens,) if step.tail is None else (step.tokens, step.tail[1].tokens):
                tokens.position.copy_(self.speculator.settle(tokens.position, tokens.slot))
        hidden = self.model.run(self._token_ids(work, step), step, torch.cat(images) if images else None)
        if step.probe is not None and any(sequence.trail is not None for sequence in batch.sequences):
            launched.finite = download(step.probe.isfinite())
        last_rows = []
        for (sequence, run), stop in zip(work, itertools.accumulate(run.decoded for run in batch.runs), strict=True):
            if sequence.request.prompt_logprobs and run.start < sequence.prompt_tokens - 1:
                targets = upload(sequence.request.prompt[run.start + 1 : run.stop + 1], self.device)
                launched.scored += self._score(sequence, hidden[stop - run.length :][: len(targets)], targets)
            if run.stop >= sequence.prompt_tokens:
                launched.sampling.append(sequence)
                last_rows.append((stop - 1, run.slot, run.stop - 1))
        if not last_rows:
            return None
        rows, slots, positions = upload(list(zip(*last_rows, strict=True)), self.device)
        if self.speculator is not None and unsure:
            positions = self.speculator.settle(positions, slots)
        self._constrain(launched)
        return self._sample(hidden.index_select(0, rows), slots, positions)

    def _token_ids(self, work: list[tuple[Sequence, Run]], step: Step) -> Tensor:
        """int32 [tokens]. The host knows the prompts, and the device the tokens that it sampled."""
        pieces = [
            sequence.request.prompt[run.start : run.stop] if run.start < sequence.prompt_tokens else [-1]
            for sequence, run in work
        ]
        known = upload(np.concatenate(pieces), self.device)
        return torch.where(known < 0, self.sampler.anchors.index_select(0, step.tokens.slot), known)

    def _embed_images(self, sequence: Sequence, run: Run, launched: Launched) -> list[Tensor]:
        """The embeddings of a run's positions that lie in images. An image is encoded once, by its first run."""
        pieces = []
        for span, image in sequence.request.images.items():
            count = min(span.stop, run.stop) - max(span.start, run.start)
            if count > 0:
                if (rows := sequence.image_rows) is None:  # After a hit, that run may start inside the image.
                    rows = self._encode(image, sequence, launched)[max(0, run.start - span.start) :]
                pieces.append(rows[:count])
                sequence.image_rows = rows[count:] if count < len(rows) else None
        return pieces

    def _encode(self, image: Image, sequence: Sequence, launched: Launched) -> Tensor:
        """[span, width]. Zeros stand in for an image that fails, so that the step can run for the other sequences."""
        try:
            return self.model.embed_image(image)
        except Exception as error:
            launched.failed.append((sequence, _without_frames(error)))
        return torch.zeros(image.span_length, self.model.config.hidden_size, dtype=self.model.dtype, device=self.device)

    def _score(self, sequence: Sequence, hidden: Tensor, targets: Tensor) -> Iterator[Scored]:
        """The log-probability that each row of `hidden` gives its target, a tile at a time."""
        tile, count = max(1, TILE_LOGITS // self.model.config.vocab_size), sequence.request.top_logprobs
        for rows, ids in zip(hidden.split(tile), targets.long()[:, None].split(tile), strict=True):
            logprobs = self._log_softmax(self.model.logits(rows))
            alternatives = self._alternatives(logprobs, count) if count else None
            yield Scored(sequence, download(logprobs.gather(1, ids)[:, 0]), alternatives)
            del logprobs  # Or two tiles would be held while the next is made.

    def _log_softmax(self, logits: Tensor) -> Tensor:
        if not self.model.ops.invariant:
            return logits.log_softmax(-1)
        logprobs = torch.empty_like(logits)
        for row, out in zip(logits, logprobs, strict=True):  # PyTorch's order of summation follows a row's alignment.
            out.copy_(row.clone().log_softmax(-1))
        return logprobs

    def _alternatives(self, logprobs: Tensor, count: int) -> Alternatives:
        return Alternatives.of(logprobs, count, invariant=self.model.ops.invariant)


def _without_frames(error: Exception) -> Exception:
    """The frames hold scratch memory and, through their callers, the cache. Only their text is kept."""
    error.add_note("".join(traceback.format_tb(error.__traceback__)))
    return error.with_traceback(None)
