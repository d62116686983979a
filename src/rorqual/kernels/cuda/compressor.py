"""Pooling groups of tokens. The twin is `kernels/compressor.py`."""

import torch
from torch import Tensor

from rorqual.kernels.cuda.launch import kernel
from rorqual.kernels.cuda.rows import ceil_div, plain_integers

THREADS = 128
THREAD_CHANNELS = 4


def pool_groups(projections: Tensor, members: Tensor, dtype: torch.dtype) -> Tensor:
    """bf16 [tokens, width], from the rows `members`, int32 [tokens, ratio], of fp32 [rows, 2 * width]."""
    (tokens, ratio), width = members.shape, projections.shape[1] // 2
    assert projections.dtype == torch.float32 and projections.is_contiguous() and projections.data_ptr() % 16 == 0
    assert dtype == torch.bfloat16 and plain_integers(members) and width % THREAD_CHANNELS == 0
    out = projections.new_empty(tokens, width, dtype=dtype)
    launch = kernel("compressor", "pool_groups", WIDTH=width, RATIO=ratio, THREADS=THREADS)
    launch(ceil_div(out.numel(), THREADS * THREAD_CHANNELS), THREADS, projections, members, tokens, out)
    return out
