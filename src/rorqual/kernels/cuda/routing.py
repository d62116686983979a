"""The choice of experts. The twin is `kernels/routing.py`."""

import torch
from torch import Tensor

from rorqual.kernels.cuda.launch import kernel
from rorqual.kernels.cuda.rows import WARP, plain_integers, round_up

MAX_THREADS = 128
MAX_EXPERTS = 4096
"""A token's scores, keys and picks must fit in 48 KiB of shared memory."""


def route(
    logits: Tensor, biases: tuple[Tensor, Tensor], is_image: Tensor, k: int, total: float
) -> tuple[Tensor, Tensor]:
    """Each token's experts, int32 [tokens, k], and their fp32 weights, from fp32 `logits` [tokens, experts]."""
    tokens, experts = logits.shape
    assert logits.dtype == torch.float32 and logits.stride(1) == 1 and 0 < k <= experts <= MAX_EXPERTS
    assert all(bias.dtype == torch.float32 and bias.is_contiguous() and len(bias) == experts for bias in biases)
    assert plain_integers(is_image) and len(is_image) == tokens
    chosen, weights = is_image.new_empty(tokens, k), logits.new_empty(tokens, k)
    threads = min(MAX_THREADS, round_up(experts, WARP))
    launch = kernel("routing", "route", EXPERTS=experts, K=k, THREADS=threads)
    launch(tokens, threads, logits, logits.stride(0), *biases, is_image, float(total), chosen, weights)
    return chosen, weights
