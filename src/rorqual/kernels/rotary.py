"""Rotary embedding. A step finds its angles once, and the kernels that store and attend rotate as they go."""

import functools
import math

import torch
from torch import Tensor

from rorqual.config import Config
from rorqual.formats.floats import widen


@functools.cache
def frequencies(config: Config, compressed: bool, device: torch.device) -> Tensor:
    """fp32 [rotary channels / 2]. Layers with main entries use another base, and YaRN at every length.

    They are always computed on the CPU: near a million positions, one bit of a frequency is 0.06 radians.
    """
    channels, yarn = config.qk_rope_head_dim, config.rope_scaling
    theta = config.compress_rope_theta if compressed else config.rope_theta
    pair = torch.arange(channels // 2, dtype=torch.float32, device="cpu")
    omega = 1 / theta ** (2 * pair / channels)
    if compressed:

        def pair_making(turns: float) -> float:
            context = yarn.original_max_position_embeddings
            return channels * math.log(context / (2 * math.pi * turns)) / (2 * math.log(theta))

        low = max(math.floor(pair_making(yarn.beta_fast)), 0)
        high = min(math.ceil(pair_making(yarn.beta_slow)), channels - 1)
        kept = 1 - ((pair - low) / max(high - low, 0.001)).clamp(0, 1)
        omega = omega / yarn.factor * (1 - kept) + omega * kept
    return omega.to(device)


def turns_at(positions: Tensor, omega: Tensor) -> Tensor:
    """The cosine and sine of each pair's angle, fp32 [tokens, pairs, 2]. The model was trained with fp32 angles."""
    angles = positions[:, None] * omega
    return torch.stack((angles.cos(), angles.sin()), -1)


def rotate(x: Tensor, turns: Tensor, *, back: bool = False) -> Tensor:
    """Turn neighbouring pairs among the last channels of `x`, [tokens, width] or [tokens, heads, width]."""
    cos, sin = (turns if x.dim() == 2 else turns[:, None]).unbind(-1)
    if back:
        sin = -sin
    first = x.shape[-1] - 2 * turns.shape[1]
    u, v = widen(x[..., first::2]), widen(x[..., first + 1 :: 2])
    turned = torch.stack((u * cos - v * sin, u * sin + v * cos), -1).flatten(-2)
    return torch.cat((x[..., :first], turned.to(x.dtype)), -1)
