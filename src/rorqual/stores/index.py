"""The SQLite index of a cache directory: what it holds, how that is chained, and what goes next.

Nothing that reaches the engine is taken from it unchecked, and all of it but the times of use can be rebuilt.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rorqual.stores.entries import Page
from rorqual.stores.files import NAME_BYTES, name_of
from rorqual.stores.records import DamageError, Record

_BLOCK_BYTES = 4096
_LISTING_BYTES = 512
"""An allowance for an entry's share of the index and of its directory."""

# Every column is in a second b-tree, so that SQLite's integrity check notices a flipped bit in any of them.
_SCHEMA = (
    "CREATE TABLE entries (name BLOB PRIMARY KEY, parent BLOB, depth INTEGER, bytes INTEGER, used INTEGER, "
    "anchor BLOB, turn BLOB) WITHOUT ROWID",
    "CREATE INDEX by_use ON entries (used, depth DESC, bytes)",
    "CREATE INDEX by_parent ON entries (parent, used)",
    "CREATE INDEX by_anchor ON entries (anchor) WHERE anchor IS NOT NULL",
    "CREATE INDEX by_turn ON entries (turn) WHERE turn IS NOT NULL",
    # The total is kept twice, since a wrong one could evict everything before the next check.
    "CREATE TABLE total (bytes INTEGER, copy INTEGER)",
    "CREATE TRIGGER added AFTER INSERT ON entries "
    "BEGIN UPDATE total SET bytes = bytes + new.bytes, copy = copy + new.bytes; END",
    "CREATE TRIGGER removed AFTER DELETE ON entries "
    "BEGIN UPDATE total SET bytes = bytes - old.bytes, copy = copy - old.bytes; END",
)
_VALUES_IN_QUERY = 500


