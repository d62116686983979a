"""Comparing both passes of a fused operation with its twin's."""

import torch

from rorqual.formats import Matrix, Storage

FP32 = 1e-5
"""Sums of some hundreds of fp32 terms in another order, and exponentials that a GPU takes to about 1e-6."""
ROUNDING = 2.0**-9
"""Rounding to bf16 has a relative error of 0.85 of this in the root mean square. Independent ones add in squares."""


def normal(*shape, seed, device, dtype=torch.float32, scale=1.0):
    generator = torch.Generator(device).manual_seed(seed)
    return (torch.randn(shape, generator=generator, device=device) * scale).to(dtype)


def matrix(values):
    """A matrix whose weight is the very tensor given."""
    made = Matrix(Storage.BF16, 0, 0)
    del made.weight
    made.weight, (made.rows, made.columns) = values, values.shape[-2:]
    return made


def both_passes(function, inputs):
    """The result, then the gradient of each input. The result's own gradient is a slice of columns, exact in bf16."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    shape = (*out.shape[:-1], out.shape[-1] + 16) if out.dim() else (17,)
    given = normal(*shape, seed=99, device=out.device, dtype=torch.bfloat16).to(out.dtype)[..., 16:]
    return out.detach(), *torch.autograd.grad(out, inputs, given.view(out.shape))


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-300))


def assert_matches(fused, twin, inputs, tolerance):
    """The twin runs in fp32 on the same inputs. On a GPU, a second run must repeat every bit."""
    actual, expected = both_passes(fused, inputs), both_passes(twin, [x.float() for x in inputs])
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(found < tolerance for found in errors), errors
    if inputs[0].is_cuda:
        assert all(map(torch.equal, actual, both_passes(fused, inputs)))
    return actual
