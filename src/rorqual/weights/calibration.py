"""The temperatures of the drafter's confidence: an optional file of ours beside a checkpoint's shards."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from rorqual.config import Config
from rorqual.config.jsonfile import read_object
from rorqual.config.rules import show
from rorqual.errors import ModelError

CALIBRATION, VERSION = "dspark_calibration.json", 1
_LEAST, _MOST = 0.001, 1000


def write_temperatures(directory: Path, temperatures: Sequence[float]) -> None:
    partial = directory / f"{CALIBRATION}.partial"
    partial.write_text(json.dumps({"version": VERSION, "temperatures": list(temperatures)}) + "\n")
    partial.replace(directory / CALIBRATION)


def read_temperatures(directory: Path, config: Config) -> tuple[float, ...] | None:
    """One for each slot of a block."""
    if not config.has_drafter or not os.path.lexists(path := directory / CALIBRATION):
        return None
    document, slots = read_object(path), config.dspark_block_size
    if (version := document.get("version")) != VERSION:
        raise ModelError(f"{path} has version {show(version)}, but this rorqual reads {VERSION}. Upgrade rorqual.")
    values = document.get("temperatures")
    if not (
        isinstance(values, list)
        and len(values) == slots
        and all(type(value) in (int, float) and _LEAST <= value <= _MOST for value in values)
    ):
        raise ModelError(
            f"{path}: temperatures must be {slots} numbers from {_LEAST} to {_MOST}, not {show(values)}. "
            "Restore the file, or remove it."
        )
    return tuple(map(float, values))
