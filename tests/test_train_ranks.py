"""Training on several ranks is training on one: the same gradients, updates, curve and files, in divided memory."""

import dataclasses
import json
import os
import shutil
import signal
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from commands import rorqual
from forked_ranks import on_ranks
from rorqual.parallel.default_group import init_default_group
from rorqual.parallel.ranks import join
from rorqual.parallel.watch import RankError
from rorqual.train import initialise, logs
from rorqual.train.batch import Batch
from rorqual.train.data.tokenizer import fit_config
from rorqual.train.dealing import Deal
from rorqual.train.documents import Document
from rorqual.train.groups import PARTS
from rorqual.train.initialise import load_trainable, new_model, training_bytes, training_numerics
from rorqual.train.lending import Lent
from rorqual.train.recipe import Optimizing
from rorqual.train.recipe_files import load_recipe
from rorqual.train.stepper import new_masters
from rorqual.train.switches import Switches
from rorqual.train.team import ALONE, Team, is_divided, local
from rorqual.weights.schema import tensor_specs
from runs import checkpoints, files, micro_recipe, state, write_data

CPU = torch.device("cpu")
STEPS, STOP = 16, 12
EVERY_PATH = (
    ("contrastive", "steps = 1; pairs = 4"),
    ("captioning", "steps = 1; length = 64; sequences = 2"),
    ("decay", "steps = 1; batches = 4; recompute = true; replay = 0.5; rates = { vision = 1, indexers = 1 }"),
    ("extend", "steps = 1; length = 64; sequences = 2; recompute = true; rates = { indexers = 1 }"),
    ("quantise", "steps = 1"),
    ("tune", "steps = 1; sequences = 4; recompute = true; draft_anchors = 2; rates = { backbone = 1, drafter = 1 }"),
    ("distil", 'steps = 1; batches = 2; quantised = false; teacher_stage = "tune"'),
    ("draft", "steps = 1; sequences = 2; draft_anchors = 2"),
    ("calibrate", "sequences = 2; batches = 1; draft_anchors = 8"),
)
"""On three ranks, some get no pair, no row or no image. Of four experts, the last rank has none."""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def train(arguments, signals=None):
    """`signals` has, by step, the rank that gets SIGTERM after it."""
    add = logs.StageLog.add

    def add_and_signal(self, step, *rest):
        add(self, step, *rest)
        if signals and signals.get(step) == int(os.environ["RANK"]):
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs.StageLog, "add", add_and_signal)
        return rorqual("train", *arguments, "--device", "cpu", "--json")


def losses(run, kind="train"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.value for event in EventAccumulator(str(run / "logs")).Reload().Scalars(f"{kind}/loss")]


def numbers(report, place=""):
    items = report.items() if isinstance(report, dict) else enumerate(report) if isinstance(report, list) else None
    if items is None:
        return {place: report} if isinstance(report, float) and not place.endswith("seconds") else {}
    return {name: value for key, item in items for name, value in numbers(item, f"{place}/{key}").items()}


@pytest.mark.slow
def test_every_kind_of_stage_has_the_gradients_and_measures_of_one_rank(data, tmp_path):
    """The weights stand still, so nothing amplifies rounding, and the momenta are sums of every step's gradients."""
    recipe = micro_recipe(tmp_path / "r.toml", *EVERY_PATH)
    text = recipe.read_text().replace("n_routed_experts = 3", "n_routed_experts = 4")
    recipe.write_text(text + "[optimizer]\nlearning_rate = 1e-30\nclip = 0.05\n")
    command = "--data", data / "chat.jsonl", f"pictures={data / 'pictures.jsonl'}", "--config", recipe, "--out"
    one, (first, *others) = train([*command, tmp_path / "one"]), on_ranks(3, train, [*command, tmp_path / "three"])
    assert first.status == 0, first.err
    assert others == [(0, "", "")] * 2
    wanted, found = (numbers(json.loads(result.out)) for result in (one, first))
    for name, value in wanted.items():
        # fp32 sums in another order. A KL of 3e-3 is a difference of entropies near 2, and the skill a ratio of two.
        assert found[name] == pytest.approx(value, rel=1e-5, abs=3e-4 if name.endswith("skill") else 1e-6), name
    wanted, found = state(tmp_path / "one"), state(tmp_path / "three")
    assert wanted.keys() == found.keys()
    for name in (name for name in wanted if not name.startswith("variance.")):
        # A gradient that cancels out keeps the rounding of its terms, which are at most the clipped norm.
        assert (found[name] - wanted[name]).abs().max() <= 1e-4 * wanted[name].abs().max() + 1e-10, name
    assert files(tmp_path / "three" / "model").keys() == files(tmp_path / "one" / "model").keys()


