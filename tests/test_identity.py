"""The weights' identity follows their content and nothing else."""

import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from checkpoints import GOLDEN_CHECKPOINT, odd_config
from rorqual.errors import ModelError
from rorqual.weights import identity
from rorqual.weights.identity import identify, stamp_shards
from rorqual.weights.source import open_source
from rorqual.weights.synthetic import SyntheticSource


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(GOLDEN_CHECKPOINT, tmp_path / "model")


@pytest.fixture
def hashed(monkeypatch):
    """The files that are hashed. None counts as too fresh to remember."""
    paths, real = [], identity._hash
    monkeypatch.setattr(identity, "_TICK_NS", -1)
    monkeypatch.setattr(identity, "_hash", lambda path, stamp: (paths.append(path), real(path, stamp))[1])
    return paths


def opened(directory):
    source = open_source(directory)
    source.open()
    return source


def name(directory):
    return identify(opened(directory)).result(timeout=0)


def shards(directory):
    return sorted(directory.glob("*.safetensors"))


def change_a_weight(shard):
    before, content = shard.stat(), bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copy_has_the_same_identity_however_its_config_is_written(model):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), sort_keys=True, indent=7))
    assert name(model) == name(GOLDEN_CHECKPOINT)


def test_one_changed_weight_gives_another_identity_despite_the_same_size_and_mtime(model, hashed):
    before = name(model)
    hashed.clear()
    assert (name(model), hashed) == (before, [])
    change_a_weight(shards(model)[-1])
    assert name(model) != before
    assert hashed == shards(model)[-1:]


def test_the_config_and_the_token_classes_count(model):
    other_config, other_classes = opened(model), opened(model)
    other_config.config = replace(other_config.config, rope_theta=123.0)
    other_classes._classes = other_classes.token_classes().flip(0)
    assert len({name(model), identify(other_config).result(), identify(other_classes).result()}) == 3


def test_a_synthetic_model_is_its_config_and_seed():
    def of(seed, name="first", **overrides):
        return identify(SyntheticSource(odd_config(**overrides), seed, name=name)).result(timeout=0)

    assert of(1) == of(1, "second")
    assert len({of(1), of(2), of(1, rope_theta=123.0)}) == 3


def test_a_file_that_was_just_written_is_not_remembered(model, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_TICK_NS", 3600 * 10**9)
    name(model)
    assert not (tmp_path / "cache").exists()


def test_a_damaged_or_unwritable_memo_is_a_miss(model, hashed, tmp_path):
    expected = name(model)
    for damage in (lambda text: b"", lambda text: b"\xff" + text, lambda text: b"0" * 64 + text[64:]):
        for memo in (tmp_path / "cache/rorqual/shards").iterdir():
            memo.write_bytes(damage(memo.read_bytes()))
        assert name(model) == expected
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert name(model) == expected


@pytest.mark.parametrize("change", [None, change_a_weight, os.remove])
def test_background_hashing_outlives_the_source_and_fails_if_a_shard_changes(model, monkeypatch, change):
    expected, source, go, real = name(GOLDEN_CHECKPOINT), opened(model), threading.Event(), identity._hash
    monkeypatch.setattr(identity, "_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(identity, "_hash", lambda *args: go.wait() and real(*args))
    future = identify(source)
    source.close()
    assert not future.done()
    if change:
        change(shards(model)[0])
    go.set()
    if change:
        with pytest.raises(ModelError, match=shards(GOLDEN_CHECKPOINT)[0].name):
            future.result(timeout=30)
    else:
        assert future.result(timeout=30) == expected


def test_a_shard_that_changes_while_it_loads_is_not_named_from_the_memo(model, hashed):
    name(model)
    source = opened(model)
    stamps = stamp_shards(source)
    change_a_weight(shards(model)[0])
    with pytest.raises(ModelError, match="has changed"):
        identify(source, stamps).result()


def test_hashing_does_not_hold_up_exit(model):
    script = (
        "import sys, time; from rorqual.weights import identity, source;"
        "identity._AT_ONCE_BYTES = 0; identity._hash = lambda *args: time.sleep(600);"
        "model = source.open_source(sys.argv[1]); model.open(); assert not identity.identify(model).done()"
    )
    subprocess.run([sys.executable, "-c", script, model], check=True, timeout=120)
