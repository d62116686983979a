"""`rorqual train` as a user meets it: whole runs of a micro model, stopped, killed, resumed and refused."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import rorqual as library
from checkpoints import GOLDEN_CHECKPOINT
from commands import rorqual
from rorqual.chat.tokenizer import Tokenizer
from rorqual.config import Config
from rorqual.train import logs, room
from rorqual.train.batch import Batch
from rorqual.train.documents import Document
from rorqual.train.initialise import new_model, training_numerics
from rorqual.train.masters import MasterWeights
from rorqual.train.run import Run
from rorqual.train.stepper import Stepper, take_weights
from rorqual.train.steps import packed_step
from rorqual.train.switches import Switches
from runs import checkpoints, files, micro_recipe, state, write_data

SAMPLE = Path(__file__).parent / "run_v1"
EVERY_KIND = (
    ("contrastive", "steps = 2"),
    ("captioning", "steps = 2; length = 64; sequences = 1"),
    ("pretrain", "steps = 3; batches = 2"),
    ("extend", "steps = 1; length = 96; sequences = 1; recompute = true"),
    ("tune", "steps = 1; draft_anchors = 4; rates = { backbone = 1, drafter = 1 }"),
    ("distil", 'steps = 3; teacher_stage = "pretrain"'),
    ("draft", "steps = 2; own_samples = true"),
    ("calibrate", "batches = 2"),
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def every_kind(data):
    recipe = micro_recipe(data / "every.toml", *EVERY_KIND, extra="checkpoint_seconds = 0")
    sets = data / "text.txt", data / "chat.jsonl", f"pictures={data / 'pictures.jsonl'}"
    return "train", "--data", *sets, "--config", recipe, "--device", "cpu"


@pytest.fixture(scope="module")
def finished(every_kind, tmp_path_factory):
    """An uninterrupted run's directory, and its report."""
    out = tmp_path_factory.mktemp("finished")
    result = rorqual(*every_kind, "--out", out, "--json")
    assert result.status == 0, result.err
    return out, json.loads(result.out)


@pytest.fixture
def short(data, tmp_path):
    """The command for four steps on a copy of the text."""
    recipe = micro_recipe(tmp_path / "short.toml", ("pretrain", "steps = 4"), extra="checkpoint_seconds = 0")
    text = shutil.copy(data / "text.txt", tmp_path)
    return "train", "--data", text, "--config", recipe, "--device", "cpu", "--out", tmp_path / "run"


def signal_after(monkeypatch, steps, number=signal.SIGINT):
    add = logs.StageLog.add

    def add_and_signal(self, step, *rest):
        add(self, step, *rest)
        if step in steps:
            signal.raise_signal(number)

    monkeypatch.setattr(logs.StageLog, "add", add_and_signal)


def assert_same_weights(run, other):
    assert files(run / "model") == files(other / "model")
    torch.testing.assert_close(state(run), state(other), rtol=0, atol=0)


def test_every_kind_of_stage_runs_and_the_run_is_a_model(finished):
    out, report = finished
    assert [stage["name"] for stage in report["stages"]] == [name for name, _ in EVERY_KIND]
    stages = {stage["name"]: stage for stage in report["stages"]}
    assert {"loss", "indexer_recall"} <= stages["pretrain"]["validation"]["pictures"].keys()
    assert stages["distil"]["training"]["loss"] > 0
    assert len(checkpoints(out)) == 2
    assert rorqual("generate", "--model", out, "--device", "cpu", "--max-tokens", 2, "Hello").status == 0
    temperatures = library.load_model(out, device="cpu").mtp.temperatures
    assert list(temperatures) == stages["calibrate"]["calibration"]["temperatures"]


@torch.no_grad()
def test_the_engine_gives_the_export_the_logprobs_of_the_quantisation_aware_pass(finished, data):
    run, cpu, switches = Run(finished[0]), torch.device("cpu"), Switches(quantised=True, pool=True)
    config = Config.from_dict(run.record()["config"])
    model = new_model(config, run.tokenizer / "tokenizer.json", training_numerics(cpu), cpu, seed=1)
    masters = MasterWeights(model)
    take_weights(masters, state(run.directory))
    masters.train({}, rounded=True)
    # Long enough to pass the window, the top-k and the candidate pool.
    ids = [config.bos_token_id, *Tokenizer(run.model / "tokenizer.json").encode_plain((data / "text.txt").read_text())]
    document = Document(np.array(ids[:96], np.int32), np.arange(96) > 0)
    batch = Batch.of([[document]], 96, config, switches, np.random.default_rng(0))
    with library.Engine(run.directory, device="cpu", numerics="exact") as engine:
        served = torch.tensor(engine.generate(ids[:96], max_tokens=1, prompt_logprobs=True).prompt_logprobs[1:])

    def error(switches):
        logits = model.logits(model.run(batch.ids, packed_step(model, batch, switches)))
        return (logits.log_softmax(-1).gather(1, batch.targets[:, None])[:-1, 0] - served).abs().max()

    # A few fp32 roundings of values near 5. Without the rounding of caches the error is far larger.
    assert error(switches) < 1e-5 < error(Switches(pool=True)) / 10


