"""What goes where at the released shapes, and which experts keep their places."""

import collections
import math
import random

import numpy as np
import pytest
import torch

import rorqual
from rorqual.engine.plan import Limits, choose_plan
from rorqual.loading import Loader
from rorqual.offload.form import Form
from rorqual.offload.ranking import Popularity, Seats
from rorqual.offload.rates import Rates, cpu_shares
from rorqual.weights.numerics import CPU, TUNED
from rorqual.weights.source import open_source
from rorqual.weights.synthetic_spec import released_config

GIB, EXPERTS = 1 << 30, 40 * 384 + 3 * 128
H100 = Rates(copy=0.35e-3, compute=0.22e-3, each_token=0.05e-3, lag=0.3e-3)


def plan_for(gpu, ram, spec=None):
    source = open_source(spec or "synthetic:released")
    if spec is None:
        source.config, source.synthetic = released_config(), False
    loader = Loader(source, torch.device("cuda" if gpu else "cpu"), TUNED if gpu else CPU)
    loader, plan = choose_plan(loader, Limits(gpu_bytes=gpu * GIB, ram_bytes=int(ram * GIB), imagined=True), None)
    on_device = plan.weight_bytes + plan.scratch_bytes + plan.layout.total_bytes(loader.numerics.dtype)
    in_ram = plan.host_weight_bytes + plan.parking_bytes + (0 if gpu else on_device)
    assert in_ram <= ram * GIB and (not gpu or on_device <= gpu * GIB)
    return loader, plan.layout, (on_device / (gpu * GIB) if gpu else 1, in_ram / (ram * GIB))


@pytest.mark.parametrize(("gpu", "ram"), [(22, 30), (77, 120), (0, 60)])
def test_the_released_model_fills_both_budgets_and_keeps_a_long_context(gpu, ram):
    loader, layout, shares = plan_for(gpu, ram)
    assert min(shares) > 0.98 and layout.context_tokens >= 131072 and layout.step_tokens >= (20000 if gpu else 2048)
    assert loader.rows is not None and 0 < loader.experts.shelf_slots < EXPERTS and loader.drafter == bool(gpu)


def test_24_gibibytes_take_a_prompt_of_32k_in_one_step():
    assert plan_for(24, 120)[1].step_tokens == 32768


def test_experts_come_before_engrams_tables_in_ram():
    places = [
        (loader.experts.shelf_slots, loader.rows is None) for loader, _, _ in (plan_for(77, 340), plan_for(77, 540))
    ]
    assert places == [(EXPERTS, False), (EXPERTS, True)]
    resident, _, _ = plan_for(320, 64)
    assert resident.experts is None and resident.rows is not None


def test_what_cannot_be_offloaded_is_refused_with_a_remedy():
    with pytest.raises(rorqual.CapacityError, match=r"GPU memory.*can't be offloaded.*Raise gpu_memory"):
        plan_for(8, 120)
    with pytest.raises(rorqual.CapacityError, match=r"RAM even with its experts left on disk.*Raise ram"):
        plan_for(77, 0.5)
    with pytest.raises(rorqual.CapacityError, match=r"no files.*distinct=N"):
        plan_for(77, 120, "synthetic:released")
    assert plan_for(77, 120, "synthetic:released,distinct=128")[0].experts.shelf_slots == 40 * 128


def test_a_released_expert_takes_hardly_more_room_than_in_its_file():
    form = Form(released_config())
    assert sum(form.sizes) == form.tiled_bytes == 18_800_640 > 0.998 * form.ram_bytes


