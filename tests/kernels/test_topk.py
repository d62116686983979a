import pytest
import torch

from rorqual.kernels import topk as twin
from rorqual.kernels.cuda import launches, topk

MILLION = 1 << 20


def rows_of(kind: str, tokens: int, width: int) -> torch.Tensor:
    noise = torch.randn(tokens, width, generator=torch.Generator().manual_seed(width))
    ramp = torch.linspace(-3, 3, width)
    kinds = {
        "normal": lambda: noise,
        "negative": lambda: -noise.abs() - 1,
        "few values": lambda: noise.round(),
        "both zeros": lambda: torch.where(noise > 3, 1, noise * 0),
        "rising": lambda: ramp + noise / 100,
        "staircase": lambda: (ramp * 4).floor().expand(tokens, -1),
        "falling": lambda: noise / 100 - ramp,
        "every eighth": lambda: noise + 9 * (torch.arange(width) % 8 == 3),
        "infinite": lambda: torch.where(noise.abs() > 2.5, noise * torch.inf, noise),
        "minus infinity": lambda: torch.where(noise > 3, noise, -torch.inf),
        "subnormal": lambda: noise * 2.0**-131,
        "some NaNs": lambda: torch.where(noise > 3, torch.nan, noise),
        "all NaNs": lambda: noise * torch.nan,
    }
    return kinds[kind]().bfloat16()


def poisoned(scores: torch.Tensor, count: torch.Tensor, width: int = 0) -> torch.Tensor:
    """A strided copy, widened to `width`, with NaNs and huge values beyond each count."""
    tokens, filled = scores.shape
    width = max(width, filled)
    out = scores.new_full((tokens, width // 8 * 8 + 16), torch.nan)
    out[:, ::2] = 3e38
    visible = torch.arange(filled, device=scores.device) < count[:, None]
    out[:, :filled] = torch.where(visible, scores, out[:, :filled])
    return out[:, :width]


def check_top_k(device: torch.device, scores: torch.Tensor, counts: list[int], k: int, width: int = 0) -> None:
    count = torch.tensor(counts, dtype=torch.int32)
    launches.clear()
    picks = topk.top_k(poisoned(scores.to(device), count.to(device), width), count.to(device), k)
    assert launches["top_k"] == 1
    assert torch.equal(picks.cpu(), twin.top_k(scores, count, k))


@pytest.mark.parametrize(("k", "width"), [(1, 77), (6, 1), (6, 5), (6, 333), (6, 20_001), (512, 300), (5000, 9001)])
def test_top_k_equals_its_twin_at_odd_shapes(tuned_device, k, width):
    counts = [min(count, width) for count in (0, 1, k - 1, k, k + 1, width // 2, width - 1, width)]
    check_top_k(tuned_device, rows_of("few values", len(counts), width), counts, k)


@pytest.mark.parametrize("k", [512, 2048])
@pytest.mark.parametrize(
    "kind",
    [
        *("normal", "negative", "few values", "both zeros", "rising", "staircase", "falling", "every eighth"),
        *("infinite", "minus infinity", "subnormal", "some NaNs", "all NaNs"),
    ],
)
def test_top_k_is_exact_whatever_the_scores(tuned_device, kind, k):
    check_top_k(tuned_device, rows_of(kind, 3, 70_003), [70_003, 16_383, 4001], k)


def test_top_k_is_exact_where_its_method_changes(tuned_device):
    """Around the size of the list and the shortest cut row, and with last segments of 1, k - 1 and k columns."""
    for counts in ([4095, 4096, 4097, 16_384], [16_385, 16_384 + 511, 16_384 + 512, 24_576]):
        check_top_k(tuned_device, rows_of("rising", 4, 24_576), counts, 512)
        assert launches["top_k_segments"] == 1


def test_top_k_is_exact_in_the_longer_segments_of_many_rows(tuned_device, monkeypatch):
    monkeypatch.setattr(topk, "COLUMNS_A_TOKEN", 2504)
    check_top_k(tuned_device, rows_of("rising", 4, 30_100), [20_032, 20_033, 20_032 + 511, 30_100], 512)
    assert launches["top_k_segments"] == 1


@pytest.mark.parametrize("counts", [[MILLION], [65_536], [700, 0, 200_001]])
def test_top_k_follows_the_counts_at_the_width_of_a_graph(tuned_device, counts):
    check_top_k(tuned_device, rows_of("normal", len(counts), max(counts)), counts, 512, width=MILLION)
    assert launches["top_k_segments"] == 1


@pytest.mark.parametrize("kind", ["normal", "staircase"])
def test_top_k_gives_each_of_many_long_rows_one_block(tuned_device, kind):
    tokens = 300 if tuned_device.type == "cuda" else 9
    check_top_k(tuned_device, rows_of(kind, tokens, 36_000), [36_000 - 7 * row for row in range(tokens)], 512)
    assert not launches["top_k_segments"]


@pytest.mark.parametrize(("block", "width"), [(1, 9), (3, 100), (4, 37), (8, 5), (8, 70_003), (24, 1000)])
def test_block_scores_equal_their_twin_and_feed_top_k(tuned_device, block, width):
    counts = [min(count, width) for count in (0, 1, block, block + 1, width // 2, width)]
    scores, count = rows_of("normal", len(counts), width), torch.tensor(counts, dtype=torch.int32)
    blocks, expected = (count + block - 1) // block, twin.block_scores(scores, count, block)
    launches.clear()
    on_device = count.to(tuned_device)
    best = topk.block_scores(poisoned(scores.to(tuned_device), on_device), on_device, block)
    assert launches["block_scores"] == 1
    assert best.shape == expected.shape
    defined = torch.arange(best.shape[1]) < blocks[:, None]
    assert torch.equal(best.cpu()[defined], expected[defined])
    assert torch.equal(topk.top_k(best, blocks.to(tuned_device), 6).cpu(), twin.top_k(expected, blocks, 6))


def test_the_last_rows_of_scores_over_4_gib_are_reached(tuned_device):
    scores, count = rows_of("normal", 3, 20_000), torch.tensor([20_000, 9000, 19_999], dtype=torch.int32)
    spread = torch.empty_strided(scores.shape, (2**30 + 8, 1), dtype=scores.dtype, device=tuned_device).copy_(scores)
    assert torch.equal(topk.top_k(spread, count.to(tuned_device), 512).cpu(), twin.top_k(scores, count, 512))
    assert torch.equal(
        topk.block_scores(spread, count.to(tuned_device), 8)[2].cpu(), twin.block_scores(scores, count, 8)[2]
    )


def test_no_tokens_launch_no_selection(tuned_device):
    scores = torch.empty(0, MILLION, dtype=torch.bfloat16, device=tuned_device)
    count = torch.empty(0, dtype=torch.int32, device=tuned_device)
    launches.clear()
    assert topk.top_k(scores, count, 512).shape == (0, 512)
    assert topk.block_scores(scores, count, 8).shape == (0, MILLION // 8)
    assert not launches
