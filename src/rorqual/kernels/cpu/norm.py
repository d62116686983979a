"""RMS normalisation."""

import math

import numpy as np
from torch import Tensor

from rorqual.kernels.cpu.arrays import Floats, array, tensor


def inverse_rms(x: Floats, eps: float) -> Floats | float:
    """[tokens, width] to [tokens, 1], or to a number for one token."""
    if len(x) == 1:
        return 1 / math.sqrt(float(x[0].dot(x[0])) / x.size + eps)
    result: Floats = 1 / np.sqrt(np.einsum("tc,tc->t", x, x)[:, None] / x.shape[1] + eps)
    return result


def normalised(x: Floats, gain: Tensor, eps: float) -> Floats:
    result = x * inverse_rms(x, eps)
    result *= array(gain)
    return result


def norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return tensor(normalised(array(x), gain, eps))
