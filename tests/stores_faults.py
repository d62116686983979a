"""Seeded faults of a cache directory. `python tests/stores_faults.py 1000` runs that many.

After each: no wrong byte or point, no exception, undamaged entries are readable, and damaged ones can be written again.
"""

import collections
import contextlib
import errno
import itertools
import logging
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from rorqual.stores import files
from rorqual.stores.directory import CacheDirectory
from rorqual.stores.index import Index
from stored import ENTRY_BYTES, ORIGIN, data_of, file_of, flip, index_of, talk

TALKS = [talk(number, 3 + 4 * number) for number in range(4)]
KEYS = [key for each in TALKS for key in each.keys]
WRITERS_TALKS = [talk(("writer", number), 5 + number) for number in range(12)]


def check(store, talks, lost=(), *, all_points=True):
    for each in talks:
        found = store.points([each.point.anchor])
        assert found in ([], [each.point])
        assert found or each.point.key in lost or not all_points
        for key, held, data in zip(each.keys, store.held(each.keys), store.read(each.keys), strict=True):
            assert data in (None, data_of(key))
            assert key in lost or (held and data is not None)


def check_sound(path, lost=()):
    with CacheDirectory(path) as cache:
        store = cache.store(ORIGIN)
        check(store, TALKS, lost)
        assert all(each.write(store).is_whole_in(store) for each in TALKS)
        assert not any(map(cache.damage, cache.files.names()))
        assert cache.catalog.query(Index.names) == cache.files.names()
        assert not cache.files.incoming.exists()


def damage(path, generator, victim, harm):
    """While the directory is open or closed."""
    key = generator.choice(KEYS)
    target, lost = (index_of(path), ()) if victim == "index" else (file_of(path, key), [key])
    if generator.random() < 0.5:
        harm(target)
    else:
        with CacheDirectory(path) as cache:
            store = cache.store(ORIGIN)
            harm(target)
            # An index can lose a point silently, until it is checked at the next opening.
            check(store, TALKS, lost, all_points=victim != "index")
            store.touch(KEYS)
            check(store, [talk("later", 3).write(store)], all_points=victim != "index")
    check_sound(path, lost)


def flipped_entry(path, generator):
    damage(path, generator, "entry", lambda file: flip(file, generator, generator.choice([24, 400, None])))


def flipped_index(path, generator):
    def harm(file):
        for _ in range(generator.choice([1, 1, 8])):
            flip(file, generator, generator.choice([100, 4096, None, None, None]))

    damage(path, generator, "index", harm)


def truncated(path, generator):
    victim = generator.choice(["entry", "index"])
    damage(path, generator, victim, lambda file: os.truncate(file, generator.randrange(file.stat().st_size)))


def deleted(path, generator):
    damage(path, generator, generator.choice(["entry", "index"]), os.unlink)


@contextlib.contextmanager
def failing_disk(code, successes=0, *, index_too=True):
    """Permissions do not stop root, so the errors are injected. A file that fails is left half written."""
    calls, create, connect = itertools.count(), files.create_private, sqlite3.connect

    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    def create_some(path, *parts):
        if next(calls) >= successes:
            if code == errno.ENOSPC:
                create(path, *parts[:1])
            refuse()
        create(path, *parts)

    class Full(sqlite3.Connection):
        def __exit__(self, kind, *rest):
            if kind is None and self.in_transaction:
                self.rollback()
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorcode = sqlite3.SQLITE_FULL
                raise error
            return super().__exit__(kind, *rest)

    def connect_failing(name, **options):
        if code == errno.EROFS:
            return connect(name.replace("mode=rw", "mode=ro"), **options)
        return connect(name, **options, **({"factory": Full} if index_too and "memory" not in name else {}))

    access = os.access
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch("rorqual.stores.files.create_private", create_some))
        patches.enter_context(mock.patch("sqlite3.connect", connect_failing))
        if code == errno.EROFS:
            patches.enter_context(mock.patch("rorqual.stores.catalog.create_private", refuse))
            patches.enter_context(mock.patch.multiple(os, unlink=refuse, replace=refuse, mkdir=refuse, chmod=refuse))
            patches.enter_context(mock.patch("os.access", lambda path, mode: mode != os.W_OK and access(path, mode)))
        yield


