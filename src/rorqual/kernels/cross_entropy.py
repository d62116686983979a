"""The next-token loss, without the logits of all tokens at once."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rorqual.formats import Matrix
from rorqual.kernels.linear import linear

TILE_LOGITS = 1 << 26


def cross_entropy(hidden: Tensor, head: Matrix, targets: Tensor, weights: Tensor) -> Tensor:
    """The sum of each token's loss times its weight, an fp32 scalar.

    `hidden` is [tokens, width], `targets` int64 [tokens] and `weights` fp32 [tokens].
    """

    def loss(hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        losses = torch.nn.functional.cross_entropy(linear(hidden, head, wide=True), targets, reduction="none")
        return (losses * weights).sum()

    tile = max(1, TILE_LOGITS // head.rows)
    if len(hidden) <= tile:
        return loss(hidden, targets, weights)
    parts = zip(hidden.split(tile), targets.split(tile), weights.split(tile), strict=True)
    return torch.stack([checkpoint(loss, *part, use_reentrant=False, preserve_rng_state=False) for part in parts]).sum()
