"""A conversation as one file: a preamble, the records of its pages and points, and a checksum over their order.

Both directions hold one entry in memory at a time. No name in a file becomes a path but as hexadecimal digits.
"""

import contextlib
import os
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from rorqual.durable import sync
from rorqual.errors import CacheError
from rorqual.stores.conversations import Conversation
from rorqual.stores.directory import CacheDirectory
from rorqual.stores.entries import Data, Origin, Page
from rorqual.stores.files import name_of, remove
from rorqual.stores.records import DamageError, Record, read_data, read_exactly, read_header

FORMAT = 1
MAX_ENTRIES = 1 << 17
_MAGIC = b"rorqual-export\0\0"
_PREAMBLE = struct.Struct("<16sII")
"""The magic, the format, and the number of entries."""


def export(directory: CacheDirectory, conversation: Conversation, path: Path) -> int:
    """Returns the file's size. It appears whole or not at all, and never in the place of another."""
    if not conversation.complete:
        raise CacheError(f"Conversation {conversation.id} has lost some of its pages, so it can't be exported.")
    try:
        if os.path.lexists(path):
            raise FileExistsError
        descriptor, draft = tempfile.mkstemp(prefix=".rorqual-export-", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                os.fchmod(descriptor, 0o600)
                file.writelines(_parts(directory, conversation))
                file.flush()
                os.fsync(descriptor)
                size = file.tell()
            _publish(draft, path)
        finally:
            remove(draft)
    except FileExistsError:
        raise CacheError(f"{path} exists already. Choose another name.") from None
    except OSError as error:
        raise CacheError(f"{path} can't be written: {error.strerror}.") from error
    with contextlib.suppress(OSError):  # Not every file system syncs a directory.
        sync(path.parent)
    return size


def _parts(directory: CacheDirectory, conversation: Conversation) -> Iterator[Data]:
    rows = conversation.pages + conversation.points
    yield (preamble := _PREAMBLE.pack(_MAGIC, FORMAT, len(rows)))
    checksum = xxhash.xxh3_128(preamble)
    for row in rows:
        try:
            record, data = directory.files.read(row.name)
        except (DamageError, OSError) as error:
            raise CacheError(
                f"Conversation {conversation.id} can't be exported: {directory.files.path(row.name)} is damaged or "
                "gone. See `rorqual cache verify`."
            ) from error
        checksum.update(header := record.header())
        yield header
        yield data
    yield checksum.digest()


def _publish(draft: str, path: Path) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:  # Without hard links, as on a memory stick, an empty file claims the name for a moment.
        path.touch(0o600, exist_ok=False)
        os.replace(draft, path)


class Export:
    """A file that has been checked from end to end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pages = self.points = self.tokens = 0
        for record, _ in self._entries():
            self.origin = record.origin
            if isinstance(record.entry, Page):
                self.pages += 1
            else:
                self.points += 1
                self.tokens = max(self.tokens, record.entry.position)

    def require(self, origin: Origin) -> None:
        made = self.origin
        if made.weights != origin.weights:
            raise CacheError(
                f"{self.path} was made with other weights: {made.model!r:.200} ({made.weights:.24}), "
                f"not {origin.model!r:.200} ({origin.weights:.24}). Give its own model as --model."
            )
        if made.numerics != origin.numerics:
            raise CacheError(
                f"{self.path} was made with other numerics: {made.numerics!r:.80}, not {origin.numerics!r}. "
                "Give the --numerics and the kind of --device that made it."
            )
        if made != origin:
            raise CacheError(f"{self.path} was made with another layout of pages, by another version of rorqual.")

    def add_to(self, directory: CacheDirectory) -> None:
        """It evicts nothing, since the directory's budget is its engine's to choose."""
        now = time.time_ns()
        for record, data in self._entries():
            self.require(record.origin)  # The file may have been replaced since it was checked.
            if directory.files.exists(name := name_of(record.origin, record.entry.key)):
                directory.drop_if_damaged([name])
            directory.put(record.origin, [(record.entry, data)], now)

    def _entries(self) -> Iterator[tuple[Record, bytes]]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise CacheError(f"{self.path} is not a regular file.")
            with self.path.open("rb") as file:
                yield from self._checked(file)
        except DamageError as error:
            raise CacheError(f"{self.path} is damaged: {error}. Export or copy it again.") from error
        except OSError as error:
            raise CacheError(f"{self.path} can't be read: {error.strerror}.") from error

    def _checked(self, file: BinaryIO) -> Iterator[tuple[Record, bytes]]:
        file_bytes = os.fstat(file.fileno()).st_size
        if file.read(len(_MAGIC)) != _MAGIC:
            raise CacheError(f"{self.path} is not an exported conversation, or is damaged at its start.")
        preamble = _MAGIC + read_exactly(file.read, _PREAMBLE.size - len(_MAGIC))
        _, version, count = _PREAMBLE.unpack(preamble)
        if version > FORMAT:
            raise CacheError(
                f"{self.path} has format {version}, which is newer than this rorqual's ({FORMAT}). Upgrade rorqual."
            )
        if not 0 < count <= MAX_ENTRIES:
            raise DamageError(f"it claims {count:,} entries, and the limit is {MAX_ENTRIES:,}")
        checksum, chain = xxhash.xxh3_128(preamble), _Chain()
        for _ in range(count):
            record = read_header(file.read)
            if record.data_bytes > file_bytes - file.tell():
                raise DamageError("it is cut short")
            chain.extend(record)
            checksum.update(record.header())
            yield record, read_data(file.read, record)
        if read_exactly(file.read, checksum.digest_size) != checksum.digest() or file.read(1):
            raise DamageError("it does not end with its checksum")
        if not chain.points:
            raise DamageError("it has no resume point")


class _Chain:
    """Checks that records make one conversation, with every page before whatever follows it."""

    def __init__(self) -> None:
        self.points: set[bytes] = set()
        self._numbers: dict[bytes | None, int] = {None: -1}
        self._origin: Origin | None = None

    def extend(self, record: Record) -> None:
        entry = record.entry
        self._origin = self._origin or record.origin
        if record.origin != self._origin:
            raise DamageError("it mixes models")
        if entry.parent not in self._numbers or entry.key in self._numbers or entry.key in self.points:
            raise DamageError("its pages do not form a chain")
        if not isinstance(entry, Page):
            self.points.add(entry.key)
        elif entry.number == self._numbers[entry.parent] + 1 and record.data_bytes == record.origin.page_bytes:
            self._numbers[entry.key] = entry.number
        else:
            raise DamageError("a page has the wrong number or size")
