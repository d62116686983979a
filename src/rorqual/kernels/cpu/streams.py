"""Single-pass mHC. Sinkhorn's rounds are the cost: 39 normalisations of 16 numbers, twice in every layer."""

import math

import numpy as np
from torch import Tensor

from rorqual.config import Config
from rorqual.kernels.cpu.arrays import Floats, array, tensor
from rorqual.kernels.cpu.linear import product
from rorqual.kernels.cpu.norm import inverse_rms, normalised
from rorqual.kernels.streams import Connection

SCALAR_TOKENS = 3
"""Up to this many tokens with four streams get their coefficients sooner from Python's own floats."""


def read_streams(streams: Tensor, weights: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _read(array(streams), array(weights), gain, eps)


def write_streams(
    streams: Tensor, terms: Tensor, connection: Connection, gain: Tensor | None, config: Config
) -> tuple[Tensor, Tensor, Tensor | None]:
    old, parts, eps = array(streams), array(terms), config.rms_norm_eps
    tokens, n, width = old.shape
    joined = old.reshape(tokens, n * width)
    mixes = product(joined, array(connection.fn)) * inverse_rms(joined, eps)
    if n == 4 and tokens <= SCALAR_TOKENS and config.hc_eps:  # Python refuses to divide by zero.
        scale, base = array(connection.scale).tolist(), array(connection.base).tolist()
        flat = [_four_coefficients(row, scale, base, config) for row in mixes.tolist()]
        rows = np.array(flat, np.float32).reshape(tokens, n + 2, n)
    else:
        rows = _coefficients(mixes, connection, config)
    # The write weights are one more row of the mixing matrix, and the output one more stream.
    output = parts if parts.shape[1] == 1 else np.add.reduce(parts, 1, keepdims=True)
    new, read = rows[:, 1:].transpose(0, 2, 1) @ np.concatenate((output, old), 1), rows[:, 0]
    return tensor(new), tensor(read), None if gain is None else _read(new, read, gain, eps)


def _read(streams: Floats, weights: Floats, gain: Tensor, eps: float) -> Tensor:
    return tensor(normalised((weights[:, None] @ streams)[:, 0], gain, eps))


def _coefficients(mixes: Floats, connection: Connection, config: Config) -> Floats:
    """[tokens, n + 2, n]: the read weights, the write weights and the mixing matrix."""
    n, eps = config.hc_mult, config.hc_eps
    logits = mixes * array(connection.scale).repeat((n, n, n * n)) + array(connection.base)
    rows: Floats = logits.T.copy().reshape(n + 2, n, -1)  # With tokens last, NumPy's inner loops are the long ones.
    rows[0] = 0.5 + 0.5 * np.tanh(0.5 * rows[0]) + eps  # A sigmoid that can't overflow.
    rows[1] = 1 + np.tanh(0.5 * rows[1])
    mixing = rows[2:]
    np.exp(mixing - mixing.max(1, keepdims=True), out=mixing)
    mixing /= mixing.sum(1, keepdims=True)
    mixing += eps
    for turn in range(2 * config.hc_sinkhorn_iters - 1):
        mixing /= np.add.reduce(mixing, turn % 2, keepdims=True, initial=eps)
    return rows.transpose(2, 0, 1).copy()


def _four_coefficients(mixes: list[float], scale: list[float], base: list[float], config: Config) -> list[float]:
    """One token's `_coefficients` for four streams, flat.

    A round only rescales rows and columns, so the matrix stays as it is: entry (i, j) stands for itself times ri * cj.
    """
    eps = config.hc_eps
    read, write, matrix = [], [], []
    for row in 0, 1, 2, 3:
        read.append(0.5 + 0.5 * math.tanh(0.5 * (scale[0] * mixes[row] + base[row])) + eps)
        write.append(1 + math.tanh(0.5 * (scale[1] * mixes[4 + row] + base[4 + row])))
        at = 8 + 4 * row
        a, b = scale[2] * mixes[at] + base[at], scale[2] * mixes[at + 1] + base[at + 1]
        c, d = scale[2] * mixes[at + 2] + base[at + 2], scale[2] * mixes[at + 3] + base[at + 3]
        top = max(a, b, c, d)
        a, b, c, d = math.exp(a - top), math.exp(b - top), math.exp(c - top), math.exp(d - top)
        total = a + b + c + d
        matrix.append((a / total + eps, b / total + eps, c / total + eps, d / total + eps))
    (a, b, c, d), (e, f, g, h), (i, j, k, m), (n, o, p, q) = matrix
    r0 = r1 = r2 = r3 = c0 = c1 = c2 = c3 = 1.0
    for later in range(config.hc_sinkhorn_iters):
        if later:
            r0 /= r0 * (a * c0 + b * c1 + c * c2 + d * c3) + eps
            r1 /= r1 * (e * c0 + f * c1 + g * c2 + h * c3) + eps
            r2 /= r2 * (i * c0 + j * c1 + k * c2 + m * c3) + eps
            r3 /= r3 * (n * c0 + o * c1 + p * c2 + q * c3) + eps
        c0 /= c0 * (a * r0 + e * r1 + i * r2 + n * r3) + eps
        c1 /= c1 * (b * r0 + f * r1 + j * r2 + o * r3) + eps
        c2 /= c2 * (c * r0 + g * r1 + k * r2 + p * r3) + eps
        c3 /= c3 * (d * r0 + h * r1 + m * r2 + q * r3) + eps
    result = read + write
    for r, (a, b, c, d) in zip((r0, r1, r2, r3), matrix, strict=True):
        result += a * r * c0, b * r * c1, c * r * c2, d * r * c3
    return result
