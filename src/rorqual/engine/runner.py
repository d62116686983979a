"""Puts a batch on the device: the cache's moves, the model, the sampler, and the copies that bring the results back.

With the tuned kernels `launch` only queues work, and needs no result of the step before: each slot's last token stays
on the device. Parking and resuming are the exceptions, and wait for their copies.
"""

import itertools
import time
import traceback
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rorqual.cache.paged import Layout, PagedCache
from rorqual.cache.step import Run, Step
from rorqual.cache.transfers import download, upload
from rorqual.engine.graphs import DecodeGraphs, Sampled
from rorqual.engine.reuse import Reuse
from rorqual.engine.sampling import Sampler
from rorqual.engine.scheduler import Batch
from rorqual.engine.sequence import Sequence
from rorqual.kernels.rings import Tokens
from rorqual.model.images import Image
from rorqual.model.transformer import Transformer

TILE_LOGITS = 1 << 25
"""The most logits that exist at once while a prompt is scored."""


@dataclass
class Launched:
    """A queued step. Its tensors are on the host, and may be read once `wait` has returned."""

    batch: Batch
    sampling: list[Sequence] = field(default_factory=list)
    """Those that get a token: row i of the next three is for `sampling[i]`."""
    tokens: Tensor | None = None
    logprobs: Tensor | None = None
    alternatives: tuple[Tensor, Tensor] | None = None
    """Ids and log-probabilities, [rows, most that any sequence wants], best first."""
    prompt_logprobs: list[tuple[Sequence, Tensor]] = field(default_factory=list)
    failed: list[tuple[Sequence, Exception]] = field(default_factory=list)
    """Those with an image that could not be encoded, and why. Their results mean nothing."""
    finite: Tensor | None = None
    """bool [tokens], for a step with prompt tokens. In another step each sequence's logprob tells."""
    event: torch.cuda.Event | None = None
    finished_at: float | None = None
    """Known at once for the twins, which do the work as they are called."""

    def wait(self) -> float:
        """Returns when the step finished, by `time.perf_counter`."""
        if self.event is not None:
            self.event.synchronize()
        return time.perf_counter() if self.finished_at is None else self.finished_at

    def unsound(self) -> list[Sequence]:
        """Those for which the step had values that are not finite."""
        found: list[Sequence] = []
        if self.logprobs is not None and (bad := np.isnan(self.logprobs.numpy()[: len(self.sampling)])).any():
            found += itertools.compress(self.sampling, bad)
        if self.finite is not None and not (finite := self.finite.numpy()).all():
            runs = np.split(finite, np.cumsum([run.length for run in self.batch.runs]))
            found += [sequence for sequence, own in zip(self.batch.sequences, runs, strict=False) if not own.all()]
        return found


class Runner:
    def __init__(self, model: Transformer, layout: Layout) -> None:
        self.model, self.layout, self.device = model, layout, model.device
        self.cache = PagedCache(layout, model.ops, model.dtype, self.device)
        self.sampler = Sampler(layout.slots, model.config.vocab_size, model.ops, self.device)
        self.graphs = DecodeGraphs(min(layout.slots, layout.step_tokens), self.device) if model.ops.tuned else None
        self._last_tokens = torch.zeros(layout.slots + 1, dtype=torch.int32, device=self.device)
        """For each slot. Padding writes to the one after them."""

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
        launched = Launched(batch)
        sampled: Sampled | None
        if self.graphs is not None and not batch.prefill_tokens:
            launched.sampling, sampled = batch.sequences, self.graphs.run(self._decode, batch.runs)
        else:
            sampled = self._run_ragged(launched)
        if sampled is not None:
            launched.tokens, launched.logprobs = download(sampled.tokens), download(sampled.logprobs)
            if most := max(sequence.request.top_logprobs for sequence in launched.sampling):
                best = sampled.logits[: len(launched.sampling)].log_softmax(-1).topk(most)
                launched.alternatives = download(best.indices), download(best.values)
        if self.device.type == "cuda":
            launched.event = torch.cuda.Event()
            launched.event.record()
        if self.device.type != "cuda" or self.graphs is None:
            launched.finished_at = time.perf_counter()
        return launched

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
            if sequence.token_ids:
                self._last_tokens[slot].fill_(sequence.token_ids[-1])
            self.sampler.begin(slot, request.sampling, request.seed, request.prompt, sequence.token_ids)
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

    def _decode(self, tokens: Tokens) -> Sampled:
        """A whole decode step as a function of device tensors alone, which is what a graph holds."""
        step = Step(self.cache, tokens, self.layout.context_tokens, decoding=True)
        hidden = self.model.run(self._last_tokens.index_select(0, tokens.slot), step)
        return self._sample(hidden, tokens.slot, tokens.position)

    def _sample(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> Sampled:
        logits = self.model.logits(hidden)
        tokens, logprobs = self.sampler.sample(logits, slots, positions)
        self._last_tokens.scatter_(0, slots.long().masked_fill_(positions < 0, self.layout.slots), tokens)
        return Sampled(logits, tokens, logprobs)

    def _run_ragged(self, launched: Launched) -> Sampled | None:
        batch = launched.batch
        work = list(zip(batch.sequences, batch.runs, strict=True))
        images = [rows for each, run in work if run.image_spans for rows in self._embed_images(each, run, launched)]
        step = Step.of(self.cache, batch.runs)
        hidden = self.model.run(self._token_ids(work, step), step, torch.cat(images) if images else None)
        if step.probe is not None and any(sequence.trail is not None for sequence in batch.sequences):
            launched.finite = download(step.probe.isfinite())
        last_rows = []
        for (sequence, run), stop in zip(work, itertools.accumulate(run.decoded for run in batch.runs), strict=True):
            if sequence.request.prompt_logprobs and run.start < sequence.prompt_tokens - 1:
                targets = upload(sequence.request.prompt[run.start + 1 : run.stop + 1], self.device)
                scores = self._score(hidden[stop - run.length :][: len(targets)], targets)
                launched.prompt_logprobs.append((sequence, download(scores)))
            if run.stop >= sequence.prompt_tokens:
                launched.sampling.append(sequence)
                last_rows.append((stop - 1, run.slot, run.stop - 1))
        if not last_rows:
            return None
        rows, slots, positions = upload(list(zip(*last_rows, strict=True)), self.device)
        return self._sample(hidden.index_select(0, rows), slots, positions)

    def _token_ids(self, work: list[tuple[Sequence, Run]], step: Step) -> Tensor:
        """int32 [tokens]. The host knows the prompts, and the device the tokens that it sampled."""
        pieces = [
            sequence.request.prompt[run.start : run.stop] if run.start < sequence.prompt_tokens else [-1]
            for sequence, run in work
        ]
        known = upload(np.concatenate(pieces), self.device)
        return torch.where(known < 0, self._last_tokens.index_select(0, step.tokens.slot), known)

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
            # The frames hold the encoder's memory and, through their callers, the cache. Only their text is kept.
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            launched.failed.append((sequence, error.with_traceback(None)))
        return torch.zeros(image.span_length, self.model.config.hidden_size, dtype=self.model.dtype, device=self.device)

    def _score(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """fp32 [tokens]: the log-probability that each row of `hidden` gives its target."""
        tile = max(1, TILE_LOGITS // self.model.config.vocab_size)
        tiles = zip(hidden.split(tile), targets.long()[:, None].split(tile), strict=True)
        return torch.cat([self.model.logits(rows).log_softmax(-1).gather(1, ids)[:, 0] for rows, ids in tiles])
