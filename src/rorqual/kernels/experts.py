"""The routed FP4 experts and the shared FP8 one."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.formats import Matrix
from rorqual.formats.floats import widen
from rorqual.kernels.linear import product


class SwiGLU(NamedTuple):
    """One expert, or a stack of them."""

    gate: Matrix
    up: Matrix
    down: Matrix
    limit: float
    """Zero turns the clamps off."""


def experts(x: Tensor, chosen: Tensor, weights: Tensor, routed: SwiGLU, shared: SwiGLU) -> Tensor:
    """The terms of the mixture, [tokens, k + 1, width]: each chosen expert's weighted output, then the shared one's.

    `x` is [tokens, width], `chosen` int32 [tokens, k] and `weights` fp32 [tokens, k]. Whoever takes the terms adds
    them up in this order, so no result depends on which expert finished first.
    """
    terms = x.new_empty(len(x), chosen.shape[1] + 1, x.shape[1])
    for expert in chosen.unique().tolist():
        token, term = torch.where(chosen == expert)
        terms[token, term] = _expert(x[token], routed, expert, weights[token, term, None])
    terms[:, -1] = _expert(x, shared, None, 1.0)
    return terms


def _expert(x: Tensor, mlp: SwiGLU, expert: int | None, weight: Tensor | float) -> Tensor:
    gate, up = widen(product(x, mlp.gate, expert)), widen(product(x, mlp.up, expert))
    if mlp.limit > 0:
        gate, up = gate.clamp(max=mlp.limit), up.clamp(-mlp.limit, mlp.limit)
    # The weight goes in before the last product, which matters once that product's input is quantised.
    return product((weight * torch.nn.functional.silu(gate) * up).to(x.dtype), mlp.down, expert)
