"""A weight matrix, or a stack of experts' matrices, in whichever form its user needs."""

import enum

import torch
from torch import Tensor, nn

from rorqual.formats import floats
from rorqual.formats.quantisers import Q4I, Q8

SCALE_BLOCK = 32


class Storage(enum.Enum):
    """How a checkpoint stores a matrix."""

    BF16 = enum.auto()
    FP8 = enum.auto()
    """One scale for each 32 x 32 block."""
    FP8_ROW = enum.auto()
    """One scale for each 32 columns of a row."""
    FP4 = enum.auto()
    """Likewise, with two columns in a byte."""


class Matrix(nn.Module):
    """[rows, columns], or [count, rows, columns]. It maps x to W·x, and is in exactly one of three forms:

    - floats: `weight` is a parameter, which trains;
    - packed: `weight` and `scale` are the checkpoint's bytes;
    - tiled: `tiles` holds the same bits in the order that the tuned kernels read them.
    """

    weight: Tensor
    scale: Tensor | None
    tiles: Tensor | None

    def __init__(self, storage: Storage, rows: int, columns: int, count: int | None = None) -> None:
        super().__init__()
        self.storage, self.rows, self.columns, self.count = storage, rows, columns, count
        self.quantises_input = False
        """Whether the input passes through Q8 first, as it does in the released arithmetic."""
        self.weight = nn.Parameter(torch.empty((rows, columns) if count is None else (count, rows, columns)))
        self.register_buffer("scale", None)
        self.register_buffer("tiles", None)

    def set_packed(self, codes: Tensor, scale: Tensor) -> None:
        del self.weight
        self.register_buffer("weight", codes)
        self.scale = scale

    def set_tiled(self, tiles: Tensor) -> None:
        del self.weight
        self.scale, self.tiles = None, tiles

    def values(self, index: Tensor | int | None = None) -> Tensor:
        """The real values, of everything or of `index` along the first axis: an expert, or rows of a table."""
        assert self.tiles is None, "only the tuned kernels read a tiled matrix"
        pick = slice(None) if index is None else index
        if self.scale is None:
            return self.weight if index is None else self.weight[pick]
        return dequantise(self.storage, self.weight[pick], self.scale[pick])

    def extra_repr(self) -> str:
        return f"{self.storage.name}, {f'{self.count} x ' if self.count else ''}{self.rows} x {self.columns}"


def dequantise(storage: Storage, codes: Tensor, scale: Tensor) -> Tensor:
    """The fp32 values of a checkpoint's `.weight` and `.scale` bytes. They are exact in bf16 too."""
    if storage is not Storage.FP8:
        return (Q4I if storage is Storage.FP4 else Q8).decode(codes, scale)
    rows, columns = codes.shape[-2:]
    scales = floats.decode_e8m0(scale).repeat_interleave(SCALE_BLOCK, -1).repeat_interleave(SCALE_BLOCK, -2)
    return floats.decode_e4m3(codes) * scales[..., :rows, :columns]
