"""Writes a source as a checkpoint in the released layout.

Tensors stream through a small buffer into a directory beside the target. Once all of it is on disk the two change
places, so a crash leaves the old checkpoint or the new one.
"""

import ctypes
import errno
import functools
import json
import os
import re
import shutil
import sys
from pathlib import Path

import torch

from rorqual.durable import sync
from rorqual.errors import CapacityError, ModelError
from rorqual.weights.calibration import CALIBRATION
from rorqual.weights.checkpoint import CONFIG, GENERATION_CONFIG, INDEX, Checkpoint
from rorqual.weights.names import is_scale
from rorqual.weights.schema import TensorSpec, tensor_specs
from rorqual.weights.shards import write_shard
from rorqual.weights.source import Source
from rorqual.weights.tokenizer import TOKENIZER, read_tokenizer

SHARD_BYTES = 4 << 30
TOKENIZER_CONFIG = "tokenizer_config.json"
_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def write_checkpoint(source: Source, directory: Path, *, shard_bytes: int = SHARD_BYTES) -> None:
    """`directory` must be new, empty or a checkpoint. Files in it that are not a checkpoint's are kept.

    No matrix is split, so a shard may be larger than `shard_bytes`.
    """
    source.open()
    target = directory.resolve()
    staged, aside = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "old"))
    try:
        if aside.exists() and not target.exists():
            aside.rename(target)
        if target.exists() and any(target.iterdir()) and not _holds_checkpoint(target):
            raise ModelError(f"{directory} has files in it and is not a checkpoint. Write to a new directory.")
        for leftover in (staged, aside):
            shutil.rmtree(leftover, ignore_errors=True)
        staged.mkdir(parents=True)
        try:
            _write_files(source, staged, shard_bytes)
            _replace(target, staged, aside)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    except OSError as error:
        kind = CapacityError if error.errno in (errno.ENOSPC, errno.EDQUOT) else ModelError
        raise kind(f"Can't write a checkpoint to {directory}: {error.strerror or error}.") from None


def _holds_checkpoint(directory: Path) -> bool:
    return (directory / CONFIG).exists() and any(_SHARD.fullmatch(name) for name in os.listdir(directory))


def _write_files(source: Source, directory: Path, shard_bytes: int) -> None:
    _write_json(directory / CONFIG, source.config.to_dict())
    if source.tokenizer_path is not None:
        _write_tokenizer(source, source.tokenizer_path, directory)
    if isinstance(source, Checkpoint) and (source.directory / GENERATION_CONFIG).is_file():
        shutil.copyfile(source.directory / GENERATION_CONFIG, directory / GENERATION_CONFIG)
    specs = tensor_specs(source.config)
    shards = _shards(list(specs.values()), shard_bytes)
    shard_of: dict[str, str] = {}
    for number, held in enumerate(shards, start=1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(directory / name, held, functools.partial(_read_rows, source), {"format": "pt"})
        shard_of |= {spec.name: name for spec in held}
    metadata = {"total_size": sum(spec.nbytes for spec in specs.values())}
    _write_json(directory / INDEX, {"metadata": metadata, "weight_map": shard_of})
    sync(*directory.iterdir(), directory)


def _write_tokenizer(source: Source, path: Path, directory: Path) -> None:
    shutil.copyfile(path, directory / TOKENIZER)
    if path.with_name(TOKENIZER_CONFIG).is_file():
        shutil.copyfile(path.with_name(TOKENIZER_CONFIG), directory / TOKENIZER_CONFIG)
        return
    config, tokenizer = source.config, read_tokenizer(path, source.config)
    ids = {"bos_token": config.bos_token_id, "eos_token": config.eos_token_id, "pad_token": config.pad_token_id}
    settings = {
        "add_bos_token": False,
        "add_eos_token": False,
        **{key: tokenizer.id_to_token(token) for key, token in ids.items()},
        "clean_up_tokenization_spaces": False,
        "model_max_length": config.max_position_embeddings,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    _write_json(directory / TOKENIZER_CONFIG, settings)


def _shards(specs: list[TensorSpec], shard_bytes: int) -> list[list[TensorSpec]]:
    """A scale stays with its weight."""
    shards: list[list[TensorSpec]] = []
    size = 0
    for spec in specs:
        if not shards or (size + spec.nbytes > shard_bytes and not is_scale(spec.name)):
            shards.append([])
            size = 0
        shards[-1].append(spec)
        size += spec.nbytes
    return shards


def _read_rows(source: Source, spec: TensorSpec, start: int, stop: int) -> torch.Tensor:
    rows = torch.empty(stop - start, *spec.shape[1:], dtype=spec.torch_dtype, device="cpu")
    source.read_rows(spec.name, start, stop, rows)
    return rows


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _replace(target: Path, staged: Path, aside: Path) -> None:
    """Put `staged` in the target's place. What was there is left at `staged`."""
    if not target.exists():
        staged.rename(target)
    else:
        stale = {*os.listdir(staged), CALIBRATION}  # The temperatures were fitted to the old weights.

        def replaced(parent: str, names: list[str]) -> list[str]:
            return [name for name in names if Path(parent) == target and (name in stale or _SHARD.fullmatch(name))]

        shutil.copytree(target, staged, symlinks=True, ignore=replaced, dirs_exist_ok=True)
        if not _exchange(staged, target):  # After a crash between these, the next write puts the old one back.
            target.rename(aside)
            staged.rename(target)
            aside.rename(staged)
    sync(target.parent)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two directories in one step, if the system and the file system can."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "renameat2"):
        return False
    return not libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
