"""The fused router and experts, against their twins."""

import pytest
import torch

pytest.importorskip("triton")

from passes import FP32, ROUNDING, assert_matches, both_passes, error, matrix, normal

from rorqual.kernels import experts as twin
from rorqual.kernels import routing as twin_routing
from rorqual.kernels.triton import experts, pairs, routing


def uneven_choices(tokens, count, k, device):
    """Low experts are far busier than high ones, and expert 1 gets no token."""
    scores = normal(tokens, count, seed=1, device=device) - torch.linspace(0, 4, count, device=device)
    scores[:, 1] = -100
    return scores.topk(k).indices.int()


def mixture(tokens, width, inner, count, k, limits, device, dtype):
    """The fused operation, its twin, and their inputs."""
    chosen, options = uneven_choices(tokens, count, k, device), {"device": device, "dtype": dtype}
    shapes = [(*stack, *shape) for stack in ([count], []) for shape in [(inner, width)] * 2 + [(width, inner)]]
    matrices = [normal(*shape, seed=seed, scale=shape[-1] ** -0.5, **options) for seed, shape in enumerate(shapes, 4)]

    def through(operation):
        def run(x, weights, *values):
            mlps = (
                twin.SwiGLU(*map(matrix, part), limit)
                for part, limit in zip((values[:3], values[3:]), limits, strict=True)
            )
            return operation(x, chosen, weights, *mlps).sum(1)

        return run

    inputs = normal(tokens, width, seed=2, **options), normal(tokens, k, seed=3, device=device).abs(), *matrices
    return through(experts.experts), through(twin.experts), inputs


@pytest.mark.parametrize("tokens", [1, 333])
def test_pairs_are_sorted_stably_into_whole_tiles(fused_device, monkeypatch, tokens):
    monkeypatch.setattr(pairs, "CHUNK_PAIRS", 256)
    chosen = uneven_choices(tokens, 5, 2, fused_device)
    order = pairs.sort_pairs(chosen, 5, 32)
    groups, starts = torch.nn.functional.pad(chosen + 1, (0, 1)).flatten(), order.starts.tolist()
    assert starts[0] == 0 and starts[-1] <= len(order.pairs)
    for group in range(6):
        members = (groups == group).nonzero()[:, 0].tolist()
        assert order.pairs[starts[group] : starts[group + 1]].tolist() == members + [-1] * (-len(members) % 32)
        assert (order.owners[starts[group] // 32 : starts[group + 1] // 32] == group).all()


@pytest.mark.parametrize(("programs", "limits"), [(1, (0.0, 1.0)), (60, (0.7, 0.0))], ids=["whole", "split"])
def test_experts_and_their_gradients_match_the_twin(fused_device, monkeypatch, programs, limits):
    monkeypatch.setattr(experts, "GRADIENT_PROGRAMS", programs)
    results = assert_matches(*mixture(35, 72, 80, 4, 2, limits, fused_device, torch.float32), FP32)
    assert not any(gradient[1].any() for gradient in results[3:6])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(4099, 256, 128, 16, 4), (2051, 2048, 1024, 16, 4), (300, 5120, 2304, 8, 6)],
    ids=["small", "large", "released widths"],
)
def test_bf16_experts_are_within_their_roundings(shape):
    # The longest path, to the gradient of x, has six roundings, and the SwiGLU magnifies two of them by up to a half.
    results = assert_matches(*mixture(*shape, (10.0, 10.0), torch.device("cuda"), torch.bfloat16), 4 * ROUNDING)
    assert not any(gradient[1].any() for gradient in results[3:6])


def router(operation, count, k, device, tokens):
    biases = tuple(normal(count, seed=seed, device=device, scale=0.1) for seed in (1, 2))
    is_image = (torch.arange(tokens, device=device) % 3 == 0).int()
    return lambda logits: operation(logits, biases, is_image, k, 1.5)


@pytest.mark.parametrize(("count", "k"), [(7, 1), (16, 4), (384, 6)])
def test_routes_and_their_gradients_match_the_twin(fused_device, count, k):
    logits = normal(13, count, seed=0, device=fused_device, scale=9.0)
    fused, plain = (router(module.route, count, k, fused_device, 13) for module in (routing, twin_routing))
    assert torch.equal(fused(logits)[0], plain(logits)[0])
    assert_matches(lambda x: fused(x)[1], lambda x: plain(x)[1], [logits], FP32)


def test_tied_experts_go_to_the_lower_index_and_a_nan_to_one_that_exists(fused_device):
    logits, zeros = torch.zeros(2, 16, device=fused_device), torch.zeros(16, device=fused_device)
    logits[0, [9, 5]], logits[1] = 1, torch.nan
    chosen, weights = routing.route(logits, (zeros, zeros), zeros[:2].int(), 4, 1.5)
    assert chosen.tolist() == [[5, 9, 0, 1], [0, 1, 2, 3]]
    assert weights[1].isnan().all()


def test_very_negative_logits_keep_their_weights_and_gradients(fused_device):
    logits = normal(6, 16, seed=0, device=fused_device)
    logits -= torch.tensor([10, 17, 20, 60, 150, 1000], device=fused_device)[:, None]
    fused, plain = (router(module.route, 16, 4, fused_device, 6) for module in (routing, twin_routing))
    actual = both_passes(lambda x: fused(x)[1], [logits])
    expected = both_passes(lambda x: plain(x)[1], [logits.double()])
    for found, wanted in zip(actual, expected, strict=True):
        assert found.isfinite().all()
        assert error(found[:5], wanted[:5]) < FP32  # In the last row even fp64 underflows.
