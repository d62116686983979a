"""Single-pass mHC: how sublayers read and write a token's residual streams.

Everything that a sublayer's coefficients decide happens after it ends: the write of its output, the mixing of the
streams, and the next sublayer's read. So all of that is one operation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.config import Config
from rorqual.formats.floats import widen
from rorqual.kernels.norm import inverse_rms, norm


class Connection(NamedTuple):
    """One sublayer's parameters, for n streams. They stay in fp32: even bf16 ruins the projection."""

    fn: Tensor
    """[n(n + 2), n * width]"""
    scale: Tensor
    """[3]"""
    base: Tensor
    """[n(n + 2)]"""


def read_streams(streams: Tensor, weights: Tensor, gain: Tensor, eps: float) -> Tensor:
    """A sublayer's input [tokens, width], from `streams` [tokens, n, width] and fp32 read `weights` [tokens, n]."""
    return norm(collapse(streams, weights), gain, eps)


def write_streams(
    streams: Tensor, terms: Tensor, connection: Connection, gain: Tensor | None, config: Config
) -> tuple[Tensor, Tensor, Tensor | None]:
    """End a sublayer whose output is the sum of `terms` [tokens, terms, width].

    Returns the new streams, the next read weights and, given the next sublayer's `gain`, its input.
    """
    wide = widen(streams)
    joined = wide.flatten(1)
    mixes = joined @ connection.fn.to(wide.dtype).T * inverse_rms(joined, config.rms_norm_eps)
    read, write, mixing = coefficients(mixes, connection, config)
    output = widen(terms).sum(1).to(streams.dtype)
    streams = (write[:, :, None] * output[:, None] + mixing.mT @ wide).to(streams.dtype)
    return streams, read, None if gain is None else read_streams(streams, read, gain, config.rms_norm_eps)


def collapse(streams: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the streams, [tokens, width]."""
    return (weights[:, :, None] * streams).sum(1).to(streams.dtype)


def coefficients(mixes: Tensor, connection: Connection, config: Config) -> tuple[Tensor, Tensor, Tensor]:
    """Read weights [tokens, n], write weights [tokens, n] and the mixing matrix [tokens, source, destination]."""
    n, eps = config.hc_mult, mixes.new_full((), config.hc_eps)  # A tensor is quicker to add than a number.
    parts = zip(mixes.split([n, n, n * n], -1), connection.scale, connection.base.split([n, n, n * n]), strict=True)
    read, write, mixing = (scale * mix + base for mix, scale, base in parts)
    # Sinkhorn's rounds need not converge, so their order and number are part of the model.
    mixing = mixing.unflatten(-1, (n, n)).softmax(-1) + eps
    mixing = mixing / (mixing.sum(-2, keepdim=True) + eps)
    for _ in range(config.hc_sinkhorn_iters - 1):
        mixing = mixing / (mixing.sum(-1, keepdim=True) + eps)
        mixing = mixing / (mixing.sum(-2, keepdim=True) + eps)
    return torch.sigmoid(read) + eps, 2 * torch.sigmoid(write), mixing
