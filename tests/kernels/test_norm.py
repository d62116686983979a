import pytest
import torch

from rorqual.kernels import norm as twin
from rorqual.kernels.cuda import launches
from rorqual.kernels.cuda.norm import norm

BF16_STEP = 2**-7  # Sums taken in another order can move a result across one rounding boundary.


@pytest.mark.parametrize("width", [32, 160, 512, 1280, 2592, 5120])
def test_norm_equals_its_twin_on_part_of_a_wider_product(tuned_device, width):
    torch.manual_seed(width)
    tokens = 1031 if tuned_device.type == "cuda" else 5
    x, gain = (
        (torch.randn(tokens, width) * torch.logspace(-8, 8, tokens)[:, None]).bfloat16(),
        torch.randn(width).bfloat16(),
    )
    x[1] = 0
    product = torch.nn.functional.pad(x, (32, 64), value=torch.nan).to(tuned_device)
    launches.clear()
    out = norm(product[:, 32:-64], gain.to(tuned_device), 1e-20).cpu()
    assert launches == {"rms_norm": 1}
    expected = twin.norm(x, gain, 1e-20)
    torch.testing.assert_close(out, expected, rtol=BF16_STEP, atol=0)
    assert (out != expected).float().mean() < 0.01, "a second rounding would change about a quarter of the values"


def test_no_tokens_launch_no_norm(tuned_device):
    gain = torch.ones(512, dtype=torch.bfloat16).to(tuned_device)
    launches.clear()
    assert norm(gain.new_empty(0, 512), gain, 1e-20).shape == (0, 512)
    assert not launches
