"""Choosing the best columns and blocks. The twins are in `kernels/topk.py`, and `topk.cu` explains the method.

In a graph the width is the longest context, so grids are sized by the machine and all work follows the counts.
"""

import torch
from torch import Tensor

from rorqual.kernels.cuda.launch import kernel, multiprocessors
from rorqual.kernels.cuda.rows import VECTOR, ceil_div, in_vectors, plain_integers, round_up
from rorqual.kernels.cuda.targets import target

THREADS = 512
MAX_K = 32768
MAX_SEGMENTS = 32
"""With more, selecting from the survivors would take longer than selecting from a segment."""
COLUMNS_A_TOKEN = 512
"""Many rows fill the card by themselves, so their segments are at least this long for each."""
BLOCK_SCORES_THREADS = 256


def largest_k(device: torch.device) -> int:
    """The list of candidates must fit in shared memory."""
    return MAX_K if target(device).shared_bytes > 5 * MAX_K else MAX_K // 2


def top_k(scores: Tensor, count: Tensor, k: int) -> Tensor:
    """The best `k` of the first `count` columns of bf16 `scores` [tokens, width]: int32 [tokens, k], in order."""
    tokens, width = scores.shape
    assert in_vectors(scores) and plain_integers(count) and len(count) == tokens and 0 < k <= MAX_K
    picks = count.new_empty(tokens, k)
    if not tokens:
        return picks
    capacity, segment = round_up(max(4096, k + 2048), THREADS), max(8192, 8 * k, COLUMNS_A_TOKEN * tokens)
    assert segment >= k and segment % 8 == 0
    constants = {"K": k, "CAPACITY": capacity, "THREADS": THREADS}
    row, shared = (scores, scores.stride(0), count, width, segment), 4 * capacity
    segments = min(MAX_SEGMENTS, 4 * multiprocessors(scores.device) // tokens, ceil_div(width, segment))
    survivors: tuple[Tensor | None, Tensor | None, int] = None, None, 0
    if segments > 1 and width > 2 * segment:
        stride = round_up(segments * k, VECTOR)
        survivors = scores.new_empty(tokens, stride), count.new_empty(tokens, stride), stride
        kernel("topk", "top_k_segments", **constants)((tokens, segments), THREADS, *row, *survivors, shared=shared)
    kernel("topk", "top_k", **constants)(tokens, THREADS, *row, *survivors, segments, picks, shared=shared)
    return picks


def block_scores(scores: Tensor, count: Tensor, block: int) -> Tensor:
    """The best score in each block, bf16 [tokens, ceil(width / block)], with rows aligned as `top_k` needs them."""
    (tokens, width), threads = scores.shape, BLOCK_SCORES_THREADS
    assert in_vectors(scores) and plain_integers(count) and len(count) == tokens
    blocks = ceil_div(width, block)
    out = scores.new_empty(tokens, round_up(blocks, VECTOR))
    slices = min(ceil_div(8 * multiprocessors(scores.device), max(tokens, 1)), ceil_div(blocks, threads))
    launch = kernel("block_scores", "block_scores", BLOCK=block, THREADS=threads)
    launch((tokens, slices), threads, scores, scores.stride(0), count, width, out, out.stride(0))
    return out[:, :blocks]
