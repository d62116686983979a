import json
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import GOLDEN, GOLDEN_CHECKPOINT, INDEX, odd_config, write_checkpoint
from rorqual.errors import ModelError
from rorqual.weights.schema import tensor_specs
from rorqual.weights.source import open_source
from rorqual.weights.synthetic import SyntheticSource
from rorqual.weights.synthetic_spec import released_config

SHARD = "model-00003-of-00020.safetensors"  # layer 0
MATRIX = "layers.0.attn.wq_a.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 495200\n"
RELEASED = json.loads((GOLDEN / "released_tensors.json").read_text())


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(GOLDEN_CHECKPOINT, tmp_path / "model", copy_function=shutil.copyfile)


def refusal(directory, **options):
    with pytest.raises(ModelError) as caught:
        open_source(directory, **options).open()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_header(path, change, padding=0):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def drop_from_index(directory, prefixes):
    def change(index):
        index["weight_map"] = {name: at for name, at in index["weight_map"].items() if not name.startswith(prefixes)}

    edit_json(directory / INDEX, change)


def golden_tensors():
    return {name: data for path in GOLDEN_CHECKPOINT.glob("*.safetensors") for name, data in load_file(path).items()}


def assert_reads_golden_bytes(source):
    source.open()
    golden = golden_tensors()
    for name, spec in tensor_specs(source.config).items():
        tensor = source.read(name, "cpu")
        assert tensor.dtype == spec.torch_dtype
        assert torch.equal(tensor.view(torch.uint8), golden[name].view(torch.uint8)), name


