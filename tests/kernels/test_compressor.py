import pytest
import torch

from rorqual.kernels import compressor as twin
from rorqual.kernels.cuda import launches
from rorqual.kernels.cuda.compressor import pool_groups


@pytest.mark.parametrize(("width", "ratio"), [(512, 2), (64, 2), (96, 3), (32, 13)])
def test_pool_groups_equals_its_twin(tuned_device, width, ratio):
    torch.manual_seed(ratio)
    tokens = 2051 if tuned_device.type == "cuda" else 7
    projections = torch.randn(2 * tokens, 2 * width)
    projections[1, width:] *= 200  # These gates overflow a softmax that does not subtract the largest.
    projections[::2] = torch.nan
    members = 2 * torch.randint(tokens, (tokens, ratio), dtype=torch.int32) + 1
    members[0, :-1], members[1], members[2, 0] = -1, -1, 1
    launches.clear()
    out = pool_groups(projections.to(tuned_device), members.to(tuned_device), torch.bfloat16)
    assert launches == {"pool_groups": 1}
    # One bf16 step, or the fp32 noise of terms of size 1 where they cancel.
    torch.testing.assert_close(out.cpu(), twin.pool_groups(projections, members, torch.bfloat16), rtol=2**-7, atol=1e-6)


def test_no_tokens_launch_no_pooling(tuned_device):
    members = torch.empty(0, 2, dtype=torch.int32, device=tuned_device)
    launches.clear()
    assert pool_groups(torch.empty(4, 1024, device=tuned_device), members, torch.bfloat16).shape == (0, 512)
    assert not launches
