"""Engram's hashes and gate."""

import numpy as np
from torch import Tensor

from rorqual.kernels.cpu.arrays import array, tensor
from rorqual.kernels.engram import IMAGE_CLASS


def hash_ngrams(history: Tensor, recent: Tensor, constants: tuple[Tensor, Tensor, Tensor], pad_class: int) -> Tensor:
    multipliers, primes, offsets = map(array, constants)
    rows = array(recent)[:, ::-1]
    classes = array(history)[rows]
    classes[np.logical_or.accumulate((rows < 0) | (classes == IMAGE_CLASS), 1)] = pad_class
    hashes = np.bitwise_xor.accumulate(classes * multipliers, 1)[:, 1:]
    return tensor(hashes.repeat(len(primes) // hashes.shape[1], 1) % primes + offsets)


def gate_streams(streams: Tensor, memory: Tensor, gains: tuple[Tensor, Tensor], is_image: Tensor, eps: float) -> Tensor:
    x, keys, value = array(streams), array(memory)[:, :-1], array(memory)[:, -1:]
    width = x.shape[2]
    agreement = np.einsum("tnc,tnc->tn", x * (array(gains[0]) * array(gains[1])), keys) * width**-0.5
    for each in x, keys:
        agreement /= np.sqrt(np.einsum("tnc,tnc->tn", each, each) / width + eps)
    gate = 0.5 + 0.5 * np.tanh(0.5 * np.copysign(np.sqrt(np.maximum(np.abs(agreement), 1e-6)), agreement))
    gate[array(is_image) != 0] = 0
    return tensor(x + gate[:, :, None] * value)
