"""A run's directory. Whatever has its final name there is complete, so a run may be killed at any moment.

run.json        the recipe, and what the data and the other inputs were
tokenizer/      data/       logs/
checkpoints/    the last two: fp32 weights, optimizer state and the place in the data
model/          the export, in the released layout
teachers/       exports of the stages that a later one distils from
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch
from torch import Tensor

from rorqual.config.jsonfile import read_object
from rorqual.config.rules import show
from rorqual.durable import sync
from rorqual.errors import ModelError, TrainingError
from rorqual.train.lending import Lent
from rorqual.train.team import Team, local
from rorqual.train.tensorfile import map_tensors, write_tensors
from rorqual.weights.source import RUN_EXPORT, RUN_FILE

log = logging.getLogger(__name__)

FORMAT, VERSION = "rorqual-run", 1
KEPT_CHECKPOINTS = 2
_LOCK, _PARTIAL, _OLD = "lock", ".partial", ".old"
_STATE, _TENSORS = "state.json", "state.safetensors"
_CHECKPOINT = re.compile(r"stage-\d+-step-\d+", re.ASCII)


class Saved(NamedTuple):
    state: dict[str, Any]
    tensors: dict[str, Tensor]


class Run:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.tokenizer, self.data, self.logs = directory / "tokenizer", directory / "data", directory / "logs"
        self.model, self.teachers = directory / RUN_EXPORT, directory / "teachers"
        self._checkpoints = directory / "checkpoints"

    def record(self) -> dict[str, Any] | None:
        """What run.json says, or None if no run has begun here. A directory of other things is refused."""
        path = self.directory / RUN_FILE
        if not os.path.lexists(path):
            if os.path.lexists(self.directory) and not self.directory.is_dir():
                raise TrainingError(f"{self.directory} is not a directory. Give --out a new or empty one.")
            if self.directory.is_dir() and set(os.listdir(self.directory)) - {_LOCK, RUN_FILE + _PARTIAL}:
                raise TrainingError(f"{self.directory} is not empty, and is no run. Give --out a new directory.")
            return None
        return _read_versioned(path).get("run")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock when its process ends, however that happens."""
        new = not self.directory.exists()
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.directory / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise TrainingError(f"Another trainer is using {self.directory}. Stop it, or use another --out.") from None
        with held:
            try:
                yield
            finally:
                if os.listdir(self.directory) == [_LOCK]:  # No run began, so no trace is left.
                    with contextlib.suppress(OSError):
                        (self.directory / _LOCK).unlink()
                        if new:
                            self.directory.rmdir()

    @contextlib.contextmanager
    def beginning(self) -> Iterator[None]:
        """Claims the directory while the tokenizer and data are prepared. After an error it is empty again."""
        if self.record() is not None:
            raise TrainingError(f"Another trainer has just used {self.directory}. Give the same command again.")
        self.write_record(None)
        self._remove_prepared()
        try:
            yield
        except BaseException:
            self._remove_prepared()
            (self.directory / RUN_FILE).unlink()
            raise

    def write_record(self, record: dict[str, Any] | None) -> None:
        partial = self.directory / (RUN_FILE + _PARTIAL)
        _write_versioned(partial, {"run": record})
        sync(*self.tokenizer.glob("*"))
        partial.replace(self.directory / RUN_FILE)
        sync(self.directory)

    def save(self, stage: int, step: int, state: dict[str, Any], tensors: Mapping[str, Tensor | Lent]) -> None:
        """A checkpoint after `stage` whole stages and `step` steps in all."""
        path, partial = self._checkpoints / f"stage-{stage:03}-step-{step:09}", self._checkpoints / _PARTIAL
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            write_tensors(tensors, partial / _TENSORS)
            _write_versioned(partial / _STATE, state | {"checksum": _checksum(state)})
            sync(partial / _TENSORS, partial)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(error.strerror or str(error)) from None
        # Any that are not older than this one were passed over as damaged.
        older = [each for each in self._complete() if _place(each) < _place(path)]
        self._discard(each for each in self._complete() if each not in older)
        partial.rename(path)
        sync(self._checkpoints)
        self._discard(older[KEPT_CHECKPOINTS - 1 :])

    def latest(self) -> Saved | None:
        """The newest checkpoint that can be read. Its tensors are mapped from the file."""
        for path in (found := self._complete()):
            try:
                return Saved(_read_state(path / _STATE), map_tensors(path / _TENSORS))
            except (TrainingError, ModelError, OSError) as error:
                log.warning("The checkpoint %s is damaged, so it is passed over: %s", path, error)
        if found:
            raise TrainingError(f"No checkpoint in {self._checkpoints} can be read. Restore them, or start a new run.")
        return None

    def _complete(self) -> list[Path]:
        """Newest first."""
        paths = (path for path in self._checkpoints.glob("stage-*") if _CHECKPOINT.fullmatch(path.name))
        return sorted(paths, key=_place, reverse=True)

    def _discard(self, paths: Iterable[Path]) -> None:
        """Each loses its name first, so that half a checkpoint never passes for one."""
        shutil.rmtree(self._checkpoints / _OLD, ignore_errors=True)
        for path in paths:
            shutil.rmtree(path.rename(self._checkpoints / _OLD))

    def _remove_prepared(self) -> None:
        for path in self.tokenizer, self.data:
            shutil.rmtree(path, ignore_errors=True)


def require_finite(tensors: Mapping[str, Tensor], team: Team) -> None:
    # The extremes show every NaN and infinity, and need no second tensor of the same size.
    own = {name: local(tensor) for name, tensor in tensors.items() if tensor.is_floating_point()}
    extremes = {name: torch.stack(tensor.aminmax()).float() for name, tensor in own.items() if tensor.numel()}
    pairs = list(extremes.values())  # A stage's own may be on the host.
    finite = torch.stack([pair.to(pairs[0].device) for pair in pairs]).isfinite().all(1).tolist() if pairs else []
    first = next((name for name, good in zip(extremes, finite, strict=True) if not good), None)
    for name in filter(None, team.share(first)):
        raise Diverged(f"{name} is not finite")


class Diverged(TrainingError):
    """The trainer adds where it happened, and the remedy."""


def _write_versioned(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format": FORMAT, "version": VERSION} | document, indent=1) + "\n")
    sync(path)


def _read_versioned(path: Path) -> dict[str, Any]:
    try:
        document = read_object(path)
    except ModelError as error:
        raise TrainingError(str(error).replace("Download or copy it again", "Restore it")) from None
    if document.pop("format", None) != FORMAT:
        raise TrainingError(f"{path} was not written by rorqual train. Give --out a new directory.")
    if (version := document.pop("version", None)) != VERSION:
        raise TrainingError(f"{path} has version {show(version)}, but this rorqual reads {VERSION}. Upgrade rorqual.")
    return document


def _read_state(path: Path) -> dict[str, Any]:
    """The checksum is optional in this version."""
    state = _read_versioned(path)
    if state.pop("checksum", None) not in (None, _checksum(state)):
        raise TrainingError(f"{path} fails its checksum.")
    return state


def _checksum(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def _place(checkpoint: Path) -> list[int]:
    return [int(number) for number in checkpoint.name.split("-")[1::2]]
