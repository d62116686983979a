"""A checkpoint's safetensors file, which may be far larger than any machine's memory.

The `safetensors` library would need all of it at once to write it, and maps it in a way that the system may refuse.
"""

import mmap
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from rorqual.errors import ModelError
from rorqual.train.lending import Lent
from rorqual.weights.schema import TORCH_DTYPES, TensorSpec
from rorqual.weights.shards import read_header, write_shard

_DTYPES = {name: TORCH_DTYPES[name] for name in ("F64", "I64", "F32", "I32", "BOOL")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def write_tensors(tensors: Mapping[str, Tensor | Lent], path: Path) -> None:
    def rows(spec: TensorSpec, start: int, stop: int) -> Tensor:
        tensor = tensors[spec.name]
        return tensor if isinstance(tensor, Tensor) and not spec.shape else tensor[start:stop]

    specs = (TensorSpec(name, _NAMES[tensors[name].dtype], tuple(tensors[name].shape)) for name in sorted(tensors))
    write_shard(path, specs, rows)


def map_tensors(path: Path) -> dict[str, Tensor]:
    """They may only be read, and take memory only where they are. The file stays mapped while any of them lives."""
    header, tensors = read_header(path), {}
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        content = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.uint8)
    for name, stored in header.items():
        try:
            tensors[name] = content[stored.start : stored.stop].view(_DTYPES[stored.dtype]).view(stored.shape)
        except (KeyError, RuntimeError):
            raise ModelError(f"{path} is corrupt: its header does not describe {name}.") from None
    return tensors
