"""Pooling a group of tokens into the latent of one main entry."""

import torch
from torch import Tensor


def pool_groups(projections: Tensor, members: Tensor, dtype: torch.dtype) -> Tensor:
    """For each token, the gated average [tokens, width] of the group that would end with it.

    A row of `projections`, fp32 [rows, 2 * width], is a token's values and then its gates; each channel has its own
    softmax. `members`, int32 [tokens, ratio], names the rows. A member of -1 counts as zeros.
    """
    group = projections[members.clamp(min=0)].masked_fill(members[..., None] < 0, 0)
    values, gates = group.chunk(2, -1)
    return (gates.softmax(1) * values).sum(1).to(dtype)
