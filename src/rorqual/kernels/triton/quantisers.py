"""The three quantisers of `formats/quantisers.py`, from floats to the same floats, bit for bit.

No code is ever made, so everything is fp32 and integer arithmetic.
"""

import triton
import triton.language as tl


@triton.jit
def _round(
    size: tl.tensor, LARGEST: tl.constexpr, FRACTION_BITS: tl.constexpr, LOWEST_EXPONENT: tl.constexpr
) -> tl.tensor:
    """The nearest magnitude of a small float type, saturating. Adding a large power of two drops the low bits."""
    size = tl.where(size > LARGEST, LARGEST, size)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 + LOWEST_EXPONENT)
    large = ((exponent + (23 - FRACTION_BITS)) << 23).to(tl.float32, bitcast=True)
    return (size + large) - large


@triton.jit
def _round_e4m3(size: tl.tensor) -> tl.tensor:
    return _round(size, 448.0, 3, -6)


@triton.jit
def _round_e2m1(size: tl.tensor) -> tl.tensor:
    return _round(size, 6.0, 1, 0)


@triton.jit
def _power_above(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """The smallest power of two that is at least `x`, and its exact inverse."""
    bits = (x.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    return bits.to(tl.float32, bitcast=True), (0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit
def quantise(x: tl.tensor, NAME: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Quantise and dequantise an fp32 tile [rows, lanes]."""
    sizes = tl.abs(x).reshape(x.shape[0], x.shape[1] // GROUP, GROUP)
    largest = tl.max(sizes, 2, keep_dims=True)
    if NAME == "Q8":
        scale, inverse = _power_above(tl.maximum(largest, 1e-4) * (1 / 448))
        sizes = _round_e4m3(sizes * inverse)
    elif NAME == "Q4i":
        scale, inverse = _power_above(tl.maximum(largest, 6 * 2.0**-126) * (1 / 6))
        sizes = _round_e2m1(sizes * inverse)
    else:
        tl.static_assert(NAME == "Q4m")
        scale = _round_e4m3(tl.div_rn(tl.maximum(largest, 6 * 2.0**-9), tl.full(largest.shape, 6, tl.float32)))
        sizes = _round_e2m1(tl.div_rn(sizes, tl.broadcast_to(scale, sizes.shape)))
    sizes = (sizes * scale).reshape(x.shape)
    return tl.where(x < 0, -sizes, sizes)
