"""The fused operations that take each token's row alone, against their twins."""

import pytest
import torch

pytest.importorskip("triton")

from passes import FP32, ROUNDING, assert_matches, both_passes, error, matrix, normal

from rorqual.formats import Q4I, Q4M, Q8, FloatRecords
from rorqual.kernels.rings import Ring, Tokens
from rorqual.kernels.rotary import turns_at
from rorqual.kernels.table import TrainingKernels as Twins
from rorqual.kernels.triton import cross_entropy, norm, store
from rorqual.kernels.triton.table import FusedKernels as Fused


@pytest.fixture
def dtype(fused_device):
    """What each device is trusted with: the interpreter does not round to bf16 as a GPU does."""
    return torch.bfloat16 if fused_device.type == "cuda" else torch.float32


def check(operation, inputs, roundings):
    """`operation` takes a set of kernels and the inputs. Its longest path has this many `roundings` in bf16."""
    tolerance = 1.5 * roundings**0.5 * ROUNDING if inputs[0].is_cuda else FP32
    return assert_matches(lambda *x: operation(Fused, *x), lambda *x: operation(Twins, *x), inputs, tolerance)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("rows", [[7], [64, 24]])
def test_products_match_the_twin(fused_device, dtype, rows, wide):
    inputs = [normal(size, 96, seed=size, device=fused_device, dtype=dtype) for size in (301, *rows)]
    out, *_ = check(lambda ops, x, *weights: ops.linear(x, *map(matrix, weights), wide=wide), inputs, 2)
    assert out.dtype == (torch.float32 if wide else dtype)
    if wide:
        assert error(out, inputs[0].double() @ torch.cat(inputs[1:]).double().T) < FP32


@pytest.mark.parametrize("groups", [1, 3])
def test_grouped_products_match_the_twin_and_are_contiguous(fused_device, dtype, groups):
    inputs = [
        normal(*shape, seed=len(shape), device=fused_device, dtype=dtype) for shape in ((301, groups, 128), (96, 128))
    ]
    out, d_x, _ = check(lambda ops, x, weight: ops.grouped_linear(x, matrix(weight)), inputs, 2)
    assert out.is_contiguous() and d_x.is_contiguous()


@pytest.mark.parametrize(("tokens", "width"), [(77, 96), (5, 5120)])
def test_the_norm_of_a_slice_matches_the_twin(fused_device, dtype, monkeypatch, tokens, width):
    monkeypatch.setattr(norm, "GAIN_PROGRAMS", 2)
    x = normal(tokens, width + 32, seed=0, device=fused_device, dtype=dtype)[:, 32:]
    check(lambda ops, *x: ops.norm(*x, 1e-3), [x, normal(width, seed=1, device=fused_device, dtype=dtype)], 1)