def published_tensors():
    """Name, dtype and shape of every released tensor, from the published patterns alone."""
    for pattern, entry in RELEASED["patterns"].items():
        layers = entry.get("i", [None])
        for layer in layers:
            for expert in range(entry["count"] // len(layers)):
                yield pattern.format(i=layer, e=expert), entry["dtype"], tuple(entry["shape"])


def published_shard(name):
    first, second, *_ = [*name.split("."), ""]
    if first == "layers":
        number = {"1": 47, "14": 48}[second] if ".engram." in name else 3 + int(second)
    elif first == "mtp":
        number = 44 + int(second)
    else:
        number = {"vision": 1, "aligner": 1, "head": 43, "norm": 43}.get(first, 2)
    return f"model-{number:05}-of-00048.safetensors"


def write_sparse_release(directory):
    """All 48 shards at their full sizes, as holes. Returns each tensor's shard and the file offset of its end."""
    headers, sizes, ends = {}, {}, {}
    for name, dtype, shape in published_tensors():
        shard = published_shard(name)
        start = sizes.get(shard, 0)
        sizes[shard] = start + math.prod(shape) * {"BF16": 2, "F32": 4}.get(dtype, 1)
        headers.setdefault(shard, {})[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, sizes[shard]]}
    assert sizes == {shard: entry["payload_bytes"] for shard, entry in RELEASED["shards"].items()}
    for shard, header in headers.items():
        text = json.dumps(header).encode()
        (directory / shard).write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(directory / shard, 8 + len(text) + sizes[shard])
        ends |= {name: (shard, 8 + len(text) + entry["data_offsets"][1]) for name, entry in header.items()}
    (directory / INDEX).write_text(json.dumps({"weight_map": {name: shard for name, (shard, _) in ends.items()}}))
    config = released_config()
    (directory / "config.json").write_text(json.dumps(config.to_dict()))
    vocabulary = {f"t{token}": token for token in range(config.engram_compressed_vocab_size)}
    tokenizer = {"version": "1.0", "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "t0"}}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return ends


def test_the_schema_is_the_published_list_of_tensors():
    specs = tensor_specs(released_config())
    assert set(specs.values()) == set(published_tensors())
    assert (len(specs), sum(spec.nbytes for spec in specs.values())) == (96_085, 510_286_023_000)


def test_the_whole_release_validates_and_the_far_end_of_a_98_gb_table_is_read(tmp_path):
    ends = write_sparse_release(tmp_path)
    table, expert = "layers.14.engram.embed.weight", "layers.39.ffn.experts.383.w3.weight"
    marks = torch.randint(1, 256, (3, 256), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    try:
        for name in (table, expert):
            shard, end = ends[name]
            assert end > 2**32
            with (tmp_path / shard).open("r+b") as file:
                file.seek(end - marks.numel())
                file.write(marks.numpy().tobytes())
        source = open_source(tmp_path)
        source.open()
        assert source.config == released_config()
        rows = torch.full((4, 256), 7, dtype=torch.uint8)
        source.read_rows(table, 384_016_682 - 4, 384_016_682, rows)
        assert not rows[0].any() and torch.equal(rows[1:], marks)
        assert torch.equal(source.read(expert, "cpu").flatten()[-marks.numel() :], marks.flatten())
    finally:
        for path in tmp_path.glob("*.safetensors"):  # A backup of the temporary directory would fill in the holes.
            path.unlink()


def test_the_golden_checkpoint_reads_as_the_safetensors_library_reads_it():
    source = open_source(GOLDEN_CHECKPOINT)
    assert set(tensor_specs(source.config)) == set(golden_tensors())
    assert_reads_golden_bytes(source)


@pytest.mark.gpu
def test_reading_to_a_gpu_gives_the_same_tensors():
    source = open_source(GOLDEN_CHECKPOINT)
    for name in (MATRIX, "embed.weight", "layers.0.hc_ffn_fn"):
        assert torch.equal(source.read(name, "cuda").cpu(), source.read(name, "cpu"))


@pytest.mark.parametrize("name", ["layers.4.engram.embed.scale", "embed.weight", "layers.0.hc_ffn_base"])
def test_rows_equal_a_slice_of_the_whole(name):
    source = open_source(GOLDEN_CHECKPOINT)
    whole = source.read(name, "cpu")
    rows = torch.empty_like(whole[5:22])
    source.read_rows(name, 5, 22, rows)
    assert torch.equal(rows, whole[5:22])


def test_a_checkpoint_of_other_shapes_round_trips(tmp_path):
    written = SyntheticSource(odd_config(q_lora_rank=72, o_lora_rank=20), 3)
    source = open_source(write_checkpoint(written, tmp_path))
    assert source.config == written.config
    assert source.read("layers.0.attn.wo_a.scale", "cpu").shape == (2, 4)  # 60 rows round up to two blocks
    for name in tensor_specs(source.config):
        assert torch.equal(source.read(name, "cpu"), written.read(name, "cpu")), name


def test_offsets_need_not_be_aligned(directory):
    edit_header(directory / SHARD, lambda header: None, padding=3)
    assert_reads_golden_bytes(open_source(directory))


def test_a_single_file_needs_no_index(directory):
    for path in directory.glob("model*"):
        path.unlink()
    tensors = {name: tensor for name, tensor in golden_tensors().items() if not name.startswith("mtp.")}
    save_file(tensors, directory / "model.safetensors")
    source = open_source(directory)
    assert_reads_golden_bytes(source)
    assert not source.config.has_drafter


def test_files_may_be_links_that_lead_out_of_the_directory(tmp_path):
    for path in GOLDEN_CHECKPOINT.iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert_reads_golden_bytes(open_source(tmp_path))


def test_json_files_may_come_from_windows(directory):
    for name in (INDEX, "config.json", "tokenizer.json"):
        (directory / name).write_bytes((directory / name).read_bytes().decode().replace("\n", "\r\n").encode("utf-16"))
    assert_reads_golden_bytes(open_source(directory))


def test_a_checkpoint_without_drafter_or_vision_tensors_is_a_model_without_them(directory):
    drop_from_index(directory, ("mtp.", "vision.", "aligner."))
    (directory / "model-00001-of-00020.safetensors").unlink()
    source = open_source(directory)
    assert not source.config.has_drafter and source.config.vision is None
    assert_reads_golden_bytes(source)


def test_a_text_only_checkpoint_needs_no_image_bias(directory):
    drop_from_index(directory, ("vision.", "aligner.", "image_", "layers.0.ffn.gate.bias_vl"))
    assert open_source(directory).read("layers.0.ffn.gate.bias_vl", "cpu").tolist() == [0] * 12


def test_the_config_is_known_before_there_are_any_weights(tmp_path):
    shutil.copyfile(GOLDEN_CHECKPOINT / "config.json", tmp_path / "config.json")
    assert open_source(tmp_path).config.num_hidden_layers == 12
    assert f"neither {INDEX} nor model.safetensors" in refusal(tmp_path, tokenizer=GOLDEN_CHECKPOINT)


def test_engram_classes_come_from_the_checkpoints_own_tokenizer(directory, tmp_path):
    other = tmp_path / "other.json"
    other.write_text(json.dumps({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}))
    source = open_source(directory, tokenizer=other)
    source.open()
    assert source.tokenizer_path == other
    assert source.token_classes().tolist() == json.loads((GOLDEN / "engram_tiny.json").read_text())["token_map"]
    (directory / "tokenizer.json").unlink()
    assert "engram_compressed_vocab_size is 390" in refusal(directory, tokenizer=other)
    assert "has no tokenizer.json" in refusal(directory)
    assert "no tokenizer at" in refusal(directory, tokenizer=tmp_path)


def test_a_missing_shard_is_named(directory):
    (directory / SHARD).unlink()
    assert f'missing 1 of its 20 shards: "{SHARD}"' in refusal(directory)
    (directory / SHARD).symlink_to("gone")
    assert f"{SHARD} is a broken link" in refusal(directory)


@pytest.mark.parametrize("size", [0, 5, 100, 495_199])
def test_a_truncated_shard_is_named(directory, size):
    os.truncate(directory / SHARD, size)
    assert f"{SHARD} is truncated" in refusal(directory)


def test_a_shard_cut_short_after_validation_gives_no_stale_bytes(directory):
    source = open_source(directory)
    source.open()
    os.truncate(directory / SHARD, 100)
    with pytest.raises(ModelError, match="truncated while"):
        source.read(MATRIX, "cpu")


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json", "tokenizer.json"])
def test_a_git_lfs_pointer_is_recognised(directory, name):
    (directory / name).write_bytes(LFS_POINTER)
    assert f"{name} is a Git LFS pointer" in refusal(directory)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (SHARD, (2**60).to_bytes(8, "little") + b"{}", "header claims"),
        (SHARD, b"<!DOCTYPE html><html>Sign in</html>", "not a safetensors file"),
        (SHARD, bytes(1000), "corrupt"),
        (SHARD, (4).to_bytes(8, "little") + b'{"a\xff', "not valid JSON"),
        (INDEX, b"{}", "no weight_map"),
        ("tokenizer.json", b"{}", "not a valid tokenizer.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corrupt_file_is_named(directory, name, content, cause):
    (directory / name).write_bytes(content)
    message = refusal(directory)
    assert name in message and cause in message


def test_bytes_after_the_last_tensor_are_refused(directory):
    os.truncate(directory / SHARD, 495_201)
    assert "has 495,201 bytes, but its header describes 495,200" in refusal(directory)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"shape": [128, 160]}, "has shape [128, 160], but config.json implies [160, 128]"),
        ({"dtype": "F8_E5M2"}, 'has dtype "F8_E5M2", but the released layout stores it as F8_E4M3'),
        ({"data_offsets": [0, 20480]}, "overlap"),
        ({"data_offsets": [0, 0]}, "has 0 bytes, but its shape needs 20,480"),
        ({"data_offsets": [-8, 20472]}, "corrupt"),
        ({"shape": "big"}, "corrupt"),
    ],
)
def test_a_wrong_header_entry_is_named(directory, entry, cause):
    edit_header(directory / SHARD, lambda header: header[MATRIX].update(entry))
    message = refusal(directory)
    assert cause in message and MATRIX in message and SHARD in message


