"""Bits per byte on human text that was held out, file by file."""

import random
import tempfile
from pathlib import Path

from recipes import records
from recipes.scores.subject import Subject
from rorqual.evaluation.scores import Data, score

QUICK_BYTES = 6000


def measure(subject: Subject) -> dict:
    folders = [subject.public / "heldout", *filter(None, [subject.heldout])]
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        for path in (path for folder in folders for path in sorted(folder.glob("*.jsonl*"))):
            name = path.name.partition(".")[0]
            data = _sample(path, Path(scratch) / f"{name}.jsonl") if subject.quick else path
            scores[name] = round(score(subject.engine, Data.of([data])).bits_per_byte, 3)
    return scores


def _sample(path: Path, target: Path) -> Path:
    left, kept, size = list(records.read(path)), [], 0
    random.Random(0).shuffle(left)
    while left and size < QUICK_BYTES:
        kept.append(left.pop())
        size += len(kept[-1]["text"])
    records.write(target, kept)
    return target
