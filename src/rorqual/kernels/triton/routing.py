"""The choice of experts, and the gradient of their weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_LOGITS = 512


@triton.jit
def _score(logit: tl.tensor) -> tuple[tl.tensor, ...]:
    """The root of the softplus, and its derivative. Neither divides by a softplus that has underflowed."""
    small = tl.exp(-tl.minimum(tl.abs(logit), 20.0))
    # log(1 + small), corrected for what the addition rounds away.
    rounded = 1 + small
    tail = tl.where(rounded == 1, small, tl.log(rounded) * small / tl.maximum(rounded - 1, 1e-30))
    score = tl.sqrt(tl.where(logit < 0, 0.0, logit) + tail)
    slope = tl.where(logit < 0, small, 1.0) / (2 * rounded * score)
    faint = tl.exp(tl.minimum(logit, 0.0) / 2)
    return tl.where(logit < -20, faint, score), tl.where(logit < -20, faint / 2, slope)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor, text_bias: tl.tensor, image_bias: tl.tensor, is_image: tl.tensor, chosen: tl.tensor,
    weights: tl.tensor, tokens: tl.tensor, total: tl.tensor, EXPERTS: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, K_LANES: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, term = tl.arange(0, LANES)[None, :], tl.arange(0, K_LANES)[None, :]
    real = expert < EXPERTS
    scores, _ = _score(tl.load(logits + token * EXPERTS + expert, mask=real & (token < tokens), other=0.0))
    image = tl.load(is_image + token, mask=token < tokens, other=0) != 0
    biased = scores + tl.where(image, tl.load(image_bias + expert, mask=real), tl.load(text_bias + expert, mask=real))
    biased = tl.where(biased == biased, biased, float("inf"))  # Even a NaN must lead to an expert that exists.
    free = tl.broadcast_to(real, (ROWS, LANES))
    picks, picked = tl.zeros((ROWS, K_LANES), tl.int32), tl.zeros((ROWS, K_LANES), tl.float32)
    for rank in tl.static_range(K):
        best = tl.max(tl.where(free, biased, -float("inf")), 1, keep_dims=True)
        pick = tl.min(tl.where(free & (biased == best), expert, LANES), 1, keep_dims=True)
        picks = tl.where(term == rank, pick, picks)
        picked = tl.where(term == rank, tl.sum(tl.where(expert == pick, scores, 0.0), 1, keep_dims=True), picked)
        free &= expert != pick
    if K > 1:
        picked /= tl.sum(picked, 1, keep_dims=True) + 1e-20
    inside = (token < tokens) & (term < K)
    tl.store(chosen + token * K + term, picks, mask=inside)
    tl.store(weights + token * K + term, picked * total, mask=inside)


@triton.jit(do_not_specialize=["tokens", "token_stride", "term_stride"])
def _route_gradient(
    logits: tl.tensor, chosen: tl.tensor, d_weights: tl.tensor, d_logits: tl.tensor, tokens: tl.tensor,
    token_stride: tl.tensor, term_stride: tl.tensor, total: tl.tensor, EXPERTS: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, LANES)[None, :]
    inside = (token < tokens) & (expert < EXPERTS)
    scores, slopes = _score(tl.load(logits + token * EXPERTS + expert, mask=inside, other=0.0))
    taken, d_scores = tl.zeros((ROWS, LANES), tl.int1), tl.zeros((ROWS, LANES), tl.float32)
    for rank in tl.static_range(K):
        here = expert == tl.load(chosen + token * K + rank, mask=token < tokens, other=0)
        d_weight = tl.load(d_weights + token * token_stride + rank * term_stride, mask=token < tokens, other=0.0)
        taken, d_scores = taken | here, tl.where(here, d_weight * total, d_scores)
    if K > 1:
        scores = tl.where(taken, scores, 0.0)
        inverse = 1 / (tl.sum(scores, 1, keep_dims=True) + 1e-20)
        d_scores -= tl.sum(d_scores * (scores * inverse), 1, keep_dims=True)
        slopes *= inverse
    tl.store(d_logits + token * EXPERTS + expert, tl.where(taken, d_scores * slopes, 0.0), mask=inside)


def _tile(experts: int) -> tuple[int, int]:
    lanes = triton.next_power_of_2(experts)
    return max(1, TILE_LOGITS // lanes), lanes


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, biases: tuple[Tensor, Tensor], is_image: Tensor, k: int, total: float
    ) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        chosen, weights = logits.new_empty(tokens, k, dtype=torch.int32), logits.new_empty(tokens, k)
        rows, lanes = _tile(experts)
        _route[(triton.cdiv(tokens, rows),)](
            logits, *biases, is_image, chosen, weights, tokens, total,
            experts, k, rows, lanes, triton.next_power_of_2(k),
        )  # fmt: skip
        ctx.save_for_backward(logits, chosen)
        ctx.mark_non_differentiable(chosen)
        ctx.set_materialize_grads(False)
        ctx.total = total
        return chosen, weights

    @staticmethod
    def backward(ctx: Any, _: None, d_weights: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_weights is None:
            return (None,) * 5
        logits, chosen = ctx.saved_tensors
        (tokens, experts), d_logits = logits.shape, torch.empty_like(logits)
        rows, lanes = _tile(experts)
        _route_gradient[(triton.cdiv(tokens, rows),)](
            logits, chosen, d_weights, d_logits, tokens, *d_weights.stride(), ctx.total,
            experts, chosen.shape[1], rows, lanes,
        )  # fmt: skip
        return d_logits, None, None, None, None


def route(
    logits: Tensor, biases: tuple[Tensor, Tensor], is_image: Tensor, k: int, total: float
) -> tuple[Tensor, Tensor]:
    return _Route.apply(logits.contiguous(), biases, is_image.contiguous(), k, float(total))
