"""A cache directory as a user sees it: a conversation is a turn's points with the pages that lead to them."""

import collections
import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from rorqual.errors import CacheError
from rorqual.stores.directory import CacheDirectory
from rorqual.stores.entries import Origin, Point, is_approximate
from rorqual.stores.index import Index, Row
from rorqual.stores.records import DamageError


@dataclass(frozen=True)
class Conversation:
    id: str
    origin: Origin
    tokens: int
    exact: bool
    complete: bool
    """Whether every page is there."""
    pages: list[Row]
    """Parents first."""
    points: list[Row]

    @property
    def disk_bytes(self) -> int:
        """Including pages that it shares."""
        return sum(row.disk_bytes for row in self.pages + self.points)

    @property
    def used_ns(self) -> int:
        return max(row.used_ns for row in self.points)


def conversations(directory: CacheDirectory) -> list[Conversation]:
    """The most recently used first. It reads no data."""
    rows = {row.name: row for row in directory.catalog.query(Index.rows)}
    turns: dict[bytes, list[tuple[Row, Point]]] = collections.defaultdict(list)
    origins = {}
    for row in rows.values():
        if row.turn is not None:
            with contextlib.suppress(DamageError, FileNotFoundError):  # The first is for `verify` to report.
                record = directory.files.describe(row.name)
                if isinstance(record.entry, Point):
                    turns[row.turn].append((row, record.entry))
                    origins[row.turn] = record.origin
    found = [_conversation(turn, origins[turn], points, rows) for turn, points in turns.items()]
    return sorted(found, key=lambda conversation: -conversation.used_ns)


def find(directory: CacheDirectory, start_of_id: str) -> Conversation:
    matches = [each for each in conversations(directory) if start_of_id and each.id.startswith(start_of_id.lower())]
    if len(matches) != 1:
        count = "more than one conversation" if matches else "no conversation"
        raise CacheError(f"{directory.path} has {count} with the id {start_of_id!r:.80}. See `rorqual cache list`.")
    return matches[0]


def forget(directory: CacheDirectory, conversation: Conversation) -> None:
    """Drop its points, and the pages that lead nowhere else."""

    def unshared(index: Index) -> Iterator[bytes]:
        yield from (row.name for row in conversation.points)
        yield from (row.name for row in reversed(conversation.pages) if index.newest_child(row) is None)

    directory.drop(unshared)


def _conversation(turn: bytes, origin: Origin, points: list[tuple[Row, Point]], rows: dict[bytes, Row]) -> Conversation:
    pages: dict[bytes, Row] = {}
    complete = True
    for row, _ in points:
        parent = row.parent
        while parent in rows and parent not in pages:
            pages[parent] = rows[parent]
            parent = rows[parent].parent
        complete &= parent is None or parent in pages
    return Conversation(
        id=hashlib.blake2b(turn, digest_size=6).hexdigest(),
        origin=origin,
        tokens=max(point.position for _, point in points),
        exact=not any(is_approximate(name) for name in [*pages, *(row.name for row, _ in points)]),
        complete=complete,
        pages=sorted(pages.values(), key=lambda row: row.depth),
        points=[row for row, _ in sorted(points, key=lambda pair: pair[1].position)],
    )
