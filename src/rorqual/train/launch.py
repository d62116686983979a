"""Runs a job in this process, on ranks that it starts, or as one of those that torchrun started."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from rorqual.errors import CapacityError, TrainingError
from rorqual.parallel.default_group import init_default_group
from rorqual.parallel.ranks import MOST_RANKS, Ranks, join, start, torchrun_place
from rorqual.parallel.watch import RankError
from rorqual.quantities import whole_number
from rorqual.train.job import followed, opened
from rorqual.train.request import Job
from rorqual.train.run import Diverged
from rorqual.train.team import ALONE, Team
from rorqual.train.trainer import Stopped, Trainer
from rorqual.weights.numerics import choose_device


def run_job(job: Job) -> dict[str, Any] | None:
    """Train to the end. Returns what `rorqual train --json` prints, on the first rank only."""
    size, place = whole_number("--ranks", job.ranks, 1, MOST_RANKS), torchrun_place()
    if place is None and size in (None, 1):
        return _train(job, choose_device(job.device), ALONE)
    if place is not None and size not in (None, place.size):
        raise TrainingError(f"--ranks is {size}, but torchrun has started {place.size}. Leave out --ranks.")
    try:
        with join(job.device) if place else start(size or 1, follow, {"out": job.out}, job.device) as ranks:
            outcome = _take_part(ranks, job)
    except RankError as error:
        raise RankError(f"{error} The same command goes on from the last checkpoint.") from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def follow(ranks: Ranks, out: str) -> None:
    """The work of a rank that `run_job` has started."""
    _take_part(ranks, Job(out=out))


def _take_part(ranks: Ranks, job: Job) -> dict[str, Any] | Exception | None:
    """All ranks stop or diverge at once. That is no rank's failure, and only the first reports it."""
    outcome: dict[str, Any] | Exception
    team = Team(ranks)
    if not team.leads:
        logging.getLogger("rorqual.train").setLevel(logging.ERROR)
    init_default_group(ranks)
    try:
        outcome = _train(job, ranks.device, team)
    except (Stopped, Diverged) as ending:
        outcome = ending
    team.share()
    return outcome if team.leads else None


def _train(job: Job, device: torch.device, team: Team) -> dict[str, Any]:
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with _explained(job), (opened if team.leads else followed)(job, device, team) as setup, on_device:
        return Trainer(setup).train()


@contextlib.contextmanager
def _explained(job: Job) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise CapacityError(
            "The GPU ran out of memory. In a new run, give the stage fewer sequences and more batches, or set "
            f"recompute = true. --from {job.out} starts from the last checkpoint's weights, if there is one."
        ) from None
    except OSError as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise TrainingError(
            f"Can't use {error.filename or job.out}: {error.strerror or error}. "
            "Put that right and give the same command again; any checkpoints are as they were."
        ) from None
