import pytest
import torch

from rorqual.formats import Q8, Matrix, Storage
from rorqual.kernels import engram as twin
from rorqual.kernels.cuda import engram, launches
from rorqual.model.ngrams import hash_constants
from rorqual.weights.placement import host_table
from rorqual.weights.synthetic_spec import released_config


def empty_table(rows: int, width: int, reader: torch.device) -> Matrix:
    with torch.device("meta"):
        table = Matrix(Storage.FP8_ROW, rows, width)
    table.set_packed(host_table((rows, width), reader), host_table((rows, Q8.scale_bytes(width)), reader))
    return table


def check_hashes(device: torch.device, constants: tuple[torch.Tensor, ...]) -> None:
    tokens = 2051 if device.type == "cuda" else 37
    history = torch.randint(99_000, (200,), dtype=torch.int32)
    history[1::14], history[::2] = twin.IMAGE_CLASS, 2**31 - 1
    recent = 2 * torch.randint(100, (tokens, len(constants[0])), dtype=torch.int32) + 1
    recent[0], recent[1, :-1], recent[2, 0] = -1, -1, -1
    launches.clear()
    rows = engram.hash_ngrams(history.to(device), recent.to(device), tuple(c.to(device) for c in constants), 2)
    assert launches == {"hash_ngrams": 1}
    assert torch.equal(rows.cpu(), twin.hash_ngrams(history, recent, constants, 2))


def test_hashes_equal_the_twins_with_the_released_constants(tuned_device):
    torch.manual_seed(0)
    config = released_config()
    check_hashes(tuned_device, hash_constants(config, config.engram_layer_ids[-1]))


@pytest.mark.parametrize(("order", "heads"), [(2, 1), (4, 2), (7, 3)])
def test_hashes_equal_the_twins_at_any_order_and_size(tuned_device, order, heads):
    torch.manual_seed(order)
    moduli = torch.randint(2, 2**35, ((order - 1) * heads,))
    check_hashes(tuned_device, (torch.randint(2**62, (order,)), moduli, moduli.cumsum(0) - moduli))


@pytest.mark.parametrize(("width", "columns"), [(256, 24), (64, 6), (96, 1)])
def test_fetched_rows_equal_the_twins_for_every_code_and_scale(tuned_device, width, columns):
    torch.manual_seed(width)
    table = empty_table(1000, width, tuned_device)
    table.weight.random_(256), table.scale.random_(256)
    rows = torch.randint(1000, (515 if tuned_device.type == "cuda" else 11, columns))
    launches.clear()
    out = engram.fetch_rows(table, rows.to(tuned_device), torch.bfloat16)
    assert launches == {"fetch_rows": 1}
    torch.testing.assert_close(out.cpu(), twin.fetch_rows(table, rows, torch.bfloat16), rtol=0, atol=0, equal_nan=True)


def test_a_table_row_beyond_4_gib_is_fetched(tuned_device):
    torch.manual_seed(0)
    table, rows = empty_table(2**24 + 9, 256, tuned_device), torch.tensor([[2**24 + 8, 8, 2**23 + 8]])
    table.weight[rows], table.scale[rows] = Q8.encode(torch.randn(1, 3, 256))
    out = engram.fetch_rows(table, rows.to(tuned_device), torch.bfloat16)
    assert torch.equal(out.cpu(), twin.fetch_rows(table, rows, torch.bfloat16))


@pytest.mark.parametrize(("count", "width"), [(4, 5120), (4, 128), (3, 160), (1, 32)])
def test_gated_streams_equal_the_twins(tuned_device, count, width):
    torch.manual_seed(width)
    tokens = 131 if tuned_device.type == "cuda" else 5
    streams, memory = torch.randn(tokens, count, width).bfloat16(), torch.randn(tokens, count + 1, width).bfloat16()
    memory[0, :-1], memory[1, :-1] = 0, streams[1]
    gains, is_image = (1 + torch.randn(2, count, width) / 4).bfloat16(), (torch.arange(tokens) % 4 == 3).int()
    strided = torch.nn.functional.pad(streams, (8, 8), value=torch.nan).to(tuned_device)[..., 8:-8]
    launches.clear()
    others = memory.to(tuned_device), tuple(gains.to(tuned_device)), is_image.to(tuned_device)
    out = engram.gate_streams(strided, *others, 1e-20).cpu()
    assert launches == {"gate_streams": 1}
    # One bf16 step. Where a stream and its value cancel, what is left is the gate's error: the agreement has fp32 noise
    # of 1e-6, which the square root magnifies near zero.
    expected = twin.gate_streams(streams, memory, tuple(gains), is_image, 1e-20)
    torch.testing.assert_close(out, expected, rtol=2**-7, atol=2e-5)
    assert torch.equal(out[3], streams[3])


def test_no_tokens_launch_nothing_for_engram(tuned_device):
    ones = torch.ones(3, dtype=torch.int64, device=tuned_device)
    streams, gain = ones.new_empty(0, 4, 128, dtype=torch.bfloat16), ones.new_ones(4, 128, dtype=torch.bfloat16)
    recent = ones.new_empty(0, 2, dtype=torch.int32)
    launches.clear()
    rows = engram.hash_ngrams(ones.int(), recent, (ones[:2], ones, ones), 2)
    assert engram.fetch_rows(empty_table(8, 64, torch.device("cpu")), rows, torch.bfloat16).shape == (0, 192)
    assert engram.gate_streams(streams, streams.new_empty(0, 5, 128), (gain, gain), recent[:, 0], 1e-20).shape[0] == 0
    assert not launches
