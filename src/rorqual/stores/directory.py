"""A cache directory: its format, its budget, and the changes that keep files and index in step."""

import collections
import contextlib
import errno
import functools
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from rorqual.durable import sync
from rorqual.errors import CacheError
from rorqual.stores.catalog import FAULTS, Catalog
from rorqual.stores.disk import DiskStore, in_parallel
from rorqual.stores.entries import Data, Origin, Page, Point, Store
from rorqual.stores.files import Files, make_private_directory, remove
from rorqual.stores.index import Index, Row
from rorqual.stores.records import DamageError, Record

log = logging.getLogger(__name__)

FORMAT = 1
_ROOT = re.compile(r"rorqual-cache-v([0-9]+)")
"""The one child of a cache directory. As a name, the version appears atomically and can't be torn."""
_HARMLESS = ("lost+found", ".DS_Store")
_THREADS = 16
_EVICTIONS_IN_TRANSACTION = 256
_WRITEBACK_SECONDS = 120
"""The kernel has written out older files by itself: Linux starts after 30 seconds."""


class CacheDirectory:
    """Any threads and processes may share one. The default budget is half of the space that it could take."""

    def __init__(self, path: str | os.PathLike[str], budget_bytes: int | None = None) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        try:
            self.files = Files(_claim(self.path))
            free_bytes = shutil.disk_usage(self.path).free
        except OSError as error:
            raise CacheError(f"The cache directory {self.path} can't be opened: {error.strerror}.") from error
        self.catalog = Catalog(self.files)
        self.threads = ThreadPoolExecutor(_THREADS, "rorqual-disk")
        self._logged: set[str] = set()
        self._unsynced: collections.deque[tuple[float, bytes]] = collections.deque()
        with self.tolerating("written"):
            self.catalog.audit()
        self.used_bytes = 0
        """What counts against the budget, as of the opening or this process's latest write."""
        with self.tolerating("read"):
            self.used_bytes = self.catalog.query(Index.total_bytes)
        self.budget_bytes = (free_bytes + self.used_bytes) // 2 if budget_bytes is None else budget_bytes

    def store(self, origin: Origin) -> Store:
        return DiskStore(self, origin)

    def close(self) -> None:
        self.sync()
        self.threads.shutdown()
        self.catalog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def tolerating(self, verb: str) -> Iterator[None]:
        """Logs each kind of fault once, and goes on."""
        try:
            yield
        except FAULTS as error:
            if (cause := _cause(error)) not in self._logged:
                self._logged.add(cause)
                log.warning("The cache directory %s can't be %s: %s. Work goes on without it.", self.path, verb, cause)

    @contextlib.contextmanager
    def insisting(self) -> Iterator[None]:
        """For a command, which must not pass over a fault."""
        try:
            yield
        except FAULTS as error:
            raise CacheError(f"The cache directory {self.path} can't be used: {_cause(error)}.") from error

    def put(self, origin: Origin, entries: Sequence[tuple[Page | Point, Data]], used_ns: int) -> None:
        """A page that has a file keeps it. Files go first: after a crash, the next opening lists them."""
        records = [Record.of(origin, entry, data) for entry, data in entries]
        headers = [record.header() for record in records]
        with self.files.locked():
            rows, created = [], []
            try:
                for record, header, (entry, data) in zip(records, headers, entries, strict=True):
                    rows.append(row := Row.of(record, len(header) + len(data), used_ns))
                    if not (held := self.files.exists(row.name)):
                        created.append(row.name)
                    if not held or isinstance(entry, Point):
                        self.files.write(row.name, header, data)
                        self._unsynced.append((time.monotonic(), row.name))
                self.catalog.change(lambda index: index.add_written(rows))
            except FAULTS:
                for name in created:  # Or they would take room that no budget counts.
                    remove(self.files.path(name))
                raise
            with contextlib.suppress(IndexError):
                while self._unsynced[0][0] < time.monotonic() - _WRITEBACK_SECONDS:
                    self._unsynced.popleft()

    def drop(self, choose: Callable[[Index], Iterable[bytes]]) -> int:
        """Remove entries, each before the next is chosen, and count them. Rows go first, for the sake of a crash."""
        names: list[bytes] = []

        def unlist(index: Index) -> None:
            names.clear()
            for name in choose(index):
                names.append(name)
                index.remove([name])

        with self.files.locked():
            try:
                self.catalog.change(unlist)
            finally:  # Even if a full disk had no room for the index's journal: then it has next time.
                for name in names:
                    remove(self.files.path(name))
        return len(names)

    def drop_if_damaged(self, names: Sequence[bytes]) -> None:
        """Looks again under the lock, since another process may have written them anew."""
        self.drop(lambda _: filter(self.damage, names))

    def damage(self, name: bytes) -> str | None:
        """What is wrong with an entry, if anything."""
        return found if isinstance(found := self.load(name), str) else None

    def load(self, name: bytes, likely_bytes: int = 0) -> Data | str:
        """An entry's data, or what is wrong with it. It raises for a fault that is not the entry's."""
        try:
            return self.files.read(name, likely_bytes)[1]
        except DamageError as error:
            return str(error)
        except FileNotFoundError:
            return "its file is missing"
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return "the disk can't read it"

    def shrink(self, most_bytes: int, unused_since_ns: int = 0) -> None:
        """Evict until it fits, and until nothing is left that was last used before that time."""

        def victims(index: Index) -> Iterator[bytes]:
            for _ in range(_EVICTIONS_IN_TRANSACTION):
                self.used_bytes = index.total_bytes()
                fits = self.used_bytes <= most_bytes
                row = None if fits and not unused_since_ns else index.next_to_go()
                if row is None or (fits and row.used_ns >= unused_since_ns):
                    return
                yield row.name

        while self.drop(victims) == _EVICTIONS_IN_TRANSACTION:
            pass

    def sync(self) -> None:
        paths: set[str | Path] = set()
        with contextlib.suppress(IndexError):
            while True:
                paths.add(self.files.path(self._unsynced.popleft()[1]))
        if paths:
            sync_if_there = functools.partial(sync, missing_ok=True)  # Another process may have removed it.
            with self.tolerating("written"):
                in_parallel(self.threads, sync_if_there, [*paths, *self.files.shards, self.files.root, self.path])
                # Closing any descriptor of the index drops SQLite's locks on it, so no transaction may be open.
                with self.files.locked():
                    self.catalog.change(lambda _: sync_if_there(self.catalog.path))


def _claim(path: Path) -> Path:
    """The root of this format's files. Nothing is changed until the directory is known to be a cache, or empty."""
    root = path / f"rorqual-cache-v{FORMAT}"
    if os.path.lexists(path) and not path.is_dir():
        raise CacheError(f"The cache directory {path} is not a directory.")
    names = sorted(set(os.listdir(path)).difference(_HARMLESS)) if path.exists() else []
    for name in names:
        if (match := _ROOT.fullmatch(name)) and int(match[1]) > FORMAT:
            raise CacheError(
                f"The cache directory {path} has format {match[1]}, which is newer than this rorqual's ({FORMAT}). "
                "Upgrade rorqual, or choose another directory."
            )
    if others := [name for name in names if name != root.name or not root.is_dir()]:
        raise CacheError(
            f"The cache directory {path} holds other files, such as {others[0]!r}. Choose a new or empty directory."
        )
    if names and root.stat().st_uid != os.geteuid():
        raise CacheError(f"The cache directory {path} belongs to another user. Choose one of your own.")
    make_private_directory(root)
    for directory in (path, root):
        with contextlib.suppress(OSError):  # The disk may be read-only, or `path` a mount point that is not ours.
            directory.chmod(0o700)
    return root


def _cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error)
