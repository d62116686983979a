"""Engram's fused lookup and gate, forwards and back, against autograd on their twins."""

import pytest
import torch
from passes import FP32, ROUNDING, error

from rorqual.formats import Matrix, Storage
from rorqual.kernels import engram as twin

fused = pytest.importorskip("rorqual.kernels.triton.engram")


def gate_operands(tokens, n, width, device, dtype):
    """The streams, memory, both gains and the output's gradient. The first token's agreement is below the clamp.

    The gate's slope has a pole where the agreement is zero, and no tolerance holds near it. So keys lean towards their
    streams or away from them, by a few standard deviations.
    """
    torch.manual_seed(0)
    streams, memory, d_out = torch.randn(tokens, 3 * n + 1, width).split([n, n + 1, n], 1)
    gains = 1 + torch.randn(2, n, width) / 4
    agreement = (streams * gains.prod(0) * memory[:, :n]).sum(-1, keepdim=True)
    memory[:, :n] += agreement.sign() * streams * width**-0.5
    memory[0, :n] = 0
    return [operand.to(device, dtype) for operand in (streams * 3, memory, *gains, d_out)]


def gate_passes(module, operands, dtype):
    *leaves, d_out = (operand.detach().to(dtype).requires_grad_() for operand in operands)
    is_image = (torch.arange(len(d_out), device=d_out.device) % 5 == 3).int()
    out = module.gate_streams(leaves[0], leaves[1], (leaves[2], leaves[3]), is_image, 1e-20)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out)]


def lookup_passes(module, table, rows, dtype):
    torch.manual_seed(1)
    out = module.fetch_rows(table, rows, dtype)
    return [out.detach(), *torch.autograd.grad(out, table.weight, torch.randn(out.shape).bfloat16().to(out))]


def float_table(rows, device, dtype):
    torch.manual_seed(0)
    table = Matrix(Storage.FP8_ROW, rows, 32)
    table.weight.data.normal_()
    return table.to(device, dtype)


def test_the_gate_matches(fused_device, monkeypatch):
    monkeypatch.setattr(fused, "BACKWARD_WARPS", 4)  # Each program takes several turns.
    operands = gate_operands(11, 3, 96, fused_device, torch.float32)
    actual, expected = gate_passes(fused, operands, torch.float32), gate_passes(twin, operands, torch.float64)
    assert all(found < FP32 for found in map(error, actual, expected))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width"), [(4999, 256), (1031, 2048), (301, 5120)])
def test_the_bf16_gate_is_accurate_and_repeats(tokens, width):
    operands = gate_operands(tokens, 4, width, "cuda", torch.bfloat16)
    actual, again = (gate_passes(fused, operands, torch.bfloat16) for _ in range(2))
    assert all(map(torch.equal, actual, again))
    expected = gate_passes(twin, operands, torch.float64)
    assert all(found < ROUNDING for found in map(error, actual, expected))  # Each is rounded once.


@pytest.mark.parametrize("height", [7, 5000])
def test_a_lookup_matches(fused_device, height):
    table, rows = float_table(height, fused_device, torch.float32), torch.randint(7, (9, 6)).to(fused_device)
    actual, expected = (lookup_passes(module, table, rows, torch.float32) for module in (fused, twin))
    assert torch.equal(actual[0], expected[0])
    assert error(actual[1], expected[1]) < 1e-6  # The same few terms in another order.


def test_a_packed_table_is_read_as_the_twin_reads_it():
    torch.manual_seed(0)
    table, rows = Matrix(Storage.FP8_ROW, 7, 32), torch.randint(7, (9, 6))
    table.set_packed(torch.randint(127, (7, 32)).byte(), torch.randint(120, 130, (7, 1)).byte())
    assert torch.equal(fused.fetch_rows(table, rows, torch.bfloat16), twin.fetch_rows(table, rows, torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("height", [50, 100_000])
def test_the_gradient_of_a_lookup_is_summed_in_fp32_and_repeats_in_a_graph(height):
    table, rows = float_table(height, "cuda", torch.bfloat16), torch.randint(50, (4096, 6)).cuda()
    d_out = torch.randn(4096, 6 * 32).to("cuda", torch.bfloat16)

    def gradient():
        return torch.autograd.grad(fused.fetch_rows(table, rows, torch.bfloat16), table.weight, d_out)[0]

    eager, graph = gradient(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gradient()
    graph.replay()
    assert torch.equal(eager, replayed)
    exact = torch.zeros_like(eager, dtype=torch.float64).index_add_(0, rows.flatten(), d_out.view(-1, 32).double())
    assert error(eager, exact) < ROUNDING  # One rounding, after some 500 terms.
