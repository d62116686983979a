"""The plain operations, where the golden model is too small or too tidy to test them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import reference
import rorqual
from checkpoints import GOLDEN
from rorqual.cache.memory import Unpacked
from rorqual.cache.step import Run, Step
from rorqual.config import Config
from rorqual.formats import Matrix, Storage
from rorqual.kernels import attention, indexer, rotary
from rorqual.kernels.engram import fetch_rows
from rorqual.kernels.experts import SwiGLU, experts
from rorqual.kernels.routing import route
from rorqual.kernels.streams import Connection, coefficients
from rorqual.kernels.topk import block_scores, top_k
from rorqual.model import indexer as model_indexer
from rorqual.model.engram import NgramHasher
from stepping import Recorder, Stepper, golden_feed, golden_model, golden_values, largest_difference

RELEASED = Config.from_file(Path(rorqual.__file__).parent / "weights" / "released_config.json")
CPU = torch.device("cpu")
FREQUENCIES = {False: "rope.released.window_only_freqs", True: "rope.released.compressed_freqs"}


def test_sinkhorn_gives_the_golden_coefficients():
    units = golden_values("units")
    connection = Connection(torch.empty(0), units["sinkhorn.scale"], units["sinkhorn.base"])
    results = coefficients(units["sinkhorn.mixes"], connection, RELEASED)
    for actual, name in zip(results, ("pre", "post", "comb"), strict=True):
        assert largest_difference(actual, units[f"sinkhorn.{name}"]) <= 1e-6  # A few fp32 steps.


@pytest.mark.parametrize("compressed", [False, True])
def test_frequencies_are_the_golden_ones(compressed):
    expected = golden_values("units")[FREQUENCIES[compressed]]
    for omega in rotary.frequencies(RELEASED, compressed, CPU), reference.frequencies(RELEASED, compressed):
        np.testing.assert_allclose(np.asarray(omega), expected.numpy(), rtol=1e-6)  # A few fp32 steps.
    config = golden_model().config
    np.testing.assert_allclose(
        rotary.frequencies(config, compressed, CPU).numpy(), reference.frequencies(config, compressed), rtol=1e-6
    )


@pytest.mark.parametrize("ratio", [0, 1, 2])
def test_rotation_is_right_up_to_a_million_positions(ratio):
    positions, omega = [0, 5_000, 70_000, 1_048_575], golden_values("units")[FREQUENCIES[ratio > 0]].numpy()
    step = Step.of(
        Unpacked.of(RELEASED, 4, 1, torch.float32, CPU), [Run(slot, p, 1) for slot, p in enumerate(positions)]
    )
    x = torch.randn(4, 3, 512, generator=torch.Generator().manual_seed(0))
    turned = rotary.rotate(x, step.turns(ratio))
    expected = [reference.rotate(row.numpy(), reference.turns(p, omega)) for row, p in zip(x, positions, strict=True)]
    # Values of up to 4 in fp32. An fp64 angle would be off by 0.03 at the last position.
    assert largest_difference(turned, np.array(expected)) < 2e-6
    assert largest_difference(rotary.rotate(turned, step.turns(ratio), back=True), x) < 2e-6


def test_engram_rows_equal_the_released_example():
    example = json.loads((GOLDEN / "engram_released.json").read_text())["example"]
    ids, image = torch.tensor(example["input_ids"]), np.flatnonzero(example["is_image"])
    run = Run(0, 0, len(ids), image_spans=[range(image[0], image[-1] + 1)])
    step = Step.of(Unpacked.of(RELEASED, 1, len(ids), torch.float32, CPU), [run])
    rows = NgramHasher(RELEASED, golden_values("units")["engram.released.token_map"])(ids, step)
    assert torch.stack([rows[1], rows[14]], 1).tolist() == example["hash_ids"]


def test_an_engram_row_beyond_4_gib_is_read():
    """Memory that is never touched costs nothing."""
    count = 2**32 // 256 + 1000
    with torch.device("meta"):
        table = Matrix(Storage.FP8_ROW, count, 256)
    table.set_packed(torch.empty(count, 256, dtype=torch.uint8), torch.empty(count, 8, dtype=torch.uint8))
    rows = torch.tensor([[999, count - 1]])  # A 32-bit offset would confuse these two.
    table.weight[rows[0]] = 0x38  # 1.0
    table.scale[rows[0]] = torch.tensor([[127], [129]], dtype=torch.uint8)
    assert fetch_rows(table, rows, torch.float32).tolist() == [[1] * 256 + [4] * 256]


def test_the_last_of_384_experts_is_chosen_and_run():
    def swiglu(count):
        mlp = SwiGLU(*(Matrix(Storage.FP4, 32, 32, count) for _ in range(3)), limit=0)
        for matrix in mlp[:3]:
            matrix.weight.data.zero_().view(-1, 32, 32)[-1] = torch.eye(32)
        return mlp

    logits, bias = torch.zeros(1, 384), torch.zeros(384)
    logits[0, 383] = 1
    chosen, weights = route(logits, (bias, bias), torch.zeros(1, dtype=torch.int32), 6, 1.5)
    assert chosen.tolist() == [[383, 0, 1, 2, 3, 4]]
    terms = experts(torch.ones(1, 32), chosen, weights, swiglu(384), swiglu(None))[0, :, 0]
    assert (terms / terms[-1]).tolist() == pytest.approx([float(weights[0, 0]), 0, 0, 0, 0, 0, 1])


def test_an_expert_whose_score_underflows_leaves_the_gradient_finite():
    logits, bias = torch.tensor([[1.0, 0.0, -200.0]], requires_grad=True), torch.zeros(3)
    _, weights = route(logits, (bias, bias), torch.zeros(1, dtype=torch.int32), 2, 1.5)
    weights[0, 0].backward()
    assert logits.grad.sign().tolist() == [[1, -1, 0]]


def test_ties_go_to_the_lower_column_and_unseen_columns_are_never_chosen():
    scores = torch.tensor([[1, 2, 1, 1, torch.nan], [0, -0.0, 0, 0, 0], [-3, torch.inf, 9, 9, 9], [5, 5, 5, 5, 5]])
    count = torch.tensor([4, 5, 1, 0], dtype=torch.int32)
    assert top_k(scores, count, 2).tolist() == [[0, 1], [0, 1], [0, -1], [-1, -1]]
    assert top_k(scores, count, 6)[0].tolist() == [0, 1, 2, 3, -1, -1]


def test_the_newest_block_is_in_the_pool_even_when_it_is_full_and_the_worst():
    scores, count = torch.tensor([[1.0, 5, 7, 2, -1, -2, 9]] * 2), torch.tensor([6, 5], dtype=torch.int32)
    assert top_k(block_scores(scores, count, 2), (count + 1) // 2, 2).tolist() == [[1, 2], [1, 2]]


class ScoreCounter(Recorder):
    largest = 0

    def index_scores(self, *arguments):
        scores = super().index_scores(*arguments)
        self.largest = max(self.largest, scores.numel())
        return scores


def test_tiles_bound_the_scores_and_change_no_result(monkeypatch):
    feeds = [golden_feed("text"), golden_feed("image")]
    whole = Stepper(golden_model(), feeds, ScoreCounter())
    whole.finish()
    monkeypatch.setattr(model_indexer, "TILE_SCORES", 1000)
    monkeypatch.setattr(indexer, "TWIN_TILE_VALUES", 2100)
    monkeypatch.setattr(attention, "TWIN_TILE_VALUES", 20_000)
    tiled = Stepper(golden_model(), feeds, ScoreCounter())
    for logits, case in zip(tiled.finish(), ["text", "image"], strict=True):
        assert largest_difference(logits, golden_values("exact")[f"{case}.logits"]) <= 2e-4  # The golden tolerance.
    assert tiled.selections == whole.selections
    assert 0 < tiled.cache.ops.largest <= 1000 < whole.cache.ops.largest


class LargestTensor(TorchFunctionMode):
    """Counts the values of the largest float tensor that is made."""

    values = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.values = max(self.values, result.numel())
        return result


def test_scoring_a_long_context_never_unpacks_all_its_keys(monkeypatch):
    monkeypatch.setattr(indexer, "TWIN_TILE_VALUES", limit := 1 << 16)
    stepper = Stepper(golden_model(), [golden_feed("text")], context_tokens=16_000, pages=500)
    stepper.cache.pool.zero_()
    stepper.cache.map_pages(0, 0, range(500))
    with LargestTensor() as largest:
        stepper.model.run(torch.tensor([5, 6]), Step.of(stepper.cache, [Run(0, 15_998, 2)]))
    weights = stepper.model.layers[1].engram.wkv.weight.numel()
    assert 2 * 16_000 <= largest.values <= max(limit, weights) < 16_000 * 64
