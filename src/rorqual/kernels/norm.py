"""RMS normalisation."""

import torch
from torch import Tensor

from rorqual.formats.floats import widen


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """[..., width] to [..., 1]."""
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """[tokens, width] to the same. The gain is applied before the one rounding."""
    wide = widen(x)
    return (wide * inverse_rms(wide, eps) * gain).to(x.dtype)
