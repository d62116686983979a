"""The safetensors container: checked headers, reads of any byte range straight into a tensor, and writes in pieces.

The `safetensors` library maps a whole file, which a machine with less RAM than a 101 GB shard may refuse. It
can't fill a given buffer, and needs all of a file in memory to write it. Plain reads need no memory of their own and do
not care how offsets are aligned.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rorqual.config.jsonfile import parse_object, refuse_lfs_pointer, regular_file_size
from rorqual.config.rules import show
from rorqual.errors import ModelError
from rorqual.weights.schema import TensorSpec

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
BUFFER_BYTES = 64 << 20
_LENGTH_BYTES = 8
_STAGING_BYTES = 64 << 20
_AGAIN = "Download or copy it again."


class StoredTensor(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # bytes from the beginning of the file
    stop: int


class Extent(NamedTuple):
    """Where a tensor's bytes lie."""

    path: Path
    start: int
    nbytes: int


def read_header(path: Path) -> dict[str, StoredTensor]:
    """A shard's tensors, which are known to lie within the file and not to overlap."""
    size = regular_file_size(path)
    header = _header_bytes(path, size)
    entries = parse_object(header, f"The header of {path}")
    entries.pop("__metadata__", None)
    end = payload = _LENGTH_BYTES + len(header)
    tensors = {name: _stored_tensor(path, name, entry, payload) for name, entry in entries.items()}
    previous = ""
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].stop)):
        if tensor.start < end:
            raise ModelError(f"{path} is corrupt: the bytes of {show(previous)} and {show(name)} overlap. {_AGAIN}")
        previous, end = name, tensor.stop
    if end > size:
        raise ModelError(f"{path} is truncated: it has {size:,} of its {end:,} bytes. {_AGAIN}")
    if end < size:
        raise ModelError(f"{path} is corrupt: it has {size:,} bytes, but its header describes {end:,}. {_AGAIN}")
    return tensors


def read_into(path: Path, start: int, out: torch.Tensor) -> None:
    """Fill a contiguous tensor, on any device, with the file's bytes from `start` on."""
    target = out.detach().view(-1).view(torch.uint8)
    if target.device.type == "cpu":
        _read_to_host(path, start, target)
        return
    staging = torch.empty(min(_STAGING_BYTES, len(target)), dtype=torch.uint8, device="cpu")
    for done in range(0, len(target), _STAGING_BYTES):
        piece = staging[: len(target) - done]
        _read_to_host(path, start + done, piece)
        target[done : done + len(piece)].copy_(piece)


def write_shard(
    path: Path,
    specs: Iterable[TensorSpec],
    rows: Callable[[TensorSpec, int, int], torch.Tensor],
    metadata: dict[str, str] | None = None,
) -> None:
    """`rows` gives a tensor's rows start … stop − 1, on any device. A scalar counts as one row."""
    specs = sorted(specs, key=lambda spec: -spec.torch_dtype.itemsize)  # Each then starts at a multiple of its size.
    entries: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    offset = 0
    for spec in specs:
        entries[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": (offset, offset + spec.nbytes)}
        offset += spec.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for spec in (spec for spec in specs if spec.nbytes):
            count = spec.shape[0] if spec.shape else 1
            piece = max(1, BUFFER_BYTES // (spec.nbytes // count))
            for start in range(0, count, piece):
                values = rows(spec, start, min(start + piece, count)).cpu().contiguous().view(-1)
                # A lone value counts as contiguous whatever its stride, but bytes can be viewed only at stride 1.
                file.write(values.as_strided(values.shape, (1,)).view(torch.uint8).numpy().data)


def _read_to_host(path: Path, start: int, target: torch.Tensor) -> None:
    rest = target.numpy().data
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while len(rest):  # One read returns at most 2 GiB.
                if not (count := file.readinto(rest)):
                    raise ModelError(f"{path} was truncated while it was being read. {_AGAIN}")
                rest = rest[count:]
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None


def _header_bytes(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            opening = file.read(64)
            refuse_lfs_pointer(path, opening)
            if size <= _LENGTH_BYTES:
                raise ModelError(f"{path} is truncated: it has only {size} bytes. {_AGAIN}")
            length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
            if not 0 < length <= MAX_HEADER_BYTES:
                raise ModelError(
                    f"{path} is corrupt or not a safetensors file: its header claims {length:,} bytes, "
                    f"but a header has from 1 to {MAX_HEADER_BYTES:,}. {_AGAIN}"
                )
            if _LENGTH_BYTES + length > size:
                raise ModelError(f"{path} is truncated: it ends inside its header, after {size:,} bytes. {_AGAIN}")
            file.seek(_LENGTH_BYTES)
            return file.read(length)
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None


def _stored_tensor(path: Path, name: str, entry: Any, payload: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(stop)]} if (
            0 <= start <= stop and all(type(length) is int for length in shape)
        ):
            return StoredTensor(path, dtype, tuple(shape), payload + start, payload + stop)
    raise ModelError(f"{path} is corrupt: its header describes {show(name)} as {show(entry)}. {_AGAIN}")
