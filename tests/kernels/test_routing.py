import pytest
import torch

from rorqual.kernels import routing as twin
from rorqual.kernels.cuda import launches
from rorqual.kernels.cuda.routing import route


def tuned_route(device, logits, biases, is_image, k):
    strided = torch.nn.functional.pad(logits, (1, 2), value=torch.inf).to(device)[:, 1:-2]
    launches.clear()
    chosen, weights = route(strided, tuple(biases.to(device)), is_image.to(device), k, 1.5)
    assert launches["route"] == bool(len(logits))
    return chosen.cpu(), weights.cpu()


@pytest.mark.parametrize(("experts", "k"), [(384, 6), (64, 6), (128, 3), (12, 3), (5, 1), (1, 1), (161, 40), (7, 7)])
def test_route_equals_its_twin(tuned_device, experts, k):
    torch.manual_seed(experts)
    tokens = 2051 if tuned_device.type == "cuda" else 9
    # With few distinct logits and biases, sums are either tied or much further apart than the error of softplus.
    logits = torch.tensor([-30, -2.5, -1, 0, 1, 2, 4.5, 19.5, 27])[torch.randint(9, (tokens, experts))]
    logits[0], logits[1] = -200, logits[1].clamp(max=-1)
    biases, is_image = torch.randint(-4, 2, (2, experts)) * 0.3, torch.randint(2, (tokens,), dtype=torch.int32)
    chosen, weights = tuned_route(tuned_device, logits, biases, is_image, k)
    expected_chosen, expected_weights = twin.route(logits, tuple(biases), is_image, k, 1.5)
    assert torch.equal(chosen, expected_chosen)
    # A few fp32 steps, for exp, log1p and the order of the sum.
    torch.testing.assert_close(weights, expected_weights, rtol=2e-6, atol=0)


def test_a_token_of_nans_still_gets_distinct_real_experts(tuned_device):
    logits = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])[:, None].expand(-1, 384)
    chosen, _ = tuned_route(tuned_device, logits, torch.zeros(2, 384), torch.zeros(4, dtype=torch.int32), 6)
    assert chosen.tolist() == [list(range(6))] * 4


def test_no_tokens_launch_no_routing(tuned_device):
    no_tokens = torch.empty(0, dtype=torch.int32)
    chosen, weights = tuned_route(tuned_device, torch.empty(0, 384), torch.zeros(2, 384), no_tokens, 6)
    assert chosen.shape == weights.shape == (0, 6)
