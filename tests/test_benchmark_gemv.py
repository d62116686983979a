"""benchmarks/tune_gemv.py, with made-up times in place of a GPU's."""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from rorqual.kernels.cuda import gemv
from rorqual.kernels.cuda.product import Shape
from rorqual.kernels.cuda.targets import HOPPER

SHARED = Shape(8, 5120, 1, 144, 144, True, 0, False, False, False)
SITES = [(Shape(8, 8192, 1, 320, 320, False, 0, False, False, False),), (SHARED, SHARED._replace(BITS=4, ACTIVE=6))]


@pytest.fixture
def search(monkeypatch, emulated_device):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    search = object.__new__(importlib.import_module("tune_gemv").Search)
    search.card, search.runner, search.compile = (132, HOPPER), SimpleNamespace(device=emulated_device), lambda *_: None
    search.best = {site: gemv.MEASURED[8, site[0].COLUMNS, site[0].GROUP_TILES] for site in SITES}
    return search


@pytest.mark.parametrize("site", SITES, ids=["wo_b", "gate and up"])
def test_every_setting_that_is_tried_can_be_launched(search, site):
    settings = search.shapes(site) + search.timings(site)
    assert len(settings) > 20
    for setting in settings:
        assert len({tuning.K_WARPS * tuning.ROW_WARPS for tuning in setting}) == 1
        for shape, tuning in zip(site, setting, strict=True):
            assert shape.across % tuning.K_WARPS == 0 and shape.across // tuning.K_WARPS >= tuning.DEPTH + tuning.AHEAD
            assert gemv.shared_bytes(shape, tuning, 1) <= HOPPER.shared_bytes


@pytest.mark.parametrize(("gain", "changes"), [(0.5, False), (2, True)])
def test_a_setting_wins_only_by_a_clear_gain(search, capsys, gain, changes):
    site = SITES[0]
    before, settings = search.best[site], search.timings(site)
    search.microseconds = lambda: 100 - gain * (search.best[site] == settings[0])
    search.improve(site, settings)
    assert search.best[site] == (settings[0] if changes else before) and settings[0] != before
    assert json.loads(capsys.readouterr().out)["before"] == 100