def test_only_a_model_that_trained_with_yarn_is_served_with_it(finished):
    models = (library.load_model(finished[0] / name, device="cpu") for name in ("teachers/pretrain", "model"))
    assert [model.config.rope_scaling.factor for model in models] == [1, 32]


def test_the_logs_have_the_schedules_rates(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(finished[0] / "logs")).Reload()
    rates = {event.step: event.value for event in events.Scalars("train/rate")}
    # Steps 5 to 8 are two stages on one schedule, whose cosine runs from 2.5 steps into it to 3.5.
    assert [rates[step] for step in (6, 7, 8)] == pytest.approx([1e-2, 1e-2, 0.55e-2])
    assert events.Scalars("validation_pictures/loss")


def test_a_run_stopped_inside_every_stage_ends_with_the_same_bits(every_kind, finished, tmp_path, monkeypatch):
    stops = [1, 3, 6, 7, 10, 11, 13]
    signal_after(monkeypatch, stops, signal.SIGTERM)
    resume = "train", "--resume", "--device", "cpu"
    for stop, command in zip(stops, [every_kind, every_kind, *[resume] * 5], strict=True):
        result = rorqual(*command, "--out", tmp_path)
        assert (result.status, result.out) == (143, "") and f"Stopped after step {stop}." in result.err
    assert "Resuming the run" in rorqual(*resume, "--out", tmp_path).err
    assert_same_weights(tmp_path, finished[0])


