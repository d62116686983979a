"""Reads a checkpoint's small files: bounded in size, in any Unicode encoding, with an error that names the file."""

import json
import os
import stat
from pathlib import Path
from typing import Any

from rorqual.errors import ModelError

MAX_JSON_BYTES = 256 << 20  # The released index, the largest such file, has under 10 MB.
_LFS_POINTER = b"version https://git-lfs"


def regular_file_size(path: Path) -> int:
    """The size of a file, following links. Pipes and devices are refused, because reading them may never end."""
    try:
        status = path.stat()
    except FileNotFoundError:
        cause = f"is a broken link to {os.readlink(path)}" if path.is_symlink() else "is missing"
        raise ModelError(f"{path} {cause}. Download or copy it again.") from None
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise ModelError(f"{path} is not a regular file.")
    return status.st_size


def refuse_lfs_pointer(path: Path, first_bytes: bytes) -> None:
    if first_bytes.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")


def read_text(path: Path, max_bytes: int = MAX_JSON_BYTES) -> str:
    """The text of a JSON file in UTF-8, UTF-16 or UTF-32, without its byte-order mark."""
    size = regular_file_size(path)
    if size > max_bytes:
        raise ModelError(f"{path} has {size:,} bytes; the limit for this file is {max_bytes:,}.")
    if size == 0:
        raise ModelError(f"{path} is empty. Download or copy it again.")
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    refuse_lfs_pointer(path, data)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not Unicode text (byte {error.start}). Save it as UTF-8.") from None


def parse_object(text: str | bytes, origin: str) -> dict[str, Any]:
    """A JSON object in which no key has two different values."""
    try:
        value = json.loads(text, object_pairs_hook=without_conflicts)
    except RecursionError:
        raise ModelError(f"{origin} is not valid JSON: it is nested too deeply.") from None
    except ValueError as error:
        raise ModelError(f"{origin} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{origin} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_object(path: Path, max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    return parse_object(read_text(path, max_bytes), str(path))


def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a key with two different values."""
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, value in pairs:
            if merged[key] != value:
                raise ValueError(f"the key {key[:200]!r} appears twice with different values")
    return merged
