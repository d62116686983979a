"""The fused mHC, forwards and back, against autograd on its twin."""

import pytest
import torch
from passes import ROUNDING, error
from torch.utils.checkpoint import checkpoint

from checkpoints import odd_config
from rorqual.kernels import streams as twin

fused = pytest.importorskip("rorqual.kernels.triton.streams")

FP32 = 2e-5
"""About 200 roundings, in the worst direction. Sinkhorn's rounds and their reversal make that many."""


def write_operands(tokens, n, width, terms, device, dtype=torch.float32):
    """The streams and terms are slices of one tensor. Streams differ in size, so that their RMS matters."""
    torch.manual_seed(0)
    mixes = n * (n + 2)
    streams, terms = (torch.randn(tokens, n + terms, width) * (0.5 + 3 * torch.rand(tokens, 1, 1))).split([n, terms], 1)
    operands = {
        "streams": streams.to(dtype),
        "terms": terms.to(dtype),
        "fn": torch.randn(mixes, n * width) * (n * width) ** -0.5,
        "scale": torch.tensor([0.7, -1.1, 1.6]),
        "base": torch.randn(mixes),
        "gain": (1 + torch.randn(width) / 4).to(dtype),
    }
    return {name: operand.to(device) for name, operand in operands.items()}


def read_operands(tokens, n, width, device, dtype=torch.float32):
    operands = write_operands(tokens, n, width, 1, device, dtype)
    return {"streams": operands["streams"], "weights": torch.rand(tokens, n).to(device), "gain": operands["gain"]}


def writer(module, config):
    def write(streams, terms, fn, scale, base, gain=None):
        results = module.write_streams(streams, terms, twin.Connection(fn, scale, base), gain, config)
        return {name: result for name, result in zip(("new", "read", "x"), results, strict=True) if result is not None}

    return write


def reader(module):
    return lambda streams, weights, gain: {"x": module.read_streams(streams, weights, gain, 1e-20)}


def both_passes(function, operands, used, dtype=None):
    """The results, and the operands' gradients from random ones, exact in bf16, for the results that are `used`."""
    leaves = {name: operand.detach().to(dtype or operand.dtype).requires_grad_() for name, operand in operands.items()}
    results = function(**leaves)
    torch.manual_seed(1)
    outputs = [results[name] for name in used]
    torch.autograd.backward(outputs, [torch.randn(*out.shape, 2).bfloat16().to(out)[..., 0] for out in outputs])
    gradients = {name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()}
    return {name: result.detach() for name, result in results.items()} | {f"d_{n}": g for n, g in gradients.items()}


def beyond(tolerance, actual, expected):
    """The tensors whose relative error is too large, or is NaN."""
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], expected[name]) for name in expected}
    return {name: found for name, found in errors.items() if not found < tolerance}


@pytest.fixture
def few_programs(monkeypatch):
    """Each program of a backward pass takes several turns, as it does with many tokens."""
    monkeypatch.setattr(fused, "BACKWARD_WARPS", 6)
    monkeypatch.setattr("rorqual.kernels.triton.stream_projection.BACKWARD_PROGRAMS", 3)


@pytest.mark.parametrize(
    ("tokens", "terms", "has_gain", "used"),
    [(37, 1, True, ["new", "x"]), (3, 2, True, ["x", "read"]), (1, 1, False, ["new", "read"]), (2, 1, True, ["new"])],
)
def test_a_write_matches_whichever_results_are_used(fused_device, few_programs, tokens, terms, has_gain, used):
    config, operands = odd_config(), write_operands(tokens, 3, 96, terms, fused_device)
    if not has_gain:
        del operands["gain"]
    expected = both_passes(writer(twin, config), operands, used, torch.float64)
    assert not beyond(FP32, both_passes(writer(fused, config), operands, used), expected)


@pytest.mark.parametrize(
    ("n", "width", "rounds", "eps"),
    [(4, 300, 20, 1e-6), (3, 33, 1, 0.0), (2, 64, 3, 0.1), (1, 8, 2, 0.1), (5, 8, 2, 0)],
)
def test_a_write_matches_at_other_sizes(fused_device, few_programs, n, width, rounds, eps):
    if fused_device.type != "cpu":
        pytest.skip("too many compilations for a GPU")
    config = odd_config(hc_mult=n, hc_sinkhorn_iters=rounds, hc_eps=eps)
    operands, used = write_operands(5, n, width, 1, fused_device), ["new", "read", "x"]
    expected = both_passes(writer(twin, config), operands, used, torch.float64)
    assert not beyond(FP32, both_passes(writer(fused, config), operands, used), expected)


def test_a_mixing_matrix_far_from_convergence_has_the_gradient_of_its_rounds(fused_device):
    config, operands = odd_config(), write_operands(5, 3, 96, 1, fused_device)
    operands["base"][6:] += 30 * torch.ones(3, 3, device=fused_device).triu().flatten()
    expected = both_passes(writer(twin, config), operands, ["new", "x"], torch.float64)
    assert not beyond(FP32, both_passes(writer(fused, config), operands, ["new", "x"]), expected)


def test_a_recomputed_write_gives_the_same_bits(fused_device):
    write, operands = writer(fused, odd_config()), write_operands(2, 3, 96, 1, fused_device)
    plain = both_passes(write, operands, ["new", "x"])

    def recomputed(**leaves):
        return checkpoint(write, *leaves.values(), use_reentrant=False)

    again = both_passes(recomputed, operands, ["new", "x"])
    assert all(torch.equal(plain[name], again[name]) for name in plain)


def test_no_tokens_give_zero_gradients(fused_device):
    passes = both_passes(writer(fused, odd_config()), write_operands(0, 3, 96, 1, fused_device), ["new", "x"])
    assert passes["x"].shape == (0, 96) and not any(tensor.any() for tensor in passes.values())


def test_a_read_matches(fused_device, few_programs):
    operands = read_operands(7, 3, 300, fused_device)
    expected = both_passes(reader(twin), operands, ["x"], torch.float64)
    assert not beyond(FP32, both_passes(reader(fused), operands, ["x"]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width"), [(4999, 256), (1031, 2048), (301, 5120)])
def test_a_bf16_write_is_accurate_and_repeats(tokens, width):
    config, used = odd_config(hc_mult=4, hc_sinkhorn_iters=20), ["new", "x"]
    operands = write_operands(tokens, 4, width, 1, "cuda", torch.bfloat16)
    expected = both_passes(writer(twin, config), operands, used, torch.float64)
    actual, again = (both_passes(writer(fused, config), operands, used) for _ in range(2))
    assert all(torch.equal(actual[name], again[name]) for name in actual)
    # No result passes through more than four roundings, which add up to 0.85 * sqrt(4) of the unit.
    assert not beyond(2 * ROUNDING, actual, expected)
    # The projection keeps 16 bits of each weight. With 8, this error would be near 4e-4. What remains is mostly
    # the tensor cores' truncation of the sum, by up to 2^-23 in each of at most 2,560 steps.
    assert not beyond(1e-4, {"read": actual["read"]}, {"read": expected["read"]})


@pytest.mark.gpu
def test_a_bf16_read_is_accurate_and_repeats():
    operands = read_operands(1031, 4, 2048, "cuda", torch.bfloat16)
    actual, again = (both_passes(reader(fused), operands, ["x"]) for _ in range(2))
    assert all(torch.equal(actual[name], again[name]) for name in actual)
    assert not beyond(2 * ROUNDING, actual, both_passes(reader(twin), operands, ["x"], torch.float64))  # Two roundings.