def places(count, tokens, rotary, device):
    """Shuffled rows, a quarter of them -1, and turns."""
    rows = torch.randperm(count, generator=torch.Generator().manual_seed(0)).int().to(device)
    omega = torch.linspace(1, 0.01, rotary // 2, device=device)
    return rows.masked_fill(rows % 4 == 1, -1), turns_at(torch.arange(tokens, device=device), omega)


def stored(ops, quantiser, rows, x, turns, gain=None):
    records = FloatRecords(quantiser, torch.zeros(len(rows), x.shape[-1], device=x.device))
    ops.store(records, rows, x, turns, gain, 1e-6)
    return records.values


@pytest.mark.parametrize("quantiser", [None, Q8, Q4I, Q4M], ids=lambda quantiser: getattr(quantiser, "name", "floats"))
def test_stored_values_have_the_bits_of_the_twin(fused_device, dtype, quantiser):
    tokens = 64 if fused_device.type == "cpu" else 4096
    x = normal(tokens, 3, 96, seed=0, device=fused_device)
    x[::2] = (x[::2] * 8).round() / 4  # Many of these lie halfway between two codes.
    x *= 2.0 ** (torch.arange(tokens * 3, device=fused_device) % 41 - 25).view(tokens, 3, 1)
    x[5], x[6] = 0, x[6] * 1e-30
    rows, turns = places(tokens * 3, tokens, 24, fused_device)
    with torch.no_grad():
        assert torch.equal(*(stored(ops, quantiser, rows, x.to(dtype), turns) for ops in (Fused, Twins)))


def test_stores_pass_gradients_straight_through_two_writes(fused_device, dtype, monkeypatch):
    monkeypatch.setattr(store, "GAIN_PROGRAMS", 2)
    options = {"device": fused_device, "dtype": dtype}
    inputs = [normal(70, 160, seed=0, **options)[:, 32:], normal(128, seed=1, **options)]
    inputs.append(normal(10, 3, 128, seed=2, **options))
    rows, turns = places(100, 70, 32, fused_device)

    def write(ops, x, gain, heads, quantiser=None):
        records = FloatRecords(quantiser, torch.zeros(100, 128, device=fused_device))
        ops.store(records, rows[:70], x, turns, gain, 1e-6)
        ops.store(records, rows[70:], heads, turns[:10])
        return records.values

    _, *gradients = check(write, inputs, 2)
    (out, *through), (expected, *_) = (
        both_passes(lambda *x, ops=ops: write(ops, *x, Q8), inputs) for ops in (Fused, Twins)
    )
    assert all(map(torch.equal, through, gradients))
    # The norm's sum has another order, and its last bit can take a value to the next code.
    assert (out != expected).float().mean() < 1e-3


def documents(lengths, device):
    position = torch.cat([torch.arange(length) for length in lengths] + [torch.full((2,), -1)]).int().to(device)
    zeros = torch.zeros_like(position)
    return Tokens(position, zeros, position.clamp(min=0), zeros, zeros, zeros)


def test_looking_back_finds_the_rows_of_the_twin(fused_device):
    tokens = documents([300, 1, 9], fused_device)
    later = tokens._replace(position=tokens.position + 7, slot=tokens.position % 2, floor=tokens.floor + 5)
    for ring, step in ((Ring(0, 5), tokens), (Ring(2, 6), later)):
        assert torch.equal(Fused.look_back(ring, step, 5), Twins.look_back(ring, step, 5))


@pytest.mark.parametrize(("ratio", "width"), [(2, 128), (3, 160)])
def test_pooled_groups_match_the_twin(fused_device, dtype, ratio, width):
    members = Twins.look_back(Ring(0, ratio), documents([11, 1, 2, 7], fused_device), ratio)
    projections = normal(len(members) + 3, 2 * width, seed=0, device=fused_device, scale=4.0)
    projections[3, width:] = 200  # The exponential of this gate overflows.
    out, _ = check(lambda ops, x: ops.pool_groups(x, members, dtype if ops is Fused else x.dtype), [projections], 1)
    assert out.dtype == dtype


@pytest.mark.parametrize("vocabulary", [301, 4096, 129_280])
def test_the_loss_and_its_gradients_match_the_twin(fused_device, dtype, monkeypatch, vocabulary):
    tokens, width = (3 if vocabulary > 4096 else 11, 16) if fused_device.type == "cpu" else (700, 256)
    monkeypatch.setattr(cross_entropy, "TILE_LOGITS", vocabulary * tokens * 2 // 3)
    options = {"device": fused_device, "dtype": dtype}
    inputs = [normal(tokens, width, seed=0, **options), normal(vocabulary, width, seed=1, scale=0.2, **options)]
    targets = (vocabulary - 1 + 97 * torch.arange(tokens, device=fused_device)) % vocabulary
    weights = normal(tokens, seed=2, device=fused_device).abs()
    weights[1] = 0

    def loss(ops, hidden, head):
        return ops.cross_entropy(hidden, matrix(head), targets, weights)

    out, *_ = check(loss, inputs, 3)
    assert error(out, loss(Twins, *(x.float() for x in inputs))) < FP32  # The logits are never rounded.
    with torch.no_grad():
        assert error(loss(Fused, *inputs), out) < FP32
