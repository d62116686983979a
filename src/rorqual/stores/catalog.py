"""Keeps a directory's index open and true to its files, whatever happens to either.

The directory's lock is always taken before the connection's.
"""

import contextlib
import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from rorqual.stores.files import Files, create_private, remove
from rorqual.stores.index import Index, Row
from rorqual.stores.records import DamageError

log = logging.getLogger(__name__)

T = TypeVar("T")

FAULTS = (OSError, sqlite3.Error, DamageError, UnicodeDecodeError, MemoryError)
"""SQLite quotes a damaged schema in its messages, which may then be no UTF-8, and may try to allocate a wrong size."""
_DISK_FAULTS = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
)


class Catalog:
    def __init__(self, files: Files) -> None:
        self.path = files.root / "index.sqlite"
        self.findings: list[str] = []
        """The faults of the index so far, which have been logged and worked around."""
        self._files = files
        self._mutex = threading.Lock()
        self._index: Index | None = None
        self._inode: int | None = None
        self._stand_in: Index | None = None
        """In memory, for reads while the index can be neither read nor rebuilt."""

    def query(self, action: Callable[[Index], T]) -> T:
        try:
            try:
                with self._mutex:
                    return action(self._connected())
            except FAULTS as error:
                if self._stand_in or not self._is_damage(error):
                    raise
                with self._files.locked():
                    return self.change(action)
        except FAULTS as error:
            if isinstance(error, TimeoutError) or _code(error) == sqlite3.SQLITE_BUSY:
                raise
            with self._mutex:
                if self._stand_in is None:
                    self._found(f"The index {self.path} can't be used ({error}), so one is kept in memory.")
                    self._stand_in = self._filled(Index("file::memory:"))
                return action(self._stand_in)

    def change(self, action: Callable[[Index], T]) -> T:
        """One transaction, under the directory's lock, which the caller holds. After damage `action` runs again."""
        with self._mutex:
            try:
                return self._transact(action)
            except FAULTS as error:
                if not self._is_damage(error):
                    raise
                self._rebuild(error)
            return self._transact(action)

    def audit(self) -> None:
        """Check the index, and make it list exactly the files that there are."""
        with self._files.locked():
            self.change(self._reconcile)
            for leftover in (self._files.incoming, f"{self.path}.new", f"{self.path}.new-journal"):
                remove(leftover)

    def close(self) -> None:
        with self._mutex:
            self._disconnect()
            self._drop_stand_in()

    def _reconcile(self, index: Index) -> None:
        index.check()
        listed, present = index.names(), self._files.names()
        if gone := listed - present:
            index.remove(gone)
            self._found(f"{len(gone):,} of the entries in {self._files.root} had lost their files.")
        index.add(self._rows(present - listed))
        index.connection.execute("UPDATE total SET bytes = bytes")  # A flipped bit can mark the file as read-only.

    def _transact(self, action: Callable[[Index], T]) -> T:
        index = self._connected()
        with index.connection:
            return action(index)

    def _connected(self) -> Index:
        """Another process may have rebuilt the index. The old file's inode is not reused while it is open here."""
        try:
            inode = self.path.stat().st_ino
        except FileNotFoundError:
            raise DamageError("it is missing") from None
        if self._index is None or inode != self._inode:
            self._disconnect()
            self._index = Index(f"{self.path.as_uri()}?mode=rw")
            self._index.configure()
            self._inode = inode
            self._drop_stand_in()
        return self._index

    def _is_damage(self, error: BaseException) -> bool:
        if _code(error) == sqlite3.SQLITE_READONLY:
            return os.access(self.path, os.W_OK)
        return not isinstance(error, OSError) and _code(error) not in _DISK_FAULTS

    def _rebuild(self, cause: BaseException) -> None:
        self._disconnect()
        fresh, new = self.path.with_name(f"{self.path.name}.new"), not self.path.exists()
        for leftover in (fresh, f"{fresh}-journal"):
            remove(leftover)
        create_private(fresh)
        index = Index(fresh.as_uri())
        with contextlib.closing(index.connection):
            new &= self._filled(index).total_bytes() == 0
        remove(f"{fresh}-journal")
        remove(f"{self.path}-journal")
        os.replace(fresh, self.path)
        if not new:
            self._found(f"The index {self.path} was damaged ({cause}), and has been rebuilt.")

    def _filled(self, index: Index) -> Index:
        with index.connection:
            index.create()
            index.add(self._rows(self._files.names()))
        return index

    def _rows(self, names: Iterable[bytes]) -> list[Row]:
        rows = []
        for name in sorted(names):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self._files.path(name))
                try:
                    rows.append(Row.of(self._files.describe(name), status.st_size, status.st_mtime_ns))
                except (DamageError, OSError):
                    # Listed as the oldest, it goes first, unless a read or a check reports it sooner.
                    rows.append(Row(name, None, 0, status.st_size, 0, None, None))
        return rows

    def _found(self, message: str) -> None:
        log.warning("%s", message)
        self.findings.append(message)

    def _disconnect(self) -> None:
        if self._index:
            self._index.connection.close()
        self._index = self._inode = None

    def _drop_stand_in(self) -> None:
        if self._stand_in:
            self._stand_in.connection.close()
        self._stand_in = None


def _code(error: BaseException) -> int:
    """SQLite's primary result code, or 0."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
