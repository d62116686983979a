"""One origin's view of a cache directory, as the engine uses it: every fault is a logged miss."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, TypeVar

from rorqual.stores import cold
from rorqual.stores.entries import Data, Origin, Page, Point
from rorqual.stores.files import name_of
from rorqual.stores.records import DamageError

if TYPE_CHECKING:
    from rorqual.stores.directory import CacheDirectory

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_PAGES_UNDER_LOCK = 32
"""Other writers wait for no more than these."""
_ITEMS_IN_TASK = 8


def in_parallel(threads: Executor, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return _in_tasks(threads, lambda some: [function(item) for item in some], items, _ITEMS_IN_TASK)


def _in_tasks(threads: Executor, task: Callable[[Sequence[T]], list[R]], items: Sequence[T], size: int) -> list[R]:
    shares = [items[start : start + size] for start in range(0, len(items), size)]
    results: Iterator[list[R]] = map(task, shares)
    if len(shares) > 1:
        with contextlib.suppress(RuntimeError):  # An engine may close as Python exits, when no thread takes work.
            results = threads.map(task, shares)
    return [result for some in results for result in some]


class DiskStore:
    def __init__(self, directory: "CacheDirectory", origin: Origin) -> None:
        self._directory = directory
        self._files = directory.files
        self._catalog = directory.catalog
        self._origin, self._in_buffer = origin, cold.entries_in_buffer(origin.page_bytes)

    def held(self, keys: Sequence[bytes]) -> list[bool]:
        names = self._names(keys)
        listed = self._listed(names)
        return [name in listed or self._files.exists(name) for name in names]

    def points(self, anchors: Sequence[bytes]) -> list[Point]:
        points, wanted, damage = [], set(anchors), {}
        with self._directory.tolerating("read"):
            for name in self._catalog.query(lambda index: index.at_anchors(self._names(list(wanted)))):
                try:
                    record = self._files.describe(name)
                except (DamageError, OSError) as error:
                    damage[name] = getattr(error, "strerror", None) or str(error)
                    continue
                if record.origin == self._origin and isinstance(record.entry, Point) and record.entry.anchor in wanted:
                    points.append(record.entry)
        self._discard(damage)
        return points

    def read(self, keys: Sequence[bytes]) -> list[Data | None]:
        names = self._names(keys)
        results = _in_tasks(self._directory.threads, self._load_some, names, self._in_buffer or _ITEMS_IN_TASK)
        self._discard({name: found for name, found in zip(names, results, strict=True) if isinstance(found, str)})
        return [None if isinstance(found, str) else found for found in results]

    def write_pages(self, pages: Sequence[tuple[Page, Data]]) -> None:
        now = time.time_ns()
        with self._directory.tolerating("written"):
            for start in range(0, len(pages), _PAGES_UNDER_LOCK):
                self._directory.put(self._origin, pages[start : start + _PAGES_UNDER_LOCK], now)
                self._directory.shrink(self._directory.budget_bytes)

    def write_point(self, point: Point, data: Data, replaces: Sequence[bytes] = ()) -> None:
        kept = name_of(self._origin, point.key)
        with self._directory.tolerating("written"):
            self._directory.put(self._origin, [(point, data)], time.time_ns())
            if replaces:
                self._directory.drop(lambda index: set(index.of_turns(self._names(replaces))) - {kept})
            self._directory.shrink(self._directory.budget_bytes)

    def touch(self, keys: Sequence[bytes]) -> None:
        with self._directory.tolerating("written"), self._files.locked():
            self._catalog.change(lambda index: index.touch(self._names(keys), time.time_ns()))

    def close(self) -> None:
        """The directory stays open for its other stores."""
        self._directory.sync()

    def _names(self, keys: Sequence[bytes]) -> list[bytes]:
        return [name_of(self._origin, key) for key in keys]

    def _listed(self, names: Sequence[bytes]) -> set[bytes]:
        with self._directory.tolerating("read"):
            return self._catalog.query(lambda index: index.listed(names))
        return set()

    def _load_some(self, names: Sequence[bytes]) -> list[Data | str | None]:
        found = cold.read_cold(self._files, names, self._origin.page_bytes) if len(names) == self._in_buffer else {}
        for name in names:
            if name not in found:
                self._files.expect(name)
        return [found[name] if name in found else self._load(name) for name in names]

    def _load(self, name: bytes) -> Data | str | None:
        with self._directory.tolerating("read"):
            return self._directory.load(name, self._origin.page_bytes)
        return None

    def _discard(self, damage: dict[bytes, str]) -> None:
        """So that they can be written again. What has neither a row nor a file is a plain miss."""
        listed = self._listed(list(damage)) if damage else set()
        if names := [name for name in damage if name in listed or self._files.exists(name)]:
            others = f", and so are {len(names) - 1:,} more" if len(names) > 1 else ""
            log.warning("The cache entry %s is damaged (%s)%s.", self._files.path(names[0]), damage[names[0]], others)
            with self._directory.tolerating("written"):
                self._directory.drop_if_damaged(names)
