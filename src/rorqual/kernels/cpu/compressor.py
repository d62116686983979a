"""Pooling a group of tokens."""

import numpy as np
import torch
from torch import Tensor

from rorqual.kernels.cpu.arrays import array, tensor


def pool_groups(projections: Tensor, members: Tensor, dtype: torch.dtype) -> Tensor:
    group, width = array(projections)[array(members)], projections.shape[1] // 2
    group[array(members) < 0] = 0
    values, gates = group[..., :width], group[..., width:]
    shares = np.exp(gates - gates.max(1, keepdims=True))
    return tensor((shares * values).sum(1) / shares.sum(1))
