"""Reading and writing rings. The twins are in `kernels/rings.py`."""

import ctypes

from torch import Tensor

from rorqual.kernels.cuda.launch import kernel
from rorqual.kernels.cuda.rows import ceil_div, plain_integers
from rorqual.kernels.rings import Ring, Tokens

THREADS = 256


def look_back(ring: Ring, tokens: Tokens, count: int) -> Tensor:
    """The rows, int32 [tokens, count], of each token's last `count` positions."""
    fields = tokens.position, tokens.slot, tokens.before, tokens.floor
    assert plain_integers(*fields)
    rows = tokens.position.new_empty(len(tokens.position), count)
    launch = kernel("rings", "look_back", THREADS=THREADS)
    launch(ceil_div(rows.numel(), THREADS), THREADS, *fields, ring.length, ring.first_fresh, count, rows.numel(), rows)
    return rows


def keep(ring: Ring, tokens: Tokens, data: Tensor) -> None:
    """Copy each run's last fresh rows to its slot, in every layer of `data` [layers, rows, width] of any dtype."""
    if not data.numel():
        return
    fields, (layers, rows, width) = (tokens.position, tokens.slot, tokens.after), data.shape
    assert plain_integers(*fields) and data.is_contiguous() and rows >= ring.first_fresh + len(tokens.position)
    row_bytes = width * data.itemsize
    name, units = ("keep_bytes", row_bytes) if (row_bytes | data.data_ptr()) % 16 else ("keep_vectors", row_bytes // 16)
    launch, layer_units = kernel("rings", name, THREADS=THREADS), ctypes.c_int64(rows * units)
    launch(len(tokens.position), THREADS, *fields, ring.length, ring.first_fresh, data, layers, layer_units, units)