@pytest.mark.parametrize("name", [MATRIX, "mtp.1.attn.wkv.scale", "aligner.w2.bias", "layers.3.ffn.gate.bias_vl"])
def test_a_tensor_missing_from_the_index_is_named(directory, name):
    drop_from_index(directory, name)
    assert f'missing 1 of the tensors that its config.json describes: "{name}"' in refusal(directory)


def test_a_tensor_missing_from_its_shard_is_named(directory):
    edit_header(directory / SHARD, lambda header: header.pop(MATRIX))
    assert f"{SHARD} is missing {MATRIX}" in refusal(directory)


@pytest.mark.parametrize("indexed", [False, True])
def test_an_unexpected_tensor_is_named(directory, indexed):
    name = "layers.0.attn.wq_a.bias"
    save_file(load_file(GOLDEN_CHECKPOINT / SHARD) | {name: torch.zeros(160)}, directory / SHARD)
    if indexed:
        edit_json(directory / INDEX, lambda index: index["weight_map"].update({name: SHARD}))
    assert f'unexpected tensors, which config.json does not describe: "{name}"' in refusal(directory)


@pytest.mark.parametrize("shard", [f"../{SHARD}", "{outside}", f"..\\{SHARD}", "model.bin", "a\0.safetensors", 3, []])
def test_the_index_cannot_name_a_file_outside_the_directory(directory, shard):
    outside = shutil.copyfile(directory / SHARD, directory.parent / SHARD)
    shard = str(outside) if shard == "{outside}" else shard
    edit_json(directory / INDEX, lambda index: index["weight_map"].update({MATRIX: shard}))
    assert "not a .safetensors file inside the checkpoint's directory" in refusal(directory)


def test_another_model_type_is_named(directory):
    edit_json(directory / "config.json", lambda config: config.update(model_type="deepseek_v3"))
    assert 'model_type is "deepseek_v3"' in refusal(directory)


def test_a_path_that_is_no_checkpoint_directory_is_explained(tmp_path):
    assert "has no config.json" in refusal(tmp_path)
    assert "There is no directory" in refusal(tmp_path / "absent")
    assert "is a file" in refusal(GOLDEN_CHECKPOINT / SHARD)
