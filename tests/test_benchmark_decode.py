"""benchmarks/forced_drafts.py and benchmarks/context.py do the work that they say they time."""

import importlib
import json
from pathlib import Path

import pytest

from engines import CHECKPOINT
from rorqual.weights.numerics import CPU, TUNED


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_forced_rounds_verify_a_block_and_emit_three_and_a_half_tokens(script, device):
    result = script("forced_drafts").measure(CHECKPOINT, device, context=8, rounds=10, repeats=1)
    # The end of the answer cuts the last round or two short.
    assert result["acceptance"] == "forced" and result["verified_per_round"] >= 4.4
    assert result["tokens_per_round"] == pytest.approx(3.5, abs=0.35)
    assert "accept_drafts" not in vars(CPU.ops) | vars(TUNED.ops), "other engines are left alone"


def test_a_growing_context_is_prefilled_once_and_plotted(script, tmp_path):
    results, figure, main = tmp_path / "context.json", tmp_path / "context.svg", script("context").main
    sizes = ["--shortest", "75", "--longest", "300", "--steps", "2"]
    main(["measure", str(results), "--model", str(CHECKPOINT), "--device", "cpu", *sizes])
    points = json.loads(results.read_text())["points"]
    assert [(point["context_tokens"], point["cached_tokens"]) for point in points] == [(68, 0), (143, 74), (293, 149)]
    assert points[2]["cache_bytes"] == 2 * points[0]["cache_bytes"] > 0
    pytest.importorskip("matplotlib")
    main(["plot", str(results), str(figure)])
    assert "Decode, one stream" in figure.read_text()
