"""The disk store: what it keeps, what it evicts, what it refuses, and what faults do to it."""

import dataclasses
import errno
import mmap
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stores_faults
from rorqual import CacheError
from rorqual.stores import cold, files
from rorqual.stores.directory import CacheDirectory
from rorqual.stores.entries import Origin
from rorqual.stores.index import Index
from stored import ENTRY_BYTES, ORIGIN, data_of, file_of, index_of, key_of, snapshot, talk


@pytest.fixture
def cache(tmp_path):
    with CacheDirectory(tmp_path) as directory:
        yield directory


@pytest.fixture
def store(cache):
    return cache.store(ORIGIN)


def test_what_was_written_is_there_after_a_restart(tmp_path, caplog):
    with CacheDirectory(tmp_path / "new" / "odd ?#%name") as cache:
        written = talk("a", 601).write(cache.store(ORIGIN))
    with CacheDirectory(cache.path) as cache:
        store = cache.store(ORIGIN)
        assert written.is_whole_in(store)
        assert store.held([*written.keys, key_of("other")]) == [True] * 602 + [False]
        assert store.read([key_of("other")]) == [None]
    assert not caplog.records


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="needs os.RWF_NOWAIT")
def test_a_cold_context_is_read_past_the_page_cache_and_its_damage_is_a_miss(cache, caplog, monkeypatch):
    size, pages = 300_000, talk("a", 30).pages
    store, keys = cache.store(dataclasses.replace(ORIGIN, page_bytes=size)), [page.key for page in pages]
    expected = [data_of(key, size * (1 + (key == keys[2]))) for key in keys]  # One is as large as a point.
    store.write_pages(list(zip(pages, expected, strict=True)))
    paths = [file_of(cache.path, key) for key in keys]
    assert not cold._is_cold(str(paths[0]), size)
    os.truncate(paths[4], size)
    paths[5].write_bytes(paths[5].read_bytes()[:-1] + bytes([expected[5][-1] ^ 1]))
    shutil.copyfile(paths[7], paths[6])
    paths[14].unlink()
    try:
        os.close(os.open(paths[0], os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("needs a file system with direct reads")
    monkeypatch.setattr(cold, "_is_cold", lambda *_: True)
    found = store.read(keys)
    assert found == [None if at in (4, 5, 6, 14) else data for at, data in enumerate(expected)]
    direct = [at for at, data in enumerate(found) if isinstance(getattr(data, "obj", None), mmap.mmap)]
    assert direct == sorted({*range(26)} - {2, 4, 5, 6, 14})  # Two buffers are full.
    assert "and so are 3 more" in caplog.text


def test_a_python_that_cannot_ask_the_page_cache_reads_a_long_context(cache, monkeypatch):
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    store, pages = cache.store(dataclasses.replace(ORIGIN, page_bytes=300_000)), talk("a", 14).pages
    expected = [data_of(page.key, 300_000) for page in pages]
    store.write_pages(list(zip(pages, expected, strict=True)))
    assert store.read([page.key for page in pages]) == expected


def test_origins_never_meet(cache, store):
    written = talk("a", 2).write(store)
    other = cache.store(dataclasses.replace(ORIGIN, weights="other"))
    assert (other.held(written.keys), other.read(written.keys)) == ([False] * 3, [None] * 3)
    assert other.points([written.point.anchor]) == []
    assert written.is_whole_in(cache.store(dataclasses.replace(ORIGIN, model="renamed")))


def test_a_held_page_keeps_its_data_and_a_held_point_takes_the_new(store):
    written = talk("a", 1).write(store)
    point = dataclasses.replace(written.point, whole=False)
    store.write_pages([(written.pages[0], b"new")])
    store.write_point(point, b"new")
    assert store.read(written.keys) == [data_of(written.keys[0]), b"new"]
    assert store.points([point.anchor]) == [point]


def test_a_point_drops_the_turns_that_it_replaces_but_never_itself(store):
    first, other = talk("first", 2).write(store), talk("other", 2).write(store)
    second = talk("second", 1, after=first.pages).write(store)
    store.write_point(second.point, data_of(second.point.key), [first.point.turn, second.point.turn])
    assert store.points([first.point.anchor]) == [] and store.read([first.point.key]) == [None]
    assert second.is_whole_in(store) and other.is_whole_in(store)


def test_the_least_recently_used_chain_loses_its_tail(cache, store):
    cache.budget_bytes = 12 * ENTRY_BYTES
    touched, untouched = talk("touched", 4).write(store), talk("untouched", 4).write(store)
    store.touch(touched.keys)
    new = talk("new", 4).write(store)
    assert store.held(untouched.keys) == [True, True, False, False, False]
    assert touched.is_whole_in(store) and new.is_whole_in(store)


def test_a_later_turn_keeps_the_pages_before_it(cache, store):
    cache.budget_bytes = 11 * ENTRY_BYTES
    first = talk("first", 4).write(store)
    other = talk("other", 4).write(store)
    second = talk("second", 3, after=first.pages).write(store)
    assert second.is_whole_in(store)
    assert store.held([first.point.key, *other.keys]) == [False, True, True, True, False, False]


@pytest.mark.parametrize("at_once", [1, 7, 100])
def test_a_chain_longer_than_the_budget_keeps_its_head(cache, store, at_once):
    cache.budget_bytes = 40 * ENTRY_BYTES
    pages = talk("long", 100).pages
    for start in range(0, 100, at_once):
        store.write_pages([(page, data_of(page.key)) for page in pages[start : start + at_once]])
    assert store.held([page.key for page in pages]) == [True] * 40 + [False] * 60


def test_a_write_with_eviction_costs_the_same_however_many_entries_there_are(tmp_path):
    def steps(talks):
        with CacheDirectory(tmp_path / str(talks), talks * 10 * ENTRY_BYTES) as cache:
            store, counted = cache.store(ORIGIN), []
            for number in range(talks):
                talk(number, 9).write(store)
            cache.catalog.query(lambda index: index.connection.set_progress_handler(lambda: counted.append(1), 1))
            talk("new", 9).write(store)
            return len(counted)

    # These are steps of SQLite's machine, which a scan would multiply by 20. A search takes one or two more at an edge.
    assert steps(100) <= 1.05 * steps(5)


def test_a_context_of_128k_takes_at_most_910_bytes_a_token(tmp_path):
    origin = Origin("w" * 128, "n" * 128, 256, 227_840, "/a/long/path" * 30)
    with CacheDirectory(tmp_path) as cache:
        data = b"x" * origin.page_bytes
        cache.store(origin).write_pages([(page, data) for page in talk("a", 512).pages])
        counted = cache.catalog.query(Index.total_bytes)
    allocated = sum(each.stat().st_blocks * 512 for each in (tmp_path, *tmp_path.rglob("*")))
    shutil.rmtree(tmp_path)
    assert max(allocated, counted) <= 910 * 512 * 256


@pytest.mark.parametrize("umask", [0, 0o277])
def test_only_the_owner_has_access(tmp_path, umask):
    tmp_path.chmod(0o755)
    before = os.umask(umask)
    try:
        with CacheDirectory(tmp_path) as cache:
            talk("a", 5).write(cache.store(ORIGIN))
    finally:
        os.umask(before)
    for each in (tmp_path, *tmp_path.rglob("*")):
        assert stat.S_IMODE(each.stat().st_mode) == (0o700 if each.is_dir() else 0o600), each


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: (path / "rorqual-cache-v2").mkdir(parents=True), "format 2, which is newer"),
        (lambda path: (path / "photos").mkdir(parents=True), "holds other files, such as 'photos'"),
        (lambda path: path.write_text("x"), "is not a directory"),
    ],
)
def test_what_is_no_cache_of_this_format_is_refused_unchanged(tmp_path, make, message):
    make(path := tmp_path / "cache")
    before = snapshot(tmp_path)
    with pytest.raises(CacheError, match=message) as refusal:
        CacheDirectory(path)
    assert str(path) in str(refusal.value) and snapshot(tmp_path) == before


