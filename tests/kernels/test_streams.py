"""The tuned mHC against its twin."""

import dataclasses

import pytest
import torch

from operands import BF16_STEP, error, normal
from rorqual.kernels import streams as twin
from rorqual.kernels.cuda import launches, streams
from rorqual.weights.synthetic_spec import released_config


@pytest.mark.parametrize(("count", "width", "terms"), [(4, 5120, 7), (4, 5120, 1), (3, 96, 2), (2, 8224, 1)])
def test_writing_and_reading_the_streams_match(tuned_device, count, width, terms):
    torch.manual_seed(0)
    config, mixes = dataclasses.replace(released_config(), hc_mult=count), count * (count + 2)
    fn, scale, base = (torch.randn(*shape, device=tuned_device) for shape in [(mixes, count * width), (3,), (mixes,)])
    connection, gain = twin.Connection(fn * (count * width) ** -0.5, scale, base), normal(width, device=tuned_device)
    for tokens in [1, 2, 19] + [300] * (tuned_device.type == "cuda" or width < 100):
        old, output = (
            normal(tokens, count, width, device=tuned_device),
            normal(tokens, terms, width, device=tuned_device),
        )
        expected = twin.write_streams(old, output, connection, gain, config)
        launches.clear()
        new, weights, x = streams.write_streams(old, output, connection, gain, config)
        assert launches == ({"write_streams": 1} if tokens <= 2 else {"mix_coefficients": 1, "mix_streams": 1})
        # The projection keeps 16 bits of each weight. The roundings are the twin's, so only a few fall the other way.
        assert (weights - expected[1]).abs().max() < 2e-5
        assert error(new, expected[0]) < BF16_STEP / 2
        assert error(x, expected[2]) < BF16_STEP
        # Two kernels read as `read_streams` does, at any size. The single one sums the squares in its own order.
        *apart, exact = streams.write_streams(old, output, connection, gain, config, invariant=True)
        assert torch.equal(streams.read_streams(*apart, gain, config.rms_norm_eps), exact)
        read = streams.read_streams(new, weights, gain, config.rms_norm_eps)
        assert error(read, x) < BF16_STEP / 8 if tokens <= 2 else torch.equal(read, x)
        again, _, nothing = streams.write_streams(old, output, connection, None, config)
        assert torch.equal(again, new) and nothing is None
