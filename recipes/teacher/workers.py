"""The jobs of the worker processes, which never import torch and so start at once."""

import json
import os
import random
import signal
import warnings
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from recipes.teacher import filters
from recipes.teacher.prompts import Prompts
from recipes.teacher.scripts import compile_scripts, transcript

_prompts = cache(Prompts)


@cache
def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def prepare() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The main process decides how to stop.
    warnings.simplefilter("ignore", SyntaxWarning)  # Parsing the teacher's code.


def write_scripts(folder: Path, topics: Path, seed: str, count: int) -> np.ndarray:
    rng = random.Random(seed)
    return compile_scripts([_prompts(topics).script(rng) for _ in range(count)], load_tokenizer(folder))


def read_records(folder: Path, rows: np.ndarray) -> list[tuple[str, bytes]]:
    """Returns "chat" or "prose" and a line of JSON for each finished slot that passes the filters."""
    rng = random.Random(zlib.crc32(rows.tobytes()))
    records = filter(None, (filters.record(transcript(row, load_tokenizer(folder)), rng) for row in rows))
    return [("prose" if "text" in r else "chat", json.dumps(r, ensure_ascii=False).encode() + b"\n") for r in records]
