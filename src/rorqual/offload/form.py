"""One routed expert: its six tensors, and how much room they take in RAM and on the device."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.config import Config
from rorqual.formats import Storage
from rorqual.formats.matrix import SCALE_BLOCK
from rorqual.kernels.cuda import tiles
from rorqual.kernels.experts import SwiGLU
from rorqual.model.experts import Experts
from rorqual.offload.reader import room

PARTS = "w1.weight", "w1.scale", "w3.weight", "w3.scale", "w2.weight", "w2.scale"


class Stack(NamedTuple):
    """A layer's routed experts. Across all stacks, each expert has a number of its own: its *key*."""

    path: str
    """Of its module."""
    keys: range


def is_routed(name: str) -> bool:
    return ".ffn.experts." in name


def find_stacks(tensors: Iterable[str]) -> tuple[list[Stack], list[str]]:
    """The stacks among these tensors' names, and for each key what its tensors' names start with."""
    names = (name.removesuffix(PARTS[0]) for name in tensors if name.endswith(PARTS[0]) and is_routed(name))
    paths = {name: name.rsplit(".", 2)[0] for name in names}
    stacks, first = [], 0
    for path, own in itertools.groupby(paths.values()):
        stacks.append(Stack(path, range(first, first := first + len(list(own)))))
    return stacks, list(paths)


class Form:
    def __init__(self, config: Config, *, quantises_inputs: bool = False) -> None:
        with torch.device("meta"):
            self.mlp = Experts(config, Storage.FP4).swiglu
        """Shapes without weights."""
        self.shapes = [(each.rows, each.columns // per) for each in self.mlp[:3] for per in (2, SCALE_BLOCK)]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        *self.starts, self.ram_bytes = itertools.accumulate(map(room, self.sizes), initial=0)
        """In RAM each part has room to lie as far into a page as it does in its file, so it is read in place."""
        tiled_sizes = (math.prod(tiles.tiled_shape(each)) for each in self.mlp[:3])
        *self.tiled_starts, self.tiled_bytes = itertools.accumulate(tiled_sizes, initial=0)
        for matrix in self.mlp[:3]:
            matrix.quantises_input = quantises_inputs

    def device_bytes(self, *, tuned: bool) -> int:
        return self.tiled_bytes if tuned else self.ram_bytes

    def parts(self, memory: Tensor, starts: Sequence[int]) -> list[Tensor]:
        return [memory[at : at + math.prod(shape)].view(shape) for at, shape in zip(starts, self.shapes, strict=True)]

    def packed(self, parts: Sequence[Tensor]) -> SwiGLU:
        """For the twins, until the next call."""
        for matrix, codes, scale in zip(self.mlp[:3], parts[::2], parts[1::2], strict=True):
            matrix.set_packed(codes, scale)
        return self.mlp
