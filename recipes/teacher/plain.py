"""The operations of a decoding step in plain PyTorch: the CPU path, and the specification of `fused`."""

import torch
import torch.nn.functional as F
from torch import Tensor

LANES = 1024


def add_norm(residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds `update` [slots, width] to the fp32 `residual` in place, and returns its RMSNorm in the weight's dtype."""
    residual += update
    return F.rms_norm(residual, weight.shape, weight.float(), eps).to(weight.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    """[slots, 2 * inner] -> [slots, inner]."""
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def attend(qkv: Tensor, cache: Tensor, positions: Tensor, rotary: Tensor) -> Tensor:
    """Rotates, stores each slot's key and value at its position, and attends up to there.

    qkv [slots, (heads + 2 * groups) * dim]; cache [2, slots, groups, capacity, dim]; positions [slots];
    rotary [capacity, 2, dim] holds cosines and signed sines. Returns [slots, heads * dim].
    """
    _, slots, groups, _, dim = cache.shape
    qk, v = qkv.view(slots, -1, dim).tensor_split([-groups], 1)
    cos, sin = rotary[positions].split(1, 1)
    q, k = (qk * cos + qk.roll(dim // 2, -1) * sin).to(qkv.dtype).tensor_split([-groups], 1)
    rows = torch.arange(slots, device=qkv.device)
    cache[0][rows, :, positions] = k
    cache[1][rows, :, positions] = v
    keys, values = cache[:, :, :, : int(positions.max()) + 1]
    live = torch.arange(keys.shape[2], device=qkv.device) <= positions[:, None, None, None]
    scores = q.unflatten(1, (groups, -1)) @ keys.mT * dim**-0.5
    return (scores.masked_fill(~live, -torch.inf).softmax(-1) @ values).flatten(1)


def noise_width(vocabulary: int) -> int:
    return LANES + -(-vocabulary // LANES)


def sample(logits: Tensor, temperature: Tensor, min_p: Tensor, noise: Tensor) -> Tensor:
    """Draws a token a slot from those that are, after tempering, at least `min_p` times as likely as the likeliest.

    logits [slots, vocabulary]; temperature, min_p [slots]; noise [slots, noise_width] is exponentially distributed.
    Tokens are dealt into lanes. One race picks a lane by its mass and another a token in it, which is exact and
    needs far fewer random numbers than a race between all tokens.
    """
    logits = logits.float()
    odds = ((logits - logits.amax(1, keepdim=True)) / temperature[:, None]).exp()
    odds = F.pad(odds * (odds >= min_p[:, None]), (0, -logits.shape[1] % LANES)).unflatten(1, (-1, LANES))
    lane = (odds.sum(1) / noise[:, :LANES]).argmax(1)
    row = (odds[torch.arange(len(lane), device=lane.device), :, lane] / noise[:, LANES:]).argmax(1)
    return row * LANES + lane
