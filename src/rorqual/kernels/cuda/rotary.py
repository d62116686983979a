"""The rotation at each token's position. The twin is in `kernels/rotary.py`."""

import torch
from torch import Tensor

from rorqual.kernels.cuda.launch import kernel
from rorqual.kernels.cuda.rows import ceil_div, plain_integers

THREADS = 128


def turns_at(positions: Tensor, omega: Tensor) -> Tensor:
    assert plain_integers(positions) and omega.dtype == torch.float32 and omega.is_contiguous()
    turns, size = omega.new_empty(len(positions), len(omega), 2), len(positions) * len(omega)
    launch = kernel("rotary", "turns_at", THREADS=THREADS)
    launch(ceil_div(size, THREADS), THREADS, positions, omega, len(omega), size, turns)
    return turns