@pytest.fixture(scope="module")
def learning(data):
    """The command for a run that learns, and where it has run on one rank."""
    recipe = micro_recipe(data / "learn.toml", ("pretrain", f"steps = {STEPS}; sequences = 2"))
    recipe.write_text(recipe.read_text().replace("log_steps = 2", "log_steps = 1"))
    command = "--data", data / "text.txt", "--config", recipe, "--out"
    assert train([*command, data / "one"]).status == 0
    return command, data / "one"


@pytest.fixture(scope="module")
def stopped(learning, tmp_path_factory):
    """That run on two ranks, of which the second was sent SIGTERM."""
    run = tmp_path_factory.mktemp("stopped")
    first, second = on_ranks(2, train, [*learning[0], run], {STOP: 1})
    assert first.status == 143 and f"Stopped after step {STOP}." in first.err and second == (0, "", "")
    return run


@pytest.mark.parametrize("size", [1, 3])
def test_two_ranks_follow_the_curve_of_one_and_resume_on_another_number(size, learning, stopped, tmp_path):
    run, arguments = shutil.copytree(stopped, tmp_path / "run"), ["--resume", "--out", tmp_path / "run"]
    result = train(arguments) if size == 1 else on_ranks(size, train, arguments)[0]
    assert result.status == 0 and f"after step {STOP}" in result.err
    wanted = losses(learning[1])
    # Rounding alone gives 5e-7. Once it tips a choice of expert or entry, the runs drift apart: 3e-5 here by the end.
    assert wanted[0] - wanted[-1] > 1 and losses(run) == pytest.approx(wanted, abs=1e-3)
    whole, resumed = state(learning[1]), state(run)
    for name in (name for name in whole if name.startswith("master.") and whole[name].dim() > 1):
        # One step moves a matrix by 9%, and the drift is up to 0.6%. Some vectors have a gradient of rounding alone.
        assert (resumed[name] - whole[name]).norm() <= 0.03 * whole[name].norm(), name