@pytest.mark.parametrize(("number", "saved"), [(signal.SIGTERM, True), (signal.SIGINT, False)])
def test_only_ctrl_c_stops_at_once_when_it_is_repeated(number, saved, every_kind, tmp_path, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    for _ in range(2):
        signal_after(monkeypatch, [1], number)
    result = rorqual(*every_kind, "--out", tmp_path)
    assert (result.status, "Stopped after step 1." in result.err) == (128 + number, saved)


def test_a_stage_that_has_no_room_is_refused_before_the_first_step(every_kind, tmp_path, monkeypatch):
    monkeypatch.setattr(room, "training_bytes", lambda *_, **__: 1 << 30)
    monkeypatch.setattr(room, "free_memory", lambda _: (1 << 30) + 1000)
    result = rorqual(*every_kind, "--out", tmp_path / "run")
    assert result.status == 2 and "The stage distil needs" in result.err and "own_samples" in result.err
    assert not (tmp_path / "run/run.json").exists()


def test_a_killed_run_ends_with_the_same_bits(every_kind, finished, tmp_path):
    command = [sys.executable, "-m", "rorqual", *map(str, every_kind), "--out", str(tmp_path)]
    environment = os.environ | {"PYTHONPATH": str(Path(library.__file__).parents[1])}

    def writes_a_checkpoint():
        return (tmp_path / "model").exists() and (tmp_path / "checkpoints" / ".partial").exists()

    for moment in (tmp_path / "run.json").exists, writes_a_checkpoint:
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
            while not moment() and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert "Resuming the run" in rorqual(*every_kind, "--out", tmp_path).err
    assert_same_weights(tmp_path, finished[0])


def test_a_run_of_format_version_1_resumes(tmp_path):
    run = shutil.copytree(SAMPLE / "run", tmp_path / "run")
    result = rorqual("train", "--resume", "--out", run, "--data", SAMPLE / "text.txt", "--device", "cpu", "--json")
    assert "after step 30" in result.err
    # It had learnt its text, so the weights were read: a new model would score about 5.6.
    assert json.loads(result.out)["stages"][0]["training"]["loss"] < 3


def test_a_damaged_checkpoint_gives_way_to_the_one_before(short, tmp_path, monkeypatch):
    signal_after(monkeypatch, [3])
    assert rorqual(*short).status == 130
    assert "has no model yet" in rorqual("generate", "--model", tmp_path / "run", "Hello").err
    os.truncate(checkpoints(tmp_path / "run")[-1] / "state.safetensors", 100_000)
    monkeypatch.undo()
    result = rorqual(*short)
    assert result.status == 0 and "is damaged" in result.err and "after step 2" in result.err


def test_another_run_is_refused_and_nothing_changes(short, tmp_path, monkeypatch):
    signal_after(monkeypatch, [1])
    rorqual(*short)
    before = files(run := tmp_path / "run")

    def refused(message, *arguments):
        result = rorqual(*arguments)
        assert result.status == 2 and message in result.err and files(run) == before

    refused("seed was 0 and is now 1", *short, "--seed", 1)
    refused("--steps was not given and is now 9", *short, "--steps", 9)
    refused("its tokenizer differs", *short, "--tokenizer", GOLDEN_CHECKPOINT)
    other = micro_recipe(tmp_path / "other.toml", ("pretrain", "steps = 4; pool = true"))
    refused("stage.pretrain.pool was false and is now true", *short, "--config", other)
    with Run(run).locked():
        refused("Another trainer", *short)
    (tmp_path / "text.txt").write_text("The tide has turned.")
    refused("text.txt has changed", *short)
    (run / "run.json").write_text(json.dumps(json.loads(before["run.json"]) | {"version": 2}))
    before = files(run)
    refused("has version 2", *short)


def test_a_teacher_that_has_changed_is_refused(data, finished, tmp_path, monkeypatch):
    teacher = shutil.copytree(finished[0] / "model", tmp_path / "teacher")
    recipe = micro_recipe(tmp_path / "r.toml", ("tune", "steps = 2"), ("distil", "steps = 1"))
    arguments = "--data", data / "chat.jsonl", "--config", recipe, "--teacher", teacher, "--out", tmp_path / "run"
    signal_after(monkeypatch, [1])
    assert rorqual("train", *arguments, "--device", "cpu").status == 130
    shutil.copytree(finished[0] / "teachers" / "pretrain", teacher, dirs_exist_ok=True)
    result = rorqual("train", *arguments, "--device", "cpu")
    assert result.status == 2 and f"The teacher {teacher} has changed" in result.err
    shutil.copytree(finished[0] / "model", teacher, dirs_exist_ok=True)
    assert rorqual("train", *arguments, "--device", "cpu").status == 0


def test_what_training_leaves_out_is_said_once_and_names_its_set(data, tmp_path):
    recipe = micro_recipe(tmp_path / "r.toml", *((name, "steps = 1; length = 16") for name in ("pretrain", "decay")))
    arguments = "--data", f"chat={data / 'chat.jsonl'}", "--config", recipe, "--out", tmp_path / "run"
    notices = rorqual("train", *arguments, "--device", "cpu").err
    assert notices.count("cut short") == 1 and "of the set 'chat' are cut short" in notices
    assert "more are held out" in notices and "% of the set 'chat'. More --steps" in notices


def test_a_finished_run_and_a_strangers_directory_are_refused(every_kind, finished, data):
    for out, message in (finished[0], "has finished"), (data, "is no run"), (data / "text.txt", "not a directory"):
        before = files(out)
        result = rorqual(*every_kind, "--out", out)
        assert result.status == 2 and message in result.err and files(out) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "There is no data"),
        (["--resume"], "has no run to resume"),
        (["--data", "missing.txt"], "missing.txt"),
        (["--data", "bad.jsonl"], "bad.jsonl, line 1"),
        (["--data", "."], "--out is inside the data"),
        (["--data", "a.txt", "--preset", "tny"], "Did you mean tiny?"),
        (["--data", "a.txt", "--preset", "finetune"], "Give --from"),
        (["--data", "a.txt", "--preset", "tiny", "--config", "a.txt"], "not both"),
        (["--data", "a.txt", "--preset", "released"], "parameters needs"),
        (["--data", "a.txt", "--teacher", "synthetic:released"], "Use a smaller teacher"),
        (["--data", "a.txt", "--steps", "0"], "--steps must be a whole number"),
        (["--data", "a.txt", "--tokenizer", "run", "--teacher", GOLDEN_CHECKPOINT], "There is no tokenizer"),
    ],
)
def test_a_mistake_leaves_nothing_behind(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("The whale swims in the sea.")
    Path("bad.jsonl").write_text("{oops}\n")
    result = rorqual("train", "--out", "run", "--device", "cpu", *arguments)
    assert result.status == 2 and message in result.err
    assert not Path("run").exists()


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(short, tmp_path, monkeypatch):
    step, taken = Stepper.step, []

    def poisoned(self, batches, rate):
        taken.append(rate)
        if len(taken) == 3:
            batches[0].weights[0] = float("nan")
        return step(self, batches, rate)

    monkeypatch.setattr(Stepper, "step", poisoned)
    result = rorqual(*short)
    assert result.status == 2 and "diverged: loss is nan at step 3" in result.err
    assert checkpoints(tmp_path / "run")[-1].name.endswith("02")
    assert all(tensor.isfinite().all() for tensor in state(tmp_path / "run").values())


def test_a_full_disk_is_one_message_and_the_run_goes_on_later(short, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("rorqual.train.run.write_tensors", full)
    result = rorqual(*short)
    assert result.status == 2 and "No space left" in result.err
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    result = rorqual(*short)
    assert result.status == 0 and "TensorBoard is not installed" in result.err


def test_a_draft_stage_from_a_run_takes_its_masters_and_moves_only_the_drafter(finished, data, tmp_path):
    stages = ("captioning", ""), ("pretrain", "mix = { web = 1 }"), ("tune", ""), ("draft", "steps = 1")
    recipe = micro_recipe(tmp_path / "draft.toml", *stages)
    arguments = "--data", data / "text.txt", "--config", recipe, "--from", finished[0], "--out", tmp_path / "run"
    result = rorqual("train", *arguments, "--device", "cpu", "--json")
    assert list(json.loads(result.out)["skipped"]) == ["captioning", "pretrain", "tune"]
    assert "tune: its data has no conversations" in result.err and "--data web=PATH" in result.err
    before, after = state(finished[0]), state(tmp_path / "run")
    moved = {name for name in before if name.startswith(("master", "buffer")) and not before[name].equal(after[name])}
    assert moved and all(".mtp." in name for name in moved)
    assert not (tmp_path / "run" / "model" / "dspark_calibration.json").exists()


def test_few_steps_go_to_the_longest_stages_and_unusable_data_skips_a_stage_at_the_start(data, tmp_path):
    stages = ("pretrain", ""), ("decay", ""), ("tune", "length = 4")
    arguments = "--data", data / "chat.jsonl", "--config", micro_recipe(tmp_path / "r.toml", *stages), "--steps", 1
    report = json.loads(rorqual("train", *arguments, "--out", tmp_path / "run", "--device", "cpu", "--json").out)
    assert [(stage["name"], stage["steps"]) for stage in report["stages"]] == [("pretrain", 1)]
    assert "--steps" in report["skipped"]["decay"] and "no conversations" in report["skipped"]["tune"]


def test_the_vision_stages_teach_the_vision_transformer_alone(data, tmp_path):
    recipe = micro_recipe(tmp_path / "r.toml", ("contrastive", "steps = 20"), EVERY_KIND[1])
    arguments = "--data", data / "pictures.jsonl", "--config", recipe, "--out", tmp_path / "run"
    report = json.loads(rorqual("train", *arguments, "--device", "cpu", "--json").out)
    assert report["stages"][0]["validation"]["data"]["accuracy"] == 1
    before, after = state(tmp_path / "run", 0), state(tmp_path / "run")
    moved = {name for name in before if not before[name].equal(after[name])}
    assert moved == {name for name in before if name.startswith("master.vision.")}


def test_a_tuned_model_keeps_its_sampling_defaults(finished, short, tmp_path):
    start = shutil.copytree(finished[0] / "model", tmp_path / "start")
    (start / "generation_config.json").write_text('{"temperature": 0.6}')
    assert rorqual(*short, "--from", start, "--steps", 1).status == 0
    assert (tmp_path / "run" / "model" / "generation_config.json").read_text() == '{"temperature": 0.6}'


def test_any_checkpoint_can_be_tuned_and_can_teach(data, finished, tmp_path):
    (tmp_path / "r.toml").write_text(
        'extend = "finetune"\n[defaults]\nlength = 24\nsample_tokens = 2\n[run]\nheld_out = 0'
    )
    arguments = "--data", data / "text.txt", "--config", tmp_path / "r.toml", "--steps", 3, "--out", tmp_path / "run"
    command = "train", *arguments, "--from", GOLDEN_CHECKPOINT, "--device", "cpu", "--json"
    assert "has another tokenizer" in rorqual(*command, "--teacher", finished[0]).err
    report = json.loads(rorqual(*command, "--teacher", GOLDEN_CHECKPOINT).out)
    assert [stage["name"] for stage in report["stages"]] == ["tune", "distil", "draft"]
    tuned, golden = (library.load_model(path, device="cpu") for path in (tmp_path / "run", GOLDEN_CHECKPOINT))
    assert tuned.config == golden.config and not tuned.head.weight.equal(golden.head.weight)


@pytest.mark.gpu
def test_a_stopped_run_on_a_gpu_ends_with_the_same_bits(data, tmp_path, monkeypatch):
    sets = data / "text.txt", data / "chat.jsonl", data / "pictures.jsonl"
    command = "train", "--data", *sets, "--preset", "tiny", "--steps", 100, "--device", "cuda", "--out"
    assert rorqual(*command, tmp_path / "whole").status == 0
    signal_after(monkeypatch, [30, 92])
    assert [rorqual(*command, tmp_path / "stopped").status for _ in range(3)] == [130, 130, 0]
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")
