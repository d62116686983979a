"""Puts what has been written on the disk."""

import os
from pathlib import Path


def sync(*paths: str | Path, missing_ok: bool = False) -> None:
    """Files or directories, so that a power cut can't leave a new name on data that was never written."""
    # Elsewhere a directory can't be opened, nor a file synced through a read-only handle.
    for path in paths if os.name == "posix" else ():
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            if missing_ok:
                continue
            raise
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
