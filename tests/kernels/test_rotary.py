import pytest
import torch

from rorqual.kernels import rotary as twin
from rorqual.kernels.cuda.rotary import turns_at


@pytest.mark.parametrize("pairs", [4, 32])
def test_the_turns_are_those_of_fp32_angles_up_to_a_million_positions(tuned_device, pairs):
    torch.manual_seed(pairs)
    positions, omega = torch.randint(1 << 20, (131,), dtype=torch.int32), torch.rand(pairs) ** 8
    positions[:3], omega[0] = torch.tensor([-1, 0, (1 << 20) - 1]), 1
    got = turns_at(positions.to(tuned_device), omega.to(tuned_device))
    # One bit of the largest angles is 0.06, and these are two bits of a result.
    torch.testing.assert_close(got.cpu(), twin.turns_at(positions, omega), rtol=0, atol=2**-22)
    assert turns_at(positions[:0].to(tuned_device), omega.to(tuned_device)).shape == (0, pairs, 2)
