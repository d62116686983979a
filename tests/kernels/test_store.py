import pytest
import torch
from safetensors.torch import load_file

from checkpoints import GOLDEN
from rorqual.formats import Q4I, Q4M, Q8, PackedRecords, Quantiser
from rorqual.kernels import rotary
from rorqual.kernels import store as twin
from rorqual.kernels.cuda import launches
from rorqual.kernels.cuda.store import store
from rorqual.weights.synthetic_spec import released_config

PER_PAGE = 16
POISON = 0xFF
each_quantiser = pytest.mark.parametrize("quantiser", [Q8, Q4I, Q4M], ids=lambda quantiser: quantiser.name)


def in_pages(quantiser: Quantiser, width: int, pool: torch.Tensor) -> PackedRecords:
    codes, scales = PER_PAGE * quantiser.code_bytes(width), PER_PAGE * quantiser.scale_bytes(width)
    planes = pool[:, :codes], pool[:, codes : codes + scales]
    return PackedRecords(quantiser, *(plane.unflatten(1, (PER_PAGE, -1)) for plane in planes))


def random_turns(tokens: int, channels: int) -> torch.Tensor:
    return rotary.turns_at(torch.randint(100_000, (tokens,)), torch.rand(channels // 2))


def check_store(device, quantiser, x, turns, gain=None, *, paged=True) -> None:
    """Every byte of the pool must equal the twin's, so the unwritten ones stay poisoned."""
    width, count = x.shape[-1], x.shape[:-1].numel()
    pages, row_bytes = count // PER_PAGE + 2, PackedRecords.row_bytes(quantiser, width)
    rows = torch.randperm(pages * PER_PAGE)[:count].int()
    rows[4::7] = -1
    shape, lay = (
        ((pages, PER_PAGE * row_bytes), in_pages) if paged else ((pages * PER_PAGE, row_bytes), PackedRecords.in_rows)
    )
    expected = torch.full(shape, POISON, dtype=torch.uint8)
    pool = expected.to(device, copy=True)
    twin.store(lay(quantiser, width, expected), rows, x, turns, gain, 1e-20)

    strided = torch.nn.functional.pad(x.flatten(1), (32, 8), value=torch.nan).to(device)[:, 32:-8].view(x.shape)
    launches.clear()
    gain = None if gain is None else gain.to(device)
    store(lay(quantiser, width, pool), rows.to(device), strided, turns.to(device), gain, 1e-20)
    assert launches == {"store": 1}
    assert torch.equal(pool.cpu(), expected)


@pytest.mark.parametrize(("quantiser", "name"), [(Q8, "fp8"), (Q4I, "fp4_index"), (Q4M, "fp4_main")])
def test_stored_bytes_equal_the_golden_ones(tuned_device, quantiser, name):
    units = load_file(GOLDEN / "units.safetensors")
    x, codes, scales = (units[f"{name}.{part}"] for part in ("input", "codes", "scale_bytes"))
    pool = torch.full((len(x), PackedRecords.row_bytes(quantiser, 64)), POISON, dtype=torch.uint8).to(tuned_device)
    records, rows = PackedRecords.in_rows(quantiser, 64, pool), torch.arange(len(x), dtype=torch.int32)
    store(records, rows.to(tuned_device), x.bfloat16().to(tuned_device), torch.empty(len(x), 0, 2, device=tuned_device))

    exact = (x.bfloat16() == x).view(scales.numel(), -1).all(1)
    assert exact.sum() >= 10
    for stored, golden in (records.codes, codes), (records.scales, scales):
        assert torch.equal(stored.cpu().reshape(len(exact), -1)[exact], golden.view(len(exact), -1)[exact])


@each_quantiser
def test_every_finite_bf16_is_quantised_like_the_twin(tuned_device, quantiser):
    """Each value is in a group of its neighbours, and in one that spans 16 binades, which brings every tie."""
    torch.manual_seed(0)
    sizes = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    spread = torch.cat((sizes, sizes[:128])).view(-1, 32, 64).mT.flatten()
    x = torch.cat((sizes, spread)).view(-1, 64)
    x = x * (torch.randint(2, x.shape) * 2 - 1)
    check_store(tuned_device, quantiser, x, torch.empty(len(x), 0, 2))


@pytest.mark.parametrize(
    ("quantiser", "shape", "channels", "normalised"),
    [
        (Q8, (512,), 64, True),
        (Q4M, (512,), 64, False),
        (Q4I, (128,), 64, True),
        (Q4I, (32, 128), 64, False),
        (Q8, (32,), 32, True),
        (Q8, (64,), 16, True),
        (Q4M, (96,), 8, True),
        (Q4I, (3, 352), 136, True),
    ],
)
def test_store_is_bit_equal_to_its_twin(tuned_device, quantiser, shape, channels, normalised):
    torch.manual_seed(channels)
    tokens = 1031 if tuned_device.type == "cuda" else 13
    # These squares add up exactly in any order, so the norm leaves no room for a difference either.
    x = (torch.randint(-127, 128, (tokens, *shape)) / 32).bfloat16()
    x[2] = 0
    gain = torch.randn(shape[-1]).bfloat16() if normalised else None
    check_store(tuned_device, quantiser, x, random_turns(tokens, channels), gain, paged=quantiser is not Q8)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("quantiser", [Q8, Q4M], ids=lambda quantiser: quantiser.name)
def test_vectors_are_rotated_rightly_at_far_positions(tuned_device, quantiser, compressed):
    torch.manual_seed(0)
    omega = rotary.frequencies(released_config(), compressed, torch.device("cpu"))
    turns = rotary.turns_at(torch.tensor([0, 5000, 70_000, 1_048_575], dtype=torch.int32), omega)
    check_store(tuned_device, quantiser, torch.randn(4, 512).bfloat16(), turns)


def test_a_record_in_the_last_page_of_a_pool_over_4_gib_is_written(tuned_device):
    torch.manual_seed(0)
    pool = torch.empty(4100, 1 << 20, dtype=torch.uint8, device=tuned_device)
    pool[-1] = POISON
    x, turns, rows = torch.randn(2, 512).bfloat16(), random_turns(2, 64), torch.tensor([0, PER_PAGE - 1]).int()
    expected = pool[-1:].to("cpu", copy=True)
    twin.store(in_pages(Q4M, 512, expected), rows, x, turns)
    store(in_pages(Q4M, 512, pool), *(part.to(tuned_device) for part in (rows + 4099 * PER_PAGE, x, turns)))
    assert torch.equal(pool[-1:].cpu(), expected)


def test_no_tokens_launch_no_store(tuned_device):
    pool = torch.empty(1, 8192, dtype=torch.uint8, device=tuned_device)
    x, turns = pool.new_empty(0, 512, dtype=torch.bfloat16), pool.new_empty(0, 32, 2, dtype=torch.float32)
    launches.clear()
    store(in_pages(Q4M, 512, pool), pool.new_empty(0, dtype=torch.int32), x, turns)
    assert not launches
