"""Makes the stored form of some data, or finds it already made.

Each corpus has a folder named for all that decides its content. The folder gets that name only once it is complete,
and its files are checked against their digests before they are used again.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rorqual.chat.tokenizer import Tokenizer
from rorqual.config import Config
from rorqual.errors import DataError, TrainingError
from rorqual.progress import progress_bar
from rorqual.train.data.files import find_files, format_of, read_blocks
from rorqual.train.data.store import ARRAYS, VERSION, file_digest
from rorqual.train.data.workers import encode_blocks

log = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
_PARTIAL = ".partial"


def store_corpus(
    paths: Sequence[Path], tokenizer_path: Path, config: Config, directory: Path, workers: int | None
) -> tuple[Path, str]:
    """The folder of the corpus, inside `directory`, and the digest of its content."""
    files, tokenizer_path = find_files(paths), Tokenizer(tokenizer_path, config.vocab_size).path
    folder = directory / f"corpus-{_identity(files, tokenizer_path, config)[:24]}"
    try:
        with _locked(directory):
            if (digest := _verified_digest(folder, files)) is None:
                digest = _build(files, tokenizer_path, config, folder, workers)
    except OSError as error:
        raise TrainingError(f"The encoded data can't be written to {directory}: {error.strerror}.") from error
    return folder, digest


def _build(files: list[Path], tokenizer_path: Path, config: Config, folder: Path, workers: int | None) -> str:
    partial = folder.with_name(_PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)  # Left by a process that was killed.
    try:
        with progress_bar("Encoding", sum(path.stat().st_size for path in files), in_bytes=True) as advance:
            encode_blocks(read_blocks(files, advance=advance), tokenizer_path, config, partial, workers)
        if not (partial / "documents.bin").stat().st_size:
            raise DataError(f"There is no text in {', '.join(map(str, files)):.300}.")
        digest = _content_digest(partial)
        manifest = {"version": VERSION, "digest": digest, "files": [str(path.absolute()) for path in files]}
        (partial / _MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return digest


def _verified_digest(folder: Path, files: list[Path]) -> str | None:
    if not folder.exists():
        return None
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["digest"] == _content_digest(folder) and _same_images(folder, files, manifest["files"]):
            return manifest["digest"]
        cause = "it is damaged, or an image has changed"
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = str(error)
    log.warning("Encoding the data again, because %s can't be used: %s.", folder, cause)
    return None


def _same_images(folder: Path, files: list[Path], earlier_files: list[str]) -> bool:
    """Image files are named relative to the data, so data that has moved may mean other ones."""
    in_place = earlier_files == [str(path.absolute()) for path in files]
    with (folder / "linked.bin").open("rb") as links:
        return all(in_place and file_digest(Path(path)) == digest for path, digest in map(json.loads, links))


def _identity(files: list[Path], tokenizer_path: Path, config: Config) -> str:
    try:
        contents = _digests([tokenizer_path, *files])
    except OSError as error:
        raise DataError(f"{error.filename} can't be read: {error.strerror}.") from error
    vision = None if config.vision is None else dataclasses.asdict(config.vision)
    ids = config.bos_token_id, config.eos_token_id, config.image_token_id
    return _digest_of([VERSION, contents, [format_of(path) for path in files], ids, vision])


def _content_digest(folder: Path) -> str:
    return _digest_of(_digests([folder / f"{name}.bin" for name in ARRAYS if name != "linked"]))


def _digests(paths: list[Path]) -> list[str]:
    with ThreadPoolExecutor() as threads:
        return list(threads.map(file_digest, paths))


def _digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """A second process waits, and then finds the first one's work."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
