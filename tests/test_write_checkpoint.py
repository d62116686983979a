"""Rounding weights to the released formats, and writing them in the released layout."""

import errno
import json
import os
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from checkpoints import GOLDEN_CHECKPOINT, INDEX
from rorqual import load_model
from rorqual.errors import CapacityError, ModelError
from rorqual.formats import Q4I, Q8, Storage
from rorqual.formats.matrix import dequantise, quantise, stored_values
from rorqual.train.initialise import load_trainable, training_numerics
from rorqual.train.masters import MasterWeights
from rorqual.train.tensorfile import write_tensors
from rorqual.weights import shards, write
from rorqual.weights.calibration import CALIBRATION, write_temperatures
from rorqual.weights.schema import tensor_specs
from rorqual.weights.source import open_source
from rorqual.weights.synthetic import SyntheticSource
from rorqual.weights.write import write_checkpoint

CPU = torch.device("cpu")
SHAPES = {Storage.FP4: (3, 70, 96), Storage.FP8_ROW: (210, 96), Storage.FP8: (3, 70, 100)}


def awkward_values(shape):
    """Many sizes, with ties, zeros of both signs, and blocks whose largest value is on or near a scale's limit."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(shape, generator=generator) * 2 ** (-14 * torch.rand(shape, generator=generator))
    rows = values.view(-1, shape[-1])
    rows[:32] = torch.randint(-64, 64, rows[:32].shape, generator=generator) / 16
    rows[32:70] *= 1e-7
    rows[70:102] *= 0.0
    rows[140:, 5] = torch.tensor([6, 7, 6.0000005, 7.0000005, 3.1, 3.55, 5.9]).repeat(10)
    return values


@pytest.mark.parametrize("storage", SHAPES)
def test_rounding_values_equals_encoding_them_and_is_idempotent(storage):
    values = awkward_values(SHAPES[storage])
    rounded = dequantise(storage, *quantise(storage, values))
    assert torch.equal(stored_values(storage, values).view(torch.int32), rounded.view(torch.int32))
    assert torch.equal(dequantise(storage, *quantise(storage, rounded)), rounded)
    assert torch.equal(rounded.bfloat16().float(), rounded)


def test_weights_are_rounded_by_the_models_own_quantisers():
    values = awkward_values((210, 96))
    for storage, quantiser in ((Storage.FP4, Q4I), (Storage.FP8_ROW, Q8)):
        assert all(map(torch.equal, quantise(storage, values), quantiser.encode(values)))
    largest = torch.nn.functional.max_pool2d(values.abs()[None], 32, ceil_mode=True)[0]
    assert torch.equal(quantise(Storage.FP8, values)[1], Q8.encode_scale(largest))


def stored_tensors(directory):
    """As the safetensors library reads them."""
    tensors = {}
    for shard in set(json.loads((directory / INDEX).read_text())["weight_map"].values()):
        with safe_open(directory / shard, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return {name: (x.dtype, x.shape, x.view(torch.uint8).numpy().tobytes()) for name, x in tensors.items()}


def files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_copy_has_the_golden_tensors_dtypes_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BUFFER_BYTES", 5000)
    source, copy = open_source(GOLDEN_CHECKPOINT), tmp_path / "new" / "copy"
    write_checkpoint(source, copy, shard_bytes=1 << 20)
    assert stored_tensors(copy) == stored_tensors(GOLDEN_CHECKPOINT) and open_source(copy).config == source.config
    index, golden = (json.loads((directory / INDEX).read_text()) for directory in (copy, GOLDEN_CHECKPOINT))
    assert index["metadata"] == golden["metadata"] and len(set(index["weight_map"].values())) > 2
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (copy / name).read_bytes() == (GOLDEN_CHECKPOINT / name).read_bytes()
    assert os.listdir(copy.parent) == ["copy"]


def test_the_library_reads_a_runs_tensors_of_any_dtype_shape_and_strides(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BUFFER_BYTES", 8)
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "scalar": torch.tensor(1.5, dtype=torch.float64),
        "turned": torch.arange(15).view(3, 5).T,
        "spaced": torch.arange(10, dtype=torch.int32)[::2],
        "no rows": torch.zeros(0, 3),
        "no columns": torch.zeros(3, 0),
    }
    write_tensors(tensors, tmp_path / "state")
    torch.testing.assert_close(load_file(tmp_path / "state"), tensors, rtol=0, atol=0)


def test_the_golden_checkpoint_survives_loading_and_exporting(tmp_path):
    model = load_trainable(open_source(GOLDEN_CHECKPOINT), training_numerics(CPU), CPU)
    tokenizer = shutil.copyfile(GOLDEN_CHECKPOINT / "tokenizer.json", tmp_path / "tokenizer.json")
    write_checkpoint(MasterWeights(model).source(tokenizer), tmp_path / "model")
    exported = load_model(tmp_path / "model", device="cpu").state_dict()
    assert all(torch.equal(exported[name], tensor) for name, tensor in model.state_dict().items())
    made, golden = (
        json.loads((at / "tokenizer_config.json").read_bytes()) for at in (tmp_path / "model", GOLDEN_CHECKPOINT)
    )
    assert all(made[key] == golden[key] for key in ("bos_token", "eos_token", "model_max_length"))


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(GOLDEN_CHECKPOINT, tmp_path / "model")


@pytest.fixture
def newer():
    return SyntheticSource(open_source(GOLDEN_CHECKPOINT).config)


@pytest.mark.parametrize("exchanges", [True, False])
def test_a_checkpoint_is_replaced_and_other_files_are_kept(old, newer, monkeypatch, exchanges):
    if not exchanges:
        monkeypatch.setattr(write, "_exchange", lambda *_: False)
    (old / "notes").mkdir()
    (old / "notes" / "config.json").write_text("mine")
    write_temperatures(old, [2, 2, 2])
    write_checkpoint(newer, old)
    assert not (old / CALIBRATION).exists()
    assert torch.equal(open_source(old).read("head.weight"), newer.read("head.weight"))
    assert (old / "notes" / "config.json").read_text() == "mine"
    assert [path.name for path in old.glob("*.safetensors")] == ["model-00001-of-00001.safetensors"]
    assert os.listdir(old.parent) == ["model"]


@pytest.mark.parametrize("crashed_between_renames", [False, True])
def test_a_failed_write_leaves_the_old_checkpoint(old, newer, monkeypatch, crashed_between_renames):
    read_rows, last = newer.read_rows, list(tensor_specs(newer.config))[-1]

    def fill_the_disk(name, *rest):
        if name == last:
            raise OSError(errno.ENOSPC, "No space left on device")
        read_rows(name, *rest)

    monkeypatch.setattr(newer, "read_rows", fill_the_disk)
    if crashed_between_renames:
        shutil.copytree(old.rename(old.with_name(".model.old")), old.with_name(".model.partial"))
    with pytest.raises(CapacityError, match="No space left"):
        write_checkpoint(newer, old)
    assert files(old) == files(GOLDEN_CHECKPOINT) and os.listdir(old.parent) == ["model"]


def test_something_that_is_not_a_checkpoint_is_not_replaced(tmp_path, newer):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(ModelError, match="is not a checkpoint"):
        write_checkpoint(newer, tmp_path)
    with pytest.raises(ModelError, match="Not a directory"):
        write_checkpoint(newer, tmp_path / "config.json")
    assert files(tmp_path) == {"config.json": b"mine"}