def test_threads_and_directories_share_one_budget(tmp_path, caplog):
    budget = 60 * ENTRY_BYTES
    with CacheDirectory(tmp_path, budget) as one, CacheDirectory(tmp_path, budget) as two:

        def work(number):
            store = (one, two)[number % 2].store(ORIGIN)
            written = talk(number % 20, 6).write(store)
            store.touch(written.keys)
            stores_faults.check(store, [written], written.keys)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(60)))
        assert one.catalog.query(Index.names) == one.files.names()
        assert len(one.files.names()) == 60
    assert not caplog.records


def test_a_file_under_another_name_is_a_logged_miss_and_is_written_again(tmp_path, store, caplog):
    written = talk("a", 2).write(store)
    shutil.copy(file_of(tmp_path, written.keys[0]), file_of(tmp_path, written.keys[1]))
    assert store.read(written.keys[1:2]) == [None] and store.held(written.keys) == [True, False, True]
    assert "is damaged" in caplog.text
    assert written.write(store).is_whole_in(store)


def test_a_wrong_total_in_the_index_evicts_nothing(cache, store):
    old = talk("old", 2).write(store)
    cache.catalog.change(lambda index: index.connection.execute("UPDATE total SET bytes = 1 << 60"))
    assert talk("new", 2).write(store).is_whole_in(store) and old.is_whole_in(store)


def test_one_process_follows_the_index_that_another_rebuilt(tmp_path, store):
    first = talk("first", 2).write(store)
    index_of(tmp_path).unlink()
    with CacheDirectory(tmp_path) as other:
        second = talk("second", 2).write(other.store(ORIGIN))
    assert first.is_whole_in(store) and second.is_whole_in(store)


def test_a_directory_that_is_deleted_in_use_fills_again(tmp_path, store):
    written = talk("a", 2).write(store)
    shutil.rmtree(tmp_path)
    assert store.read(written.keys) == [None] * 3
    assert written.write(store).is_whole_in(store)


def test_a_full_disk_is_logged_once_and_used_again_when_it_has_room(store, caplog):
    old = talk("old", 2).write(store)
    with stores_faults.failing_disk(errno.ENOSPC):
        for number in range(3):
            talk(number, 2).write(store)
        assert old.is_whole_in(store)
    assert len(caplog.records) == 1 and "No space left" in caplog.text
    assert talk("new", 2).write(store).is_whole_in(store)


def test_a_stalled_writer_stops_writes_but_not_reads(cache, store, monkeypatch, caplog):
    old = talk("old", 2).write(store)
    monkeypatch.setattr(files, "LOCK_SECONDS", 0.01)
    with cache.files.locked():
        assert not talk("new", 2).write(store).is_whole_in(store)
        assert old.is_whole_in(store)
    assert "keeps it locked" in caplog.text


def test_a_directory_of_format_1_opens(tmp_path, caplog):
    shutil.copytree(Path(__file__).parent / "cache_v1" / "directory", tmp_path / "copy")
    with CacheDirectory(tmp_path / "copy") as cache:
        assert talk("sample", 2).is_whole_in(cache.store(ORIGIN))
    assert not caplog.records


@pytest.mark.parametrize("seed", range(64))
def test_a_fault_gives_no_wrong_answer_and_spares_what_it_did_not_hit(seed):
    stores_faults.run(seed)
