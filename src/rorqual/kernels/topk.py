"""Choosing the best columns of each row of scores, and the best blocks for the candidate pool."""

import torch
from torch import Tensor


def top_k(scores: Tensor, count: Tensor, k: int) -> Tensor:
    """The best `k` among the first `count` [tokens] columns of `scores` [tokens, width].

    The result is int32 [tokens, k], in increasing order and padded with -1. With bf16 scores ties are common; they go
    to the lower column, so that neither chunking nor batching changes a choice.
    """
    width = scores.shape[1]
    best = _visible(scores, count).argsort(dim=-1, descending=True, stable=True)[:, :k].sort(-1).values
    best = best.masked_fill(best >= count[:, None], -1).int()
    return torch.nn.functional.pad(best, (0, max(0, k - width)), value=-1)


def block_scores(scores: Tensor, count: Tensor, block: int) -> Tensor:
    """The best visible score in each block of columns, [tokens, ceil(width / block)].

    The block of the newest entry is always in the pool, so its score is infinite. Later blocks are undefined.
    """
    padded = torch.nn.functional.pad(_visible(scores, count), (0, -scores.shape[1] % block), value=-torch.inf)
    best = padded.unflatten(1, (-1, block)).amax(-1)
    newest = torch.arange(best.shape[1], device=best.device) == (count[:, None] - 1) // block
    return best.masked_fill(newest, torch.inf)


def _visible(scores: Tensor, count: Tensor) -> Tensor:
    return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) >= count[:, None], -torch.inf)