def disk_bytes(file_bytes: int) -> int:
    """What an entry counts for in the budget."""
    return -(-file_bytes // _BLOCK_BYTES) * _BLOCK_BYTES + _LISTING_BYTES


class Row(NamedTuple):
    name: bytes
    parent: bytes | None
    depth: int
    """Greater than its parent's."""
    disk_bytes: int
    used_ns: int
    anchor: bytes | None
    """None for a page."""
    turn: bytes | None

    @classmethod
    def of(cls, record: Record, file_bytes: int, used_ns: int) -> "Row":
        origin, entry = record.origin, record.entry
        name, size = name_of(origin, entry.key), disk_bytes(file_bytes)
        parent = None if entry.parent is None else name_of(origin, entry.parent)
        if isinstance(entry, Page):
            return cls(name, parent, entry.number, size, used_ns, None, None)
        turn = None if entry.turn is None else name_of(origin, entry.turn)
        depth = entry.position // origin.page_tokens + 1
        return cls(name, parent, depth, size, used_ns, name_of(origin, entry.anchor), turn)


class Index:
    """For one thread at a time. A change is kept once `connection` commits."""

    def __init__(self, uri: str) -> None:
        self.connection = sqlite3.connect(uri, uri=True, timeout=2, check_same_thread=False)
        self._run = self.connection.execute

    def configure(self) -> None:
        # A journal survives a killed process without syncing, and a power cut at worst costs a rebuild.
        # A write-ahead log could not be read on a full or read-only disk.
        self._run("PRAGMA synchronous = OFF")
        self._run("PRAGMA journal_mode = TRUNCATE")
        self._run("PRAGMA cell_size_check = ON")

    def create(self) -> None:
        self.configure()
        for statement in _SCHEMA:
            self._run(statement)
        self._run("INSERT INTO total VALUES (0, 0)")

    def check(self) -> None:
        if {sql for (sql,) in self._run("SELECT sql FROM sqlite_master")} != set(_SCHEMA):
            raise DamageError("its tables are wrong")
        if self._run("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
            raise DamageError("it fails SQLite's integrity check")
        if self._run("SELECT coalesce(sum(bytes), 0) FROM entries").fetchall() != [(self.total_bytes(),)]:
            raise DamageError("its total is wrong")

    def total_bytes(self) -> int:
        match self._run("SELECT bytes FROM total WHERE bytes = copy").fetchall():
            case [(int(total),)]:
                return total
        raise DamageError("its total is wrong")

    def counts(self) -> tuple[int, int]:
        """Of pages and of points."""
        return self._run("SELECT count(*) - count(anchor), count(anchor) FROM entries").fetchone()

    def names(self) -> set[bytes]:
        return {_name(name) for (name,) in self._run("SELECT name FROM entries")}

    def rows(self) -> list[Row]:
        return self._rows("")

    def listed(self, names: Sequence[bytes]) -> set[bytes]:
        return set(self._among("name", names))

    def at_anchors(self, anchors: Sequence[bytes]) -> list[bytes]:
        return self._among("anchor", anchors)

    def of_turns(self, turns: Sequence[bytes]) -> list[bytes]:
        return self._among("turn", turns)

    def add(self, rows: Sequence[Row]) -> None:
        self.remove(row.name for row in rows)
        self.connection.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def add_written(self, rows: Sequence[Row]) -> None:
        """A page that nothing leads to counts as never used, or a chain too long for the budget loses its head."""
        for row in rows:
            stranded = row.anchor is None and row.parent and not self._rows("WHERE name = ? AND used > 0", row.parent)
            self.add([row._replace(used_ns=0) if stranded else row])

    def remove(self, names: Iterable[bytes]) -> None:
        for name in names:
            self._run("DELETE FROM entries WHERE name = ?", (name,))

    def touch(self, names: Sequence[bytes], used_ns: int) -> None:
        for start in range(0, len(names), _VALUES_IN_QUERY):
            some = names[start : start + _VALUES_IN_QUERY]
            self._run(f"UPDATE entries SET used = ? WHERE name IN ({_marks(some)})", (used_ns, *some))

    def newest_child(self, row: Row) -> Row | None:
        found = self._rows("WHERE parent = ? AND depth > ? ORDER BY used DESC LIMIT 1", row.name, row.depth)
        return found[0] if found else None

    def next_to_go(self) -> Row | None:
        """The least recently used entry, and the deepest among equals.

        To use a page is to use those before it. Writes leave that unsaid, so that their cost does not depend on a
        chain's length, and the times are put right here, for a whole chain at once.
        """
        previous = None
        while found := self._rows("ORDER BY used, depth DESC LIMIT 1"):
            if found == previous:
                raise DamageError("a row does not change")
            previous, chain = found, found.copy()
            while (child := self.newest_child(chain[-1])) and child.used_ns >= chain[-1].used_ns:
                chain.append(child)
            if len(chain) == 1:
                if not self.listed([chain[0].name]):
                    raise DamageError("a row is out of order")
                return chain[0]
            self.touch([row.name for row in chain[:-1]], chain[-1].used_ns)
        return None

    def _rows(self, clauses: str, *values: object) -> list[Row]:
        rows = [Row(*row) for row in self._run(f"SELECT * FROM entries {clauses}", values)]
        for row in rows:
            _name(row.name)
            if not all(isinstance(number, int) for number in (row.depth, row.disk_bytes, row.used_ns)):
                raise DamageError("a row is not valid")
        return rows

    def _among(self, column: str, values: Sequence[bytes]) -> list[bytes]:
        names: list[bytes] = []
        for start in range(0, len(values), _VALUES_IN_QUERY):
            some = values[start : start + _VALUES_IN_QUERY]
            found = self._run(f"SELECT name FROM entries WHERE {column} IN ({_marks(some)})", some)
            names += (_name(name) for (name,) in found)
        return names


def _marks(values: Sequence[bytes]) -> str:
    return ",".join("?" * len(values))


def _name(value: Any) -> bytes:
    if not isinstance(value, bytes) or len(value) != NAME_BYTES:
        raise DamageError("a row is not valid")
    return value
