"""The three small float types, as bytes. Encoders round to the nearest value, and ties go to the even code."""

import functools

import torch
from torch import Tensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0
E4M3_MAX = 448.0


def widen(x: Tensor) -> Tensor:
    """Return `x` in the precision of the work between two roundings: fp32, or fp64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def encode_e4m3(x: Tensor) -> Tensor:
    """fp32 [...] to uint8 [...], saturating."""
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def decode_e4m3(codes: Tensor) -> Tensor:
    """uint8 [...] to fp32 [...]."""
    return codes.view(torch.float8_e4m3fn).float()


def encode_e2m1(x: Tensor) -> Tensor:
    """fp32 [..., 2n] to uint8 [..., n], low nibble first, saturating. A value that rounds to zero keeps its sign."""
    size = x.abs().clamp(max=E2M1_MAX)
    # The magnitudes step by 0.5 up to 2, by 1 up to 4 and then by 2. Each stretch starts at an even code.
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    nibbles = code.to(torch.uint8) | (x.signbit().to(torch.uint8) << 3)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def decode_e2m1(codes: Tensor) -> Tensor:
    """uint8 [..., n] to fp32 [..., 2n]."""
    return torch.nn.functional.embedding(codes.int(), _e2m1_pairs(codes.device)).flatten(-2)


@functools.cache
def _e2m1_pairs(device: torch.device) -> Tensor:
    values = [*E2M1_MAGNITUDES, *(-size for size in E2M1_MAGNITUDES)]
    return torch.tensor([(low, high) for high in values for low in values], dtype=torch.float32, device=device)


def encode_e8m0(x: Tensor) -> Tensor:
    """Positive fp32 [...] to the uint8 code of the smallest power of two that is at least as large."""
    return ((x.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)


def decode_e8m0(codes: Tensor) -> Tensor:
    """uint8 [...] to fp32 [...]. Code 0 is 2^-127, which fp32 holds as a subnormal; code 255 is NaN."""
    bits = codes.int() << 23
    return torch.where((codes == 0) | (codes == 255), bits | 0x400000, bits).view(torch.float32)
