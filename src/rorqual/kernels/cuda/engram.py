"""Engram's three operations. The twins are in `kernels/engram.py`."""

import torch
from torch import Tensor

from rorqual.formats import Q8, Matrix, Storage
from rorqual.kernels.cuda.launch import Kernel, kernel
from rorqual.kernels.cuda.rows import ceil_div, in_vectors, plain_integers, row_threads

THREADS = 128
PIECE_BYTES = 16


def hash_ngrams(history: Tensor, recent: Tensor, constants: tuple[Tensor, Tensor, Tensor], pad_class: int) -> Tensor:
    """The table rows of each token, int64 [tokens, columns]."""
    (tokens, order), (multipliers, primes, offsets) = recent.shape, constants
    assert plain_integers(history, recent) and all(c.dtype == torch.int64 and c.is_contiguous() for c in constants)
    assert len(multipliers) == order and len(primes) == len(offsets) and len(primes) % (order - 1) == 0
    rows, size = primes.new_empty(tokens, len(primes)), tokens * len(primes)
    launch = _kernel("hash_ngrams", order=order)
    launch(ceil_div(size, THREADS), THREADS, history, recent, *constants, pad_class, len(primes), size, rows)
    return rows


def fetch_rows(table: Matrix, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """bf16 [tokens, columns * width]: the int64 `rows` of a packed table, which may be in pinned host memory."""
    codes, scales, width = table.weight, table.scale, table.columns
    assert table.storage is Storage.FP8_ROW and scales is not None and width % Q8.group == 0
    assert codes.is_contiguous() and scales.is_contiguous() and codes.data_ptr() % PIECE_BYTES == 0
    assert dtype == torch.bfloat16 and rows.dtype == torch.int64 and rows.is_contiguous()
    out = rows.new_empty(len(rows), rows.shape[1] * width, dtype=dtype)
    blocks = ceil_div(out.numel(), THREADS * PIECE_BYTES)
    _kernel("fetch_rows", width=width)(blocks, THREADS, codes, scales, rows, rows.numel(), out)
    return out


def gate_streams(streams: Tensor, memory: Tensor, gains: tuple[Tensor, Tensor], is_image: Tensor, eps: float) -> Tensor:
    """bf16 `streams` [tokens, n, width], each with its gated share of the value in `memory` [tokens, n + 1, width]."""
    tokens, count, width = streams.shape
    assert in_vectors(streams) and plain_integers(is_image) and len(is_image) == tokens
    assert in_vectors(memory) and memory.shape == (tokens, count + 1, width) and memory[:1].is_contiguous()
    assert all(in_vectors(gain) and gain.is_contiguous() and gain.shape == (count, width) for gain in gains)
    out, threads = streams.new_empty(tokens, count, width), row_threads(width)
    inputs = streams, *streams.stride()[:2], count, memory, memory.stride(0)
    launch = _kernel("gate_streams", width=width, threads=threads)
    launch(tokens * count, threads, *inputs, *gains, is_image, float(eps), out)
    return out


def _kernel(name: str, *, order: int = 2, width: int = Q8.group, threads: int = THREADS) -> Kernel:
    """The three share a file, so each takes the least valid value of the constants that only the others use."""
    return kernel("engram", name, ORDER=order, WIDTH=width, THREADS=threads)
