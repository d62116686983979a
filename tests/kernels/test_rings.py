import pytest
import torch

from rorqual.cache.step import Run, describe
from rorqual.kernels import rings as twin
from rorqual.kernels.cuda import launches, rings
from rorqual.kernels.rings import Ring, Tokens

RUNS = [Run(3, 0, 5), Run(0, 1_048_575, 1), Run(4, 7, 150), Run(1, 300, 9, decoder_from=298)]
PADDED_TO = 168


def tokens_on(device: torch.device | str, runs: list[Run] = RUNS, padded_to: int = PADDED_TO) -> Tokens:
    return Tokens(*torch.from_numpy(describe(runs, padded_to)).to(device))


@pytest.mark.parametrize(("length", "count"), [(136, 128), (136, 129), (10, 2), (12, 4), (9, 1)])
def test_look_back_equals_its_twin(tuned_device, length, count):
    ring = Ring(5, length)
    launches.clear()
    rows = rings.look_back(ring, tokens_on(tuned_device), count)
    assert launches == {"look_back": 1}
    assert torch.equal(rows.cpu(), twin.look_back(ring, tokens_on("cpu"), count))


@pytest.mark.parametrize(
    ("layers", "length", "width", "dtype"),
    [
        (23, 136, 528, torch.uint8),
        (3, 10, 1024, torch.float32),
        (5, 10, 1024, torch.float32),
        (1, 12, 1, torch.int32),
        (2, 3, 7, torch.uint8),
    ],
)
def test_keep_equals_its_twin_and_touches_nothing_else(tuned_device, layers, length, width, dtype):
    torch.manual_seed(width)
    ring, shape = Ring(5, length), (layers + 2, 5 * length + PADDED_TO, width * dtype.itemsize)
    expected = torch.randint(256, shape, dtype=torch.uint8)
    data = expected.to(tuned_device, copy=True)
    launches.clear()
    rings.keep(ring, tokens_on(tuned_device), data.view(dtype)[1:-1])
    assert launches.total() == 1
    twin.keep(ring, tokens_on("cpu"), expected[1:-1])
    assert torch.equal(data.cpu(), expected)


def test_keep_reaches_layers_beyond_4_gib(tuned_device):
    data = torch.empty(3, 2**22, 528, dtype=torch.uint8, device=tuned_device)
    data[:, :4], data[:, 4] = 0, torch.tensor([[1], [2], [3]])
    rings.keep(Ring(2, 2), tokens_on(tuned_device, [Run(1, 5, 1)], 1), data)
    assert data[:, :4, -1].tolist() == [[0, 0, 0, 1], [0, 0, 0, 2], [0, 0, 0, 3]]


def test_no_tokens_or_no_layers_launch_nothing(tuned_device):
    ring, tokens = Ring(5, 10), tokens_on(tuned_device)
    none, data = Tokens(*(field[:0] for field in tokens)), torch.empty(2, 300, 64, device=tuned_device)
    launches.clear()
    assert rings.look_back(ring, none, 4).shape == (0, 4)
    rings.keep(ring, none, data)
    rings.keep(ring, tokens, data[:0])
    assert not launches
