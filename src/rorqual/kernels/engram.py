"""Engram: hash the last few tokens, fetch those rows of a table, and add them to the streams through a gate."""

import torch
from torch import Tensor

from rorqual.formats import Matrix
from rorqual.formats.floats import widen
from rorqual.kernels.norm import inverse_rms

IMAGE_CLASS = -1
"""Stands in the history for a position in an image span."""


def hash_ngrams(history: Tensor, recent: Tensor, constants: tuple[Tensor, Tensor, Tensor], pad_class: int) -> Tensor:
    """The table rows of each token, int64 [tokens, columns].

    `recent`, int32 [tokens, N], names the rows of `history`, int32 [rows], that hold the classes of the last N
    positions, oldest first. `constants` are the int64 multipliers [N], primes [columns] and offsets [columns].
    """
    multipliers, primes, offsets = constants
    recent = recent.flip(1)
    classes = history[recent.clamp(min=0)].long()
    cut = ((recent < 0) | (classes == IMAGE_CLASS)).cumsum(1) > 0
    products = classes.masked_fill(cut, pad_class) * multipliers
    hashes = [products[:, 0]]
    for back in range(1, len(multipliers)):
        hashes.append(hashes[-1] ^ products[:, back])
    heads = len(primes) // (len(multipliers) - 1)
    return torch.stack(hashes[1:], 1).repeat_interleave(heads, 1) % primes + offsets


def fetch_rows(table: Matrix, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The `rows` [tokens, columns] of a table, joined: [tokens, columns * width]. The table may be in host memory."""
    return table.values(rows.to(table.weight.device)).to(rows.device, dtype).flatten(1)


def gate_streams(streams: Tensor, memory: Tensor, gains: tuple[Tensor, Tensor], is_image: Tensor, eps: float) -> Tensor:
    """Add a value to each of `streams` [tokens, n, width], as far as the stream agrees with its key.

    `memory` [tokens, n + 1, width] is n keys and then the value. Both `gains` are [n, width].
    """
    x, keys, value = widen(streams), widen(memory[:, :-1]), widen(memory[:, -1:])
    agreement = (x * gains[0] * gains[1] * keys).sum(-1, keepdim=True)
    agreement = agreement * inverse_rms(x, eps) * inverse_rms(keys, eps) * x.shape[-1] ** -0.5
    gate = torch.sigmoid(agreement.abs().clamp(min=1e-6).sqrt().copysign(agreement.detach()))
    return (x + gate.masked_fill(is_image[:, None, None] != 0, 0) * value).to(streams.dtype)
