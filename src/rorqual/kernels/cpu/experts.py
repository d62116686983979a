"""Routing, and the experts. Every token's terms pass through the activation together."""

import itertools

import numpy as np
from torch import Tensor

from rorqual.kernels import experts as twins
from rorqual.kernels.cpu.arrays import Floats, array, tensor
from rorqual.kernels.cpu.linear import floats, product
from rorqual.kernels.experts import SwiGLU


def route(
    logits: Tensor, biases: tuple[Tensor, Tensor], is_image: Tensor, k: int, total: float
) -> tuple[Tensor, Tensor]:
    scores, bias = np.sqrt(np.logaddexp(array(logits), 0)), array(biases[0])
    if any(is_image.tolist()):
        bias = np.where(array(is_image)[:, None] != 0, array(biases[1]), bias)
    chosen = (-(scores + bias)).argsort(kind="stable")[:, :k]
    weights = scores.take(chosen) if len(scores) == 1 else np.take_along_axis(scores, chosen, 1)
    if k > 1:
        weights /= np.add.reduce(weights, 1, keepdims=True, initial=1e-20)
    return tensor(chosen.astype(np.int32)), tensor(weights * total)


def experts(x: Tensor, chosen: Tensor, weights: Tensor, routed: SwiGLU, shared: SwiGLU) -> Tensor:
    matrices = [weight for matrix in (*routed[:3], *shared[:3]) if (weight := floats(matrix)) is not None]
    if len(matrices) < 6:
        return twins.experts(x, chosen, weights, routed, shared)
    assert routed.limit == shared.limit
    gate, up, down, shared_gate, shared_up, shared_down = matrices
    inputs, (tokens, k), shares = array(x), chosen.shape, array(weights).reshape(-1, 1)
    # Each expert gets a stretch of rows, with the shared one last. One token's terms are in such an order already.
    if tokens == 1:
        order, stretches = None, [(expert, inputs) for expert in chosen.tolist()[0]]
    else:
        order = array(chosen).argsort(None, "stable")
        ordered, shares = inputs[order // k], shares[order]
        bounds = itertools.pairwise([0, *np.bincount(array(chosen).ravel()).cumsum().tolist()])
        stretches = [(expert, ordered[start:stop]) for expert, (start, stop) in enumerate(bounds) if start < stop]
    gates = np.concatenate([*(product(rows, gate[e]) for e, rows in stretches), product(inputs, shared_gate)])
    hidden = np.concatenate([*(product(rows, up[e]) for e, rows in stretches), product(inputs, shared_up)])
    _activate(gates, hidden, routed.limit)
    hidden[: tokens * k] *= shares
    outputs, start = [], 0
    for expert, rows in stretches:
        outputs.append(product(hidden[start : (start := start + len(rows))], down[expert]))
    terms = np.concatenate([*outputs, product(hidden[start:], shared_down)])
    if order is not None:
        terms = terms.take(np.column_stack((order.argsort().reshape(tokens, k), np.arange(start, len(terms)))), 0)
    return tensor(terms.reshape(tokens, k + 1, inputs.shape[1]))


def _activate(gate: Floats, up: Floats, limit: float) -> None:
    """SwiGLU, into `up`."""
    if limit > 0:
        np.minimum(gate, limit, out=gate)
        np.maximum(np.minimum(up, limit, out=up), -limit, out=up)
    gate /= 1 + np.exp(-gate)
    up *= gate