def test_misses_are_shared_so_that_the_bus_and_the_cpu_finish_together():
    assert H100.share({7: 1}, []) == ([], [7])
    assert H100.share({7: 1, 8: 1}, []) == ([], [7, 8])
    assert H100.share({7: 1, 8: 1, 9: 1, 10: 1}, []) == ([10], [7, 8, 9])
    assert H100._replace(lag=0).share({7: 1, 8: 1}, []) == ([8], [7])
    assert H100.share({7: 1, 8: 1}, [7]) == ([7], [8])
    assert H100.share({7: 20}, []) == ([7], [])
    assert cpu_shares(H100, 4).tolist()[:3] == [0, 1, 2] and cpu_shares(H100, 4)[4] == 3
    assert H100.after(0, 3 * H100.compute).share({7: 1}, []) == ([7], [])
    assert H100.after(20, 0).share({7: 20}, []) == ([], [7])
    assert H100.after(-3, 0).share({7: 1, 8: 1}, []) == ([8, 7], [])
    assert H100._replace(copy=math.inf).after(-3, 0).share({7: 1}, []) == ([], [7])
    rng = random.Random(0)
    for _ in range(200):
        tokens = {key: rng.randint(1, 9) for key in range(rng.randint(1, 12))}
        copied, computed = H100.share(tokens, [])
        cpu = sum(H100.compute + H100.each_token * (tokens[key] - 1) for key in computed)
        assert sorted(copied + computed) == list(tokens)
        assert abs(cpu - H100.lag - len(copied) * H100.copy) <= 0.62e-3 + 1e-9
        assert H100._replace(compute=math.inf).share(tokens, [])[1] == []
        assert H100._replace(copy=math.inf).share(tokens, [])[0] == []


def drifting(skew, swaps, recency, steps=700, layers=3):
    """Zipf's law over ranks, of which `swaps` pairs change places in a step. A use raises the odds for a while."""
    rng, odds = np.random.default_rng(0), -skew * np.log(np.arange(1, 385))
    ranks, boost = np.array([rng.permutation(384) for _ in range(layers)]), np.zeros((layers, 384))
    for _ in range(steps):
        for layer, *pair in rng.integers((layers, 384, 384), size=(rng.poisson(swaps * layers), 3)):
            ranks[layer, pair] = ranks[layer, pair[::-1]]
        chosen = np.argpartition(-(odds[ranks] + boost + rng.gumbel(size=boost.shape)), 6)[:, :6]
        boost *= 0.9
        np.put_along_axis(boost, chosen, recency, 1)
        yield chosen + 384 * np.arange(layers)[:, None]


def run_step(popularity, seats, chosen, tokens=1):
    popularity.begin_step(tokens)
    seats.begin_step()
    hits = 0
    for keys in chosen:
        popularity.note(collections.Counter(keys.tolist()))
        missed = [key for key in set(keys.tolist()) if seats.slot_of[key] < 0]
        hits += len(keys) - len(missed)
        for key in missed:
            if (slot := seats.claim(popularity.claim_of(key) - H100.toll / tokens, popularity.is_used)) is not None:
                seats.vacate(slot)
                seats.seat(key, slot)
    return hits


def tier(slots):
    popularity = Popularity(3 * 384)
    return popularity, Seats(3 * 384, slots, lambda: popularity.scores)


@pytest.mark.parametrize("share", [0.04, 0.2])
@pytest.mark.parametrize("trace", [(1, 0.2, 0), (1, 2, 0), (0.7, 0.5, 3)], ids=["slow", "fast", "bursts"])
def test_on_a_skewed_trace_that_drifts_the_hit_rate_is_no_worse_than_lrus(trace, share):
    slots = round(share * 3 * 384)
    ours, recent, hits = tier(slots), collections.OrderedDict(), collections.Counter()
    for chosen in drifting(*trace):
        hits["ours"] += run_step(*ours, chosen)
        for keys in chosen.tolist():
            hits["lru"] += sum(key in recent for key in keys)
            for key in keys:
                recent[key] = recent.pop(key, None)
            while len(recent) > slots:
                recent.popitem(last=False)
    assert hits["ours"] >= hits["lru"]


def test_the_score_of_an_unused_expert_ends_at_zero_and_not_among_the_subnormal_numbers():
    popularity = Popularity(2)
    popularity.begin_step(1)
    popularity.note({0: 1})
    for _ in range(4000):
        popularity.begin_step(1)
    assert popularity._rates[0, 0] == 0 < popularity.scores[0]


def test_a_prompt_that_uses_every_expert_pushes_none_out():
    popularity, seats = tier(100)
    run_step(popularity, seats, next(drifting(0, 0, 0)))
    everything = np.arange(3 * 384).reshape(3, 384).repeat(30, 1)
    run_step(popularity, seats, everything, tokens=1920)
    held = seats.key_in.copy()
    for _ in range(3):
        run_step(popularity, seats, everything, tokens=1920)
    assert held.min() >= 0 and (seats.key_in == held).all()