def held_bytes(*tensors):
    storages = (local(tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def assert_same_working_weights(divided, whole, team):
    for (name, ours), wanted in zip(divided.named_parameters(), whole.parameters(), strict=True):
        assert local(ours).equal(team.own(wanted) if is_divided(ours) else wanted), name


def divided_against_whole(config, tokenizer):
    """Returns the bytes of the working weights and of the fp32 state: divided, and then whole."""
    with join("cpu") as ranks, torch.no_grad():
        init_default_group(ranks)
        team, numerics = Team(ranks), training_numerics(CPU)
        initialise.WHOLE_VALUES = 5000  # So that tables and stacks of experts are drawn in pieces.
        models = [new_model(config, tokenizer, numerics, CPU, 0, each) for each in (team, ALONE)]
        assert_same_working_weights(*models, team)

        masters = [new_masters(model, Optimizing(), each) for model, each in zip(models, (team, ALONE), strict=True)]
        for each in masters:
            each.train(dict.fromkeys(PARTS, 1.0), rounded=True)
        generator, gradients = torch.Generator().manual_seed(0), ([], [])
        for ours, whole in zip(*(each._banks.values() for each in masters), strict=True):
            for name, (_, gradient, *_) in whole.states.items():
                gradient.random_(-2, 3, generator=generator)  # Their squares add up exactly.
                gradient[: len(gradient) // 4] /= 2048  # Sinkhorn drops these rows, but would not by one rank's mean.
                gradients[0].append(ours.states[name].gradient.copy_(team.own(gradient)))
                gradients[1].append(gradient)
        torch.testing.assert_close(*(each.step(0.01) for each in masters), rtol=1e-5, atol=0)
        ours, whole = (each.state_tensors() for each in masters)
        own = {name: team.own(whole[name]) if is_divided(ours[name]) else whole[name] for name in ours}
        # An update is about 2e-3, and Newton-Schulz may lose three of its seven digits.
        torch.testing.assert_close({name: local(ours[name]) for name in ours}, own, rtol=1e-5, atol=2e-6)

        masters[0].load_state_tensors(whole)  # The same masters must round to the same bits.
        assert_same_working_weights(*models, team)
        source = masters[1].source(tokenizer)
        with masters[0].lent(tokenizer) as lent:
            for name in tensor_specs(config) if team.leads else ():
                assert lent.read(name).equal(source.read(name)), name
        assert_same_working_weights(load_trainable(source, numerics, CPU, team), models[1], team)
        return [
            (held_bytes(*model.parameters()), held_bytes(*each._state_views().values(), *own))
            for model, each, own in zip(models, masters, gradients, strict=True)
        ]


def test_a_rank_holds_its_share_and_draws_updates_rounds_exports_and_loads_it_as_if_it_were_whole(learning):
    tokenizer = learning[1] / "tokenizer" / "tokenizer.json"
    config = dataclasses.replace(fit_config(load_recipe("tiny", "tiny").model, tokenizer), n_routed_experts=11)
    for (working, kept), (whole_working, whole_kept) in on_ranks(3, divided_against_whole, config, tokenizer):
        # The most that a rank has is 4 of 11 experts. The embeddings, vision and the like are whole.
        assert kept < 0.37 * whole_kept and working < 0.55 * whole_working
        assert 2 * working + kept < 1.01 * training_bytes(config, torch.float32, ranks=3)


@pytest.mark.parametrize(
    ("size", "batches", "sequences", "most"), [(2, 1, 8, 4), (4, 6, 2, 3), (8, 1, 3, 1), (3, 7, 1, 3)]
)
def test_each_row_is_dealt_once_and_no_rank_gets_more_than_it_must(size, batches, sequences, most):
    config, random = load_recipe("tiny", "tiny").model, np.random.default_rng(0)
    rows = [[Document(np.full(8, row + 1, np.int32), np.arange(8) > 0)] for row in range(batches * sequences)]
    step = [Batch.of(rows[first::batches], 8, config, Switches(), random) for first in range(batches)]
    hands, reports = [], 0
    for rank in range(size):
        team = Team(SimpleNamespace(rank=rank, size=size, sharing=size, backend="gloo"))
        parts, reporting = zip(*Deal.quickest(team, batches, sequences).rounds(step), strict=True)
        hands.append(torch.cat([part.ids[::8] for part in parts]).tolist())
        reports += sum(reporting)
    assert sorted(row for hand in hands for row in hand if row) == list(range(1, len(rows) + 1))
    assert (max(map(len, hands)), reports) == (most, batches)


def test_a_killed_rank_ends_the_run_at_once_and_the_checkpoint_stays(stopped, tmp_path, monkeypatch):
    run, add = shutil.copytree(stopped, tmp_path / "run"), logs.StageLog.add
    before = set(psutil.Process().children())

    def add_and_kill(self, *arguments):
        add(self, *arguments)
        (child,) = set(psutil.Process().children()) - before
        child.kill()

    monkeypatch.setattr(logs.StageLog, "add", add_and_kill)
    result = rorqual("train", "--resume", "--out", run, "--device", "cpu", "--ranks", 2)
    assert result.status == 2 and "Rank 1 has died" in result.err and "The same command goes on" in result.err
    assert set(psutil.Process().children()) <= before
    assert files(checkpoints(run)[-1]) == files(checkpoints(stopped)[-1])


def test_rows_that_arrive_as_a_rank_dies_are_not_written(monkeypatch):
    """NCCL, unlike gloo, returns from a collective that was aborted."""
    ranks = mock.Mock(rank=0, size=2, sharing=1, backend="nccl", **{"check.side_effect": RankError("Rank 1 has died")})
    monkeypatch.setattr(torch.distributed, "all_to_all_single", lambda *_: None)
    with pytest.raises(RankError):
        Lent(Team(ranks), "master.head", torch.ones(4, 3))[0:4]


@pytest.mark.gpu
def test_two_ranks_on_gpus_follow_the_curve_of_one(data, tmp_path):
    """With one card they share it, over gloo."""
    sets = data / "text.txt", data / "chat.jsonl", data / "pictures.jsonl"
    command = "train", "--data", *sets, "--preset", "tiny", "--steps", 60, "--out"
    device = "cuda" if torch.cuda.device_count() > 1 else "cuda:0"
    assert rorqual(*command, tmp_path / "one", "--device", "cuda").status == 0
    result = rorqual(*command, tmp_path / "two", "--device", device, "--ranks", 2)
    assert result.status == 0, result.err
    # The experts' kernels differ, and bf16 has under three digits.
    one, two = (losses(tmp_path / name, "validation_data") for name in ("one", "two"))  # Others vary by clock.
    assert len(one) == 8 and two == pytest.approx(one, rel=0.03)
