"""The files of a corpus: flat arrays that are only appended to, and then memory-mapped.

A field named for another array says where its row's stretch of that array stops. It starts where the row before stops.
"""

import contextlib
import hashlib
import shutil
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt

VERSION = 1
TEXT, CONVERSATION, SAME_CONVERSATION = range(3)
"""The kinds of document. The last is a further transcript of the conversation before it."""


def _table(*fields: str) -> np.dtype[Any]:
    return np.dtype([(field, np.int64) for field in fields])


ARRAYS: dict[str, np.dtype[Any]] = {
    "tokens": np.dtype(np.int32),
    "scored": np.dtype(np.bool_),
    "pixels": np.dtype(np.uint8),
    "caption_tokens": np.dtype(np.int32),
    # `prompt` counts the tokens before the first that is scored.
    "documents": _table("tokens", "images", "kind", "prompt"),
    # `start` and `stop` are the span's positions in its document. The grids count patches and the aligner's cells.
    "images": _table("pixels", "start", "stop", "rows", "columns", "cell_rows", "cell_columns"),
    # The document and the image are the last ones before these stops.
    "captions": _table("caption_tokens", "documents", "images"),
    # A line of JSON for each image file that the data names: its path and its SHA-256.
    "linked": np.dtype(np.uint8),
}

Arrays = dict[str, npt.NDArray[Any]]


class Writer:
    """Appends to the arrays in a new folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        with contextlib.ExitStack() as stack:
            self._files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in ARRAYS}
            self._closing = stack.pop_all()
        self._counts = dict.fromkeys(ARRAYS, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def add(self, name: str, data: bytes) -> None:
        self._counts[name] += self._files[name].write(data) // ARRAYS[name].itemsize

    def add_row(self, name: str, **values: int) -> None:
        """The row's stretches of other arrays stop at what has been added to them so far."""
        row = [values[field] if field in values else self._counts[field] for field in ARRAYS[name].names or ()]
        self.add(name, np.array(row, np.int64).tobytes())

    def absorb(self, folder: Path) -> None:
        """Appends what another writer wrote, and deletes it."""
        before = dict(self._counts)
        for name, dtype in ARRAYS.items():
            with (folder / f"{name}.bin").open("rb") as file:
                while data := file.read(dtype.itemsize << 18):
                    if dtype.names:
                        rows = np.frombuffer(data, np.int64).reshape(-1, len(dtype.names))
                        data = (rows + np.array([before.get(field, 0) for field in dtype.names])).tobytes()
                    self.add(name, data)
        shutil.rmtree(folder)


def open_arrays(folder: Path) -> Arrays:
    def mapped(path: Path, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        # Slices of a plain array are much quicker to take than those of a memmap. An empty file can't be mapped.
        return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)

    return {name: mapped(folder / f"{name}.bin", dtype) for name, dtype in ARRAYS.items()}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