def use_failing(path, generator, disk):
    if generator.random() < 0.3:
        generator.choice([os.unlink, lambda file: os.truncate(file, 5000)])(index_of(path))
    with disk, CacheDirectory(path) as cache:
        store, new = cache.store(ORIGIN), talk("new", 40)
        check(store, [new.write(store)], new.keys)
        store.touch(KEYS)
        check(store, TALKS)
    check_sound(path)


def full_disk(path, generator):
    disk = failing_disk(errno.ENOSPC, generator.randrange(41), index_too=generator.random() < 0.5)
    use_failing(path, generator, disk)


def read_only_disk(path, generator):
    use_failing(path, generator, failing_disk(errno.EROFS))


def write_for_ever(path, seed):
    """Reports each conversation that it has written. Every third is dropped again, so that kills hit removals too."""
    generator = random.Random(seed)
    with CacheDirectory(path) as cache:
        store = cache.store(ORIGIN)
        while True:
            number = generator.randrange(len(WRITERS_TALKS))
            each = WRITERS_TALKS[number].write(store)
            if number % 3 == 0:
                cache.drop(lambda _, keys=each.keys: [files.name_of(ORIGIN, key) for key in keys])
            print(number, flush=True)


@contextlib.contextmanager
def writer(path, generator):
    """A process that is killed at the end. The list then has what it certainly wrote."""
    command = [sys.executable, __file__, "write", str(path), str(generator.getrandbits(32))]
    environment = os.environ | {"PYTHONPATH": str(Path(files.__file__).parents[2])}
    written = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            numbers = [process.stdout.readline()]
            yield written
        finally:
            process.kill()
        numbers += process.stdout.read().split()
    assert process.returncode == -signal.SIGKILL
    written += [WRITERS_TALKS[number] for number in set(map(int, numbers)) if number % 3]


def check_after_writers(path, written):
    with CacheDirectory(path) as cache:
        assert not cache.catalog.findings
        check(cache.store(ORIGIN), written)
        check(cache.store(ORIGIN), WRITERS_TALKS, {key for each in WRITERS_TALKS for key in each.keys})
    check_sound(path)


def killed_writer(path, generator):
    with writer(path, generator) as written:
        time.sleep(generator.uniform(0, 0.03))
    check_after_writers(path, written)


def two_writers(path, generator):
    with writer(path, generator) as written, CacheDirectory(path, 1000 * ENTRY_BYTES) as cache:
        store = cache.store(ORIGIN)
        for number in generator.sample(range(len(WRITERS_TALKS)), 4):
            each = WRITERS_TALKS[number].write(store)
            check(store, [each], () if number % 3 else each.keys)
    check_after_writers(path, written)


FAULTS = (killed_writer, flipped_entry, flipped_index, truncated, deleted, full_disk, read_only_disk, two_writers)


def run(seed):
    fault = FAULTS[seed % len(FAULTS)]
    # Syncing only matters to a power cut, and would take most of the time.
    with tempfile.TemporaryDirectory() as path, mock.patch("os.fsync"):
        with CacheDirectory(path) as cache:
            for each in TALKS:
                each.write(cache.store(ORIGIN))
        try:
            fault(Path(path), random.Random(seed))
        except BaseException as error:
            error.add_note(f"{fault.__name__}, seed {seed}")
            raise
    return fault.__name__


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write_for_ever(sys.argv[2], int(sys.argv[3]))
    logging.disable(logging.WARNING)
    print("Passed:", dict(collections.Counter(map(run, range(int(sys.argv[1]))))))
