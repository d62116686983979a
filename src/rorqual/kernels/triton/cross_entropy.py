"""The next-token loss. A tile of logits gives its gradients at once, so the backward pass only scales them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.formats import Matrix
from rorqual.kernels.triton.linear import wide_product

TILE_LOGITS = 1 << 28
"""Each takes six bytes. Every further tile costs a pass over the head's fp32 gradient."""
BLOCK_LOGITS = 8192


@triton.jit
def _token_losses(
    logits: tl.tensor, targets: tl.tensor, weights: tl.tensor, losses: tl.tensor, d_logits: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += token * VOCABULARY
    target = tl.load(targets + token)
    known = (target >= 0) & (target < VOCABULARY)
    weight, wanted = tl.where(known, tl.load(weights + token), 0.0), tl.load(logits + target, mask=known, other=0.0)
    top, mass = wanted, tl.zeros((), tl.float32)
    for block in range(BLOCKS):
        word = block * BLOCK + lane
        values = tl.load(logits + word, mask=word < VOCABULARY, other=-float("inf"))
        higher = tl.maximum(top, tl.max(values))
        top, mass = higher, mass * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
    tl.store(losses + token, tl.where(known, weight * (top - wanted + tl.log(mass)), 0.0))
    if d_logits is not None:
        scale = tl.where(known, weight / mass, 0.0)
        for block in range(BLOCKS):
            word = (BLOCKS - 1 - block) * BLOCK + lane  # The last block read is the likeliest to be cached.
            values = tl.load(logits + word, mask=word < VOCABULARY, other=-float("inf"))
            d_values = scale * tl.exp(values - top) - tl.where(word == target.to(tl.int32), weight, 0.0)
            tl.store(d_logits + token * VOCABULARY + word, d_values, mask=word < VOCABULARY)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, learning: bool) -> Tensor:
        needs_hidden, needs_head = (learning and needed for needed in ctx.needs_input_grad[:2])
        losses, d_hidden, d_head = torch.empty_like(weights), None, None
        if needs_hidden:
            d_hidden = hidden.new_empty(hidden.shape)
        tile = max(1, TILE_LOGITS // triton.next_power_of_2(len(head)))
        block = min(BLOCK_LOGITS, triton.next_power_of_2(len(head)))
        for first in range(0, len(hidden), tile):
            part = slice(first, first + tile)
            logits = wide_product(hidden[part], head.T)
            d_logits = hidden.new_empty(logits.shape) if needs_hidden or needs_head else None
            _token_losses[(len(logits),)](
                logits, targets[part], weights[part], losses[part], d_logits, len(head), block,
                num_warps=max(4, block // 512),
            )  # fmt: skip
            del logits
            if d_logits is not None and d_hidden is not None:
                torch.mm(d_logits, head, out=d_hidden[part])
            if d_logits is not None and needs_head:
                share = wide_product(d_logits.T, hidden[part])
                d_head = share if d_head is None else d_head.add_(share)
        ctx.save_for_backward(d_hidden, None if d_head is None else d_head.to(head.dtype))
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        # A factor without dimensions would be rounded to the gradient's dtype first.
        scaled = (d if d is None else torch.mul(d, d_loss.view(1), out=torch.empty_like(d)) for d in ctx.saved_tensors)
        return *scaled, None, None, None


def cross_entropy(hidden: Tensor, head: Matrix, targets: Tensor, weights: Tensor) -> Tensor:
    matrix = head.values().to(hidden.dtype)
    return _CrossEntropy.apply(hidden, matrix, targets.contiguous(), weights.contiguous(), torch.is_grad_enabled())
