"""`rorqual cache`, and the files that it exports."""

import dataclasses
import errno
import json
import os
import random
import struct
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from commands import rorqual
from rorqual import CacheError
from rorqual.api.origin import origin_of
from rorqual.stores import exports
from rorqual.stores.directory import CacheDirectory
from rorqual.stores.exports import Export
from rorqual.stores.records import Record
from stored import ENTRY_BYTES, ORIGIN, data_of, file_of, flip, index_of, key_of, snapshot, talk

TESTS = Path(__file__).parent
SAMPLE = TESTS / "cache_v1" / "conversation.rqc"
OLD = talk("old", 4)
BRANCH = talk("branch", 1, after=OLD.pages[:2], approximate=True)


@pytest.fixture
def path(tmp_path):
    with CacheDirectory(tmp_path / "cache") as cache:
        with mock.patch("time.time_ns", return_value=time.time_ns() - 4 * 86400 * 10**9):
            OLD.write(cache.store(ORIGIN))
        BRANCH.write(cache.store(ORIGIN))
    return cache.path


@pytest.fixture
def sample_model():
    with mock.patch("rorqual.api.origin.origin_of", return_value=ORIGIN) as patched:
        yield patched


def run(path, *arguments, status=0):
    result = rorqual("cache", *arguments, "--cache-dir", path, "--json")
    assert result.status == status, result.err
    return result.err if status == 2 else json.loads(result.out)


def ids(path):
    return [each["id"] for each in run(path, "list")["conversations"]]


def whole(path):
    with CacheDirectory(path) as cache:
        return [each.is_whole_in(cache.store(ORIGIN)) for each in (OLD, BRANCH)]


def test_list_shows_conversations_and_totals(path):
    listed = run(path, "list")
    facts = [[each[name] for name in ("tokens", "bytes", "exact", "complete")] for each in listed["conversations"]]
    assert facts == [[775, 4 * ENTRY_BYTES, False, True], [1031, 5 * ENTRY_BYTES, True, True]]
    assert (listed["pages"], listed["points"], listed["bytes"]) == (5, 2, 7 * ENTRY_BYTES)
    text = rorqual("cache", "list", "--cache-dir", path).out
    assert all(word in text for word in (*ids(path), "1,031", "approximate", "sample", "Conversations: 2."))


def test_verify_reports_damage_and_repair_drops_only_that(path, tmp_path):
    assert run(path, "verify")["checked"] == 7
    flip(damaged := file_of(path, OLD.keys[3]), random.Random(0))
    assert "is damaged" in run(path, "export", ids(path)[1], tmp_path / "out", status=2)
    assert [each["file"] for each in run(path, "verify", status=1)["damaged"]] == [str(damaged)]
    assert str(damaged) in rorqual("cache", "verify", "--repair", "--cache-dir", path).out
    assert run(path, "verify")["checked"] == 6 and whole(path) == [False, True]
    assert [each["complete"] for each in run(path, "list")["conversations"]] == [True, False]
    assert "lost some of its pages" in run(path, "export", ids(path)[1], tmp_path / "out", status=2)
    assert list(tmp_path.iterdir()) == [path]


def test_verify_reports_a_damaged_index_and_a_lost_file(path):
    index_of(path).write_bytes(b"x" * 5000)
    assert "rebuilt" in run(path, "verify", status=1)["index"][0]
    file_of(path, OLD.keys[3]).unlink()
    assert "lost their files" in run(path, "verify", status=1)["index"][0]
    run(path, "verify")


@pytest.mark.parametrize("flag", ["--max-size", "--older-than", "--conversation"])
def test_prune_spares_the_pages_that_a_kept_conversation_shares(path, flag):
    value = {"--max-size": "18KiB", "--older-than": "72h", "--conversation": ids(path)[1][:6]}[flag]
    assert run(path, "prune", flag, value)["freed_bytes"] == 3 * ENTRY_BYTES
    assert whole(path) == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prune"], "Say what to drop"),
        (["prune", "--max-size", "lots"], "--max-size must be"),
        (["prune", "--older-than", "3"], "--older-than must be"),
        (["prune", "--conversation", ""], "no conversation"),
        (["export", "zz", "out"], "no conversation"),
        (["import", "absent"], "absent can't be read"),
        (["import", "."], "not a regular file"),
        (["import", __file__], "not an exported conversation"),
    ],
)
def test_a_mistake_is_named_and_drops_nothing(path, arguments, message):
    assert message in run(path, *arguments, status=2)
    assert whole(path) == [True, True]


