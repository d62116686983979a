"""benchmarks/offload.py runs, and its traces give the hit rates that they are asked for."""

import dataclasses
import importlib
from pathlib import Path

import pytest

from engines import CHECKPOINT
from rorqual.api import engine
from rorqual.offload.placement import ExpertPlaces
from rorqual.planning import machine


@pytest.fixture
def run(monkeypatch):
    """A CPU's plan has no rack, so this gives one to each engine that has a budget."""

    def choose_plan(loader, limits, speculate, usual=engine.choose_plan):
        loader, plan = usual(
            loader, dataclasses.replace(limits, context_tokens=256, slots=2, ram_bytes=None), speculate
        )
        places = ExpertPlaces(512, 2, limits.ram_bytes, 4 * loader.source.config.num_hidden_layers)
        return dataclasses.replace(loader, experts=places if limits.ram_bytes else None), plan

    monkeypatch.setattr(engine, "choose_plan", choose_plan)
    monkeypatch.setattr(machine, "choose_plan", choose_plan)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    benchmark = importlib.import_module("offload")
    monkeypatch.setattr(benchmark, "plain_large", lambda *_: 1e9)
    flags = f"--model {CHECKPOINT} --resident {CHECKPOINT} --device cpu --steps 6 --prompt-tokens 40 --new-tokens 8"
    return lambda *more: list(benchmark.results(benchmark.parse([*more, *flags.split(), "--hit-rates", "0.8"])))


def test_decoding_hits_as_traced_and_the_short_turn_is_cached(run):
    _, _, traced, cold, beside, turn, _ = run("ram", "--ram", "1000")
    assert traced["hit_rate"] == pytest.approx(0.8, abs=0.1) and traced["in_a_step"]["read"] == 0
    assert (cold["cached"], beside["cached"], turn["cached"]) == (0, 40, 80)


def test_three_tiers_give_the_resident_logprobs(run):
    plan, errors, _, _, traced, cold, _ = run("disk", "--ram", "50")
    assert plan["plan"]["experts"]["disk"] > 0 and cold["read"] > 0
    assert errors["median_logprob_error"] < 0.05 and traced["in_a_step"]["missed"] > traced["in_a_step"]["read"] > 0
