"""The choice of experts."""

import torch
from torch import Tensor


def route(
    logits: Tensor, biases: tuple[Tensor, Tensor], is_image: Tensor, k: int, total: float
) -> tuple[Tensor, Tensor]:
    """Each token's experts, int32 [tokens, k], best first, and their fp32 weights, which sum to `total`.

    `logits` is fp32 [tokens, experts] and `is_image` int32 [tokens]. The text or the image bias affects the choice
    only. Ties go to the lower index.
    """
    # Where the softplus underflows, the root's slope is infinite. The ReLU keeps that from making the gradient NaN.
    scores = torch.nn.functional.softplus(logits).relu().sqrt()
    biased = scores + torch.where(is_image[:, None] != 0, biases[1], biases[0])
    chosen = biased.argsort(dim=-1, descending=True, stable=True)[:, :k]
    weights = scores.gather(1, chosen)
    if k > 1:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen.int(), weights * total