def test_only_import_creates_a_directory(tmp_path):
    assert "does not exist" in run(tmp_path / "absent", "list", status=2)
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("links", [True, False])
def test_an_export_moves_one_conversation(path, tmp_path, sample_model, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "no links")))
    file, other = tmp_path / "talk.rqc", tmp_path / "other"
    assert run(path, "export", ids(path)[0], file)["bytes"] == file.stat().st_size
    assert file.stat().st_mode & 0o777 == 0o600
    assert run(other, "import", file) == {"tokens": 775, "pages": 3, "points": 1}
    assert whole(other) == [False, True] and ids(other) == ids(path)[:1]
    flip(file_of(other, BRANCH.keys[0]), random.Random(0))
    run(other, "import", file)
    assert whole(other) == [False, True]


def test_an_export_replaces_nothing_and_stays_out_of_the_directory(path, tmp_path):
    (file := tmp_path / "mine").write_text("mine")
    assert "exists already" in run(path, "export", ids(path)[0], file, status=2)
    assert "inside the cache directory" in run(path, "export", ids(path)[0], path / "out", status=2)
    assert "can't be written" in run(path, "export", ids(path)[0], tmp_path / "absent" / "out", status=2)
    assert file.read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"weights": "x"}, "other weights"), ({"numerics": "x"}, "other numerics"), ({"page_bytes": 1}, "another layout")],
)
def test_an_import_of_another_origin_changes_nothing(path, sample_model, change, message):
    sample_model.return_value = dataclasses.replace(ORIGIN, **change)
    before = snapshot(path)
    assert message in run(path, "import", SAMPLE, status=2)
    assert snapshot(path) == before


def test_import_asks_the_real_model_for_its_origin(tmp_path):
    model, file = TESTS / "golden" / "checkpoint", tmp_path / "talk.rqc"
    origin = origin_of(model, device="cpu")
    with CacheDirectory(tmp_path / "a") as cache:
        cache.store(origin).write_pages([(page, bytes(origin.page_bytes)) for page in OLD.pages])
        cache.store(origin).write_point(OLD.point, b"point")
    run(cache.path, "export", ids(cache.path)[0], file)
    assert run(tmp_path / "b", "import", file, "--model", model, "--device", "cpu")["pages"] == 4
    assert "other weights" in run(tmp_path / "c", "import", SAMPLE, "--model", model, "--device", "cpu", status=2)
    assert not (tmp_path / "c").exists()


def test_an_export_of_format_1_opens_and_a_newer_one_is_refused(tmp_path, sample_model):
    (newer := tmp_path / "newer").write_bytes(SAMPLE.read_bytes()[:16] + b"\2" + SAMPLE.read_bytes()[17:])
    assert "format 2, which is newer" in run(tmp_path / "cache", "import", newer, status=2)
    assert not (tmp_path / "cache").exists()
    run(tmp_path / "cache", "import", SAMPLE)
    with CacheDirectory(tmp_path / "cache") as cache:
        assert talk("sample", 2).is_whole_in(cache.store(ORIGIN))


def test_any_flipped_bit_cut_or_addition_is_refused(tmp_path):
    good, generator = SAMPLE.read_bytes(), random.Random(0)
    places = [*range(60), *generator.sample(range(len(good)), 150), *range(len(good) - 17, len(good))]
    flipped = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in places]
    for number, bad in enumerate([*flipped, *(good[:at] for at in places), good + b"\0"]):
        (file := tmp_path / str(number)).write_bytes(bad)
        with pytest.raises(CacheError):
            Export(file)


@pytest.mark.parametrize(
    ("page", "record", "message"),
    [
        ({}, {"data_bytes": 1 << 40}, "not valid"),
        ({}, {"data_bytes": 1 << 27}, "cut short"),
        ({}, {"data_bytes": 999}, "wrong number or size"),
        ({"key": "../../outside"}, {}, "not valid"),
        ({"number": -1}, {}, "not valid"),
        ({"parent": key_of("absent")}, {}, "do not form a chain"),
    ],
)
def test_wrong_values_under_right_checksums_are_refused(tmp_path, page, record, message):
    data = data_of(OLD.keys[0])
    wrong = dataclasses.replace(Record.of(ORIGIN, dataclasses.replace(OLD.pages[0], **page), data), **record)
    preamble = SAMPLE.read_bytes()[:16] + struct.pack("<II", exports.FORMAT, 1)
    (file := tmp_path / "bad").write_bytes(preamble + wrong.header() + data)
    with pytest.raises(CacheError, match=message):
        Export(file)


def test_only_import_needs_torch(path, tmp_path):
    commands = [["list"], ["verify"], ["export", ids(path)[0], str(tmp_path / "out")], ["prune", "--max-size", "0"]]
    script = (
        "import sys; from rorqual.cli import app\n"
        f"for command in {commands!r}: app(['cache', *command, '--cache-dir', {str(path)!r}], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"PYTHONPATH": str(TESTS.parent / "src")}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, capture_output=True)
    assert run(path, "list")["bytes"] == 0
