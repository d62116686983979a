"""The files of a cache directory, one for each entry. They are the truth, and the index only a guide to them.

A file appears whole, by a rename, and never changes, so reading needs no lock. Whoever changes anything holds `locked`.
"""

import contextlib
import errno
import fcntl
import functools
import io
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from rorqual.stores.entries import KEY_BYTES, Data, Origin
from rorqual.stores.records import MAX_HEADER_BYTES, DamageError, Record, check_data, read_header

LOCK_SECONDS = 5.0
_ORIGIN_BYTES = 8
NAME_BYTES = _ORIGIN_BYTES + KEY_BYTES
_NAME = re.compile(f"[0-9a-f]{{{2 * NAME_BYTES}}}")
_SHARDS = "0123456789abcdef"
"""Few, since each takes a block even when it is nearly empty."""


def name_of(origin: Origin, key: bytes) -> bytes:
    """What a key, an anchor or a turn is called in a directory, which many origins share."""
    return origin.digest[:_ORIGIN_BYTES] + key


def make_private_directory(path: Path) -> None:
    """With any parents that it lacks. One that exists is left as it is."""
    if not path.is_dir():
        make_private_directory(path.parent)
        with contextlib.suppress(FileExistsError):
            path.mkdir(0o700)
            path.chmod(0o700)


def create_private(path: str | Path, *parts: Data) -> None:
    with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
        os.fchmod(file.fileno(), 0o600)
        file.writelines(parts)


def remove(path: str | Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


@contextlib.contextmanager
def opened(path: str | Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class Files:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.shards = [root / shard for shard in _SHARDS]
        self.incoming = root / "incoming"
        """The file that is being written. It is all that a killed writer can leave half done."""

    def path(self, name: bytes) -> str:
        digits = name.hex()
        return f"{self.root}/{digits[2 * _ORIGIN_BYTES]}/{digits}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Against other threads and processes. Locking the directory itself works on a read-only disk too."""
        make_private_directory(self.root)
        deadline = time.monotonic() + LOCK_SECONDS
        with opened(self.root) as descriptor:
            while True:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise TimeoutError(errno.ETIMEDOUT, "another process keeps it locked") from None
                    time.sleep(0.001)
            try:
                yield
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if the process has forked.

    def names(self) -> set[bytes]:
        found: set[bytes] = set()
        for shard, letter in zip(self.shards, _SHARDS, strict=True):
            with contextlib.suppress(FileNotFoundError):
                listed = filter(_NAME.fullmatch, os.listdir(shard))
                found.update(bytes.fromhex(digits) for digits in listed if digits[2 * _ORIGIN_BYTES] == letter)
        return found

    def exists(self, name: bytes) -> bool:
        return os.access(self.path(name), os.F_OK)

    def expect(self, name: bytes) -> None:
        """Have the system start to read a file, so that the disk stays busy while others are copied and checked."""
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError), opened(self.path(name)) as descriptor:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)

    def describe(self, name: bytes) -> Record:
        with opened(self.path(name)) as descriptor:
            return header_of(os.read(descriptor, MAX_HEADER_BYTES), name)[0]

    def read(self, name: bytes, likely_bytes: int = 0) -> tuple[Record, Data]:
        """Data of up to `likely_bytes` comes with its header, in one request to the disk and one wait for the GIL."""
        with opened(self.path(name)) as descriptor:
            start = os.read(descriptor, MAX_HEADER_BYTES + likely_bytes)
            record, at = header_of(start, name)
            size = record.data_bytes
            data = memoryview(start)[at : at + size] if at + size <= len(start) else os.pread(descriptor, size, at)
        check_data(data, record)
        return record, data

    def write(self, name: bytes, header: bytes, data: Data) -> None:
        path = Path(self.path(name))
        make_private_directory(path.parent)
        try:
            remove(self.incoming)
            create_private(self.incoming, header, data)
            os.replace(self.incoming, path)
        except OSError:
            remove(self.incoming)
            raise


def header_of(start: bytes, name: bytes) -> tuple[Record, int]:
    """From the start of a file, with the header's length."""
    stream = io.BytesIO(start)
    record = read_header(stream.read)
    if name_of(record.origin, record.entry.key) != name:
        raise DamageError("it holds another entry")
    return record, stream.tell()
