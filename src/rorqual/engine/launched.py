"""A step that has been queued, and the results that are on their way to the host."""

import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.cache.transfers import download
from rorqual.engine.budget import Shape
from rorqual.engine.scheduler import Batch
from rorqual.engine.sequence import Sequence
from rorqual.kernels.speculation import Results


class Alternatives(NamedTuple):
    """The likeliest ids and their log-probabilities, both [rows, count], best first."""

    ids: Tensor
    logprobs: Tensor

    @classmethod
    def of(cls, logprobs: Tensor, count: int, *, invariant: bool) -> "Alternatives":
        if invariant:  # How `topk` settles a tie depends on the count, which is the largest in the batch.
            ids = torch.stack([row.argsort(descending=True, stable=True)[:count].clone() for row in logprobs])
            return cls(download(ids), download(logprobs.gather(1, ids)))
        best = logprobs.topk(count)
        return cls(download(best.indices), download(best.values))

    def read(self, rows: slice, count: int) -> list[dict[int, float]]:
        ids, logprobs = (part[rows, :count].tolist() for part in self)
        return [dict(zip(*row, strict=True)) for row in zip(ids, logprobs, strict=True)]


class Scored(NamedTuple):
    """Some tokens of a prompt."""

    sequence: Sequence
    logprobs: Tensor
    alternatives: Alternatives | None


@dataclass
class Launched:
    """Its tensors are on the host, and may be read once `wait` has returned."""

    batch: Batch
    sampling: list[Sequence] = field(default_factory=list)
    """Those that get tokens: row i of the next two is for `sampling[i]`."""
    tokens: Tensor | None = None
    """[rows, 1], or those of `results`."""
    logprobs: Tensor | None = None
    alternatives: Alternatives | None = None
    """A row for each token that ran and was sampled from."""
    offered: list[int] = field(default_factory=list)
    """For a step with drafts, how many each sequence might have had verified."""
    results: Results | None = None
    shape: Shape | None = None
    """For a step whose time the budget wants to know."""
    scored: list[Scored] = field(default_factory=list)
    failed: list[tuple[Sequence, Exception]] = field(default_factory=list)
    """Those whose image or constraint failed, and why. Their results mean nothing."""
    finite: Tensor | None = None
    """bool [tokens], for a step with prompt tokens. In another step each sequence's logprobs tell."""
    event: torch.cuda.Event | None = None
    finished_at: float | None = None
    """Known at once for the twins, which do the work as they are called, and for offloaded decoding."""

    def wait(self) -> float:
        """Returns when the step finished, by `time.perf_counter`."""
        if self.event is not None:
            self.event.synchronize()
        return time.perf_counter() if self.finished_at is None else self.finished_at

    def unsound(self) -> list[Sequence]:
        """Those for which the step had values that are not finite."""
        found: list[Sequence] = []
        if self.logprobs is not None and (bad := np.isnan(self.logprobs.numpy()[: len(self.sampling)])).any():
            found += itertools.compress(self.sampling, bad.any(1))
        if self.finite is not None and not (finite := self.finite.numpy()).all():
            runs = np.split(finite, np.cumsum([run.length for run in self.batch.runs]))
            found += [sequence for sequence, own in zip(self.batch.sequences, runs, strict=False) if not own.all()]
        return found
