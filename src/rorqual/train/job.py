"""From the command's flags to a run that is ready to train: a new one, or the one that they describe, resumed.

All that can be refused is refused here, before the first step.
"""

import contextlib
import dataclasses
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rorqual.api.options import whole_number
from rorqual.chat.tokenizer import Tokenizer
from rorqual.config import Config
from rorqual.config.rules import show
from rorqual.errors import CapacityError, ModelError, TrainingError
from rorqual.train.data.corpus import Corpus, prepare_corpus
from rorqual.train.data.files import find_files
from rorqual.train.data.store import file_digest
from rorqual.train.data.tokenizer import fit_config, train_tokenizer
from rorqual.train.datasets import MOST_HELD_OUT_TOKENS, DataSet, name_paths
from rorqual.train.initialise import count_parameters, training_bytes, training_numerics
from rorqual.train.plan import Plan, plan_stages
from rorqual.train.recipe import Recipe
from rorqual.train.recipe_files import load_recipe, parse_recipe, preset_names
from rorqual.train.run import Run, Saved
from rorqual.train.tables import LARGEST, require_known
from rorqual.weights.checkpoint import GENERATION_CONFIG
from rorqual.weights.numerics import Numerics, choose_device
from rorqual.weights.placement import free_memory, gibibytes
from rorqual.weights.schema import tensor_specs
from rorqual.weights.source import RUN_FILE, Source, open_source
from rorqual.weights.tokenizer import TOKENIZER, find_tokenizer
from rorqual.weights.write import TOKENIZER_CONFIG

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    """The flags of `rorqual train`. `start` is `--from`."""

    out: str
    data: tuple[str, ...] = ()
    preset: str | None = None
    config: str | None = None
    start: str | None = None
    tokenizer: str | None = None
    teacher: str | None = None
    steps: int | None = None
    seed: int | None = None
    device: str | None = None
    resume: bool = False


class Start(NamedTuple):
    config: Config
    tokenizer_path: Path | None
    weights: Source | Saved


@dataclass(frozen=True)
class Setup:
    run: Run
    recipe: Recipe
    config: Config
    device: torch.device
    numerics: Numerics
    sets: dict[str, DataSet]
    plan: Plan
    teachers: dict[str, Source]
    """By stage, for those whose teacher is a checkpoint."""
    start: Start | None
    saved: Saved | None


@dataclass(frozen=True)
class _Request:
    """What makes two runs the same run, but for the data's content. run.json keeps it."""

    recipe: Recipe
    steps: int | None
    start: str | None
    teacher: str | None
    data: dict[str, list[str]]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"recipe": self.recipe.to_dict()}


class _Digests(NamedTuple):
    data: dict[str, str]
    """By set."""
    teachers: dict[str, str]
    """By stage."""


@contextlib.contextmanager
def opened(job: Job) -> Iterator[Setup]:
    """Holds the run's lock."""
    if not job.out:
        raise TrainingError("--out is empty. Give it a directory.")
    run, device = Run(Path(os.path.expanduser(job.out))), choose_device(job.device)
    record = run.record()
    request, numerics = _request(job, device, run, record), training_numerics(device)
    with contextlib.ExitStack() as stack:
        if record is None:
            yield _begin(job, request, run, device, numerics, stack)
        else:
            stack.enter_context(run.locked())
            yield _resume(job, request, run, device, numerics, record)


def _request(job: Job, device: torch.device, run: Run, record: Mapping[str, Any] | None) -> _Request:
    if job.preset is not None and job.config is not None:
        raise TrainingError('Give --preset or --config, not both. A recipe can build on a preset with extend = "NAME".')
    if job.preset is not None:
        require_known(job.preset, preset_names(), f"There is no preset {show(job.preset)}.")
    if not job.data and not (job.resume and record):
        where = f"{run.directory} has no run to resume, and there" if job.resume else "There"
        raise TrainingError(f"{where} is no data. Give --data a file or a directory.")
    default = "finetune" if job.start is not None else "small" if device.type == "cuda" else "tiny"
    place = job.preset or (None if job.config is None else Path(job.config))
    given: dict[str, Any] = {
        "steps": whole_number("--steps", job.steps, 1, LARGEST),
        "start": _absolute(job.start),
        "teacher": _absolute(job.teacher),
        "data": name_paths(job.data) or None,
    }
    earlier = _recorded(run, record)[0] if job.resume and record else None
    if earlier is not None:
        given = {name: getattr(earlier, name) if value is None else value for name, value in given.items()}
    recipe = earlier.recipe if earlier and place is None else load_recipe(place or default, default)
    seed = whole_number("--seed", job.seed, 0, LARGEST)
    recipe = dataclasses.replace(recipe, seed=(earlier.recipe if earlier else recipe).seed if seed is None else seed)
    if job.teacher is not None and not any(stage.kind == "distillation" for stage in recipe.stages):
        raise TrainingError('--teacher is given, but the recipe has no stage with kind = "distillation".')
    return _Request(recipe, **given)


def _begin(
    job: Job, request: _Request, run: Run, device: torch.device, numerics: Numerics, stack: contextlib.ExitStack
) -> Setup:
    recipe, start = request.recipe, _open_start(request.start)
    if (config := recipe.model if start is None else start.config) is None:
        raise TrainingError("The recipe has no [model]. Give --from a checkpoint, or use a preset such as tiny.")
    if start is not None and recipe.model is not None:
        log.warning("The model has the shapes of %s, not those of the recipe.", request.start)
    teachers = _open_teachers(request)
    _require_room(config, recipe, teachers, device, numerics)
    paths = [Path(path) for paths in request.data.values() for path in paths]
    find_files(paths)
    for path in paths:
        if run.directory.resolve().is_relative_to(path.resolve()):
            raise TrainingError(f"--out is inside the data {path}, so the run would read its own files. Move it out.")
    given = _given_tokenizer(job, start, teachers)
    if start is not None and not isinstance(start.weights, Saved):
        start.weights.open()
        config = start.weights.config  # Only its tensors may show that it has no drafter or vision.

    stack.enter_context(run.locked())
    with run.beginning():
        tokenizer = run.tokenizer / TOKENIZER
        if given is None:
            log.info("Training a tokenizer of up to %s entries.", f"{config.vocab_size:,}")
            train_tokenizer(paths, config.vocab_size, run.tokenizer)
        else:
            run.tokenizer.mkdir()
            shutil.copyfile(given, tokenizer)
            for name in (TOKENIZER_CONFIG,) if start is None else (TOKENIZER_CONFIG, GENERATION_CONFIG):
                if given.with_name(name).is_file():
                    shutil.copyfile(given.with_name(name), run.tokenizer / name)
        if start is None:
            config = fit_config(config, given or tokenizer)
            widest = max([config.vocab_size, *(teacher.config.vocab_size for teacher in teachers.values())])
            config = dataclasses.replace(config, vocab_size=widest)  # A teacher's may be padded further.
        _check_teachers(teachers, config, tokenizer)
        corpora = _prepare(request, run, config)
        sets, plan = _plan(request, config, corpora, teachers)
        _write_record(run, request, config, corpora, plan, _teacher_digests(teachers))
    return Setup(run, recipe, config, device, numerics, sets, plan, teachers, start, None)


def _resume(
    job: Job, request: _Request, run: Run, device: torch.device, numerics: Numerics, record: Mapping[str, Any]
) -> Setup:
    earlier, config, digests = _recorded(run, record)
    anew = f"For another run, give --out a new directory; --from {run.directory} starts from this one's weights."
    if (saved := run.latest()) is not None and saved.state.get("finished"):
        raise TrainingError(f"The run in {run.directory} has finished, and its model is in {run.model}. {anew}")
    remedy = f"To go on with it: rorqual train --resume --out {run.directory}. {anew}"
    if difference := _difference(_identity(earlier), _identity(request), ""):
        raise TrainingError(f"{run.directory} holds another run: {difference}. {remedy}")
    tokenizer = run.tokenizer / TOKENIZER
    if job.tokenizer is not None and file_digest(find_tokenizer(job.tokenizer)) != file_digest(tokenizer):
        raise TrainingError(f"{run.directory} holds another run: its tokenizer differs. {remedy}")
    teachers = _open_teachers(request)
    _require_room(config, request.recipe, teachers, device, numerics)
    _check_teachers(teachers, config, tokenizer)
    teacher_digests = _teacher_digests(teachers)
    for stage, digest in teacher_digests.items():
        if digests.teachers.get(stage, digest) != digest:
            raise TrainingError(
                f"The teacher {teachers[stage].name} has changed since the run in {run.directory} began. "
                f"Put the old one back to go on. {anew}"
            )

    prepared = set(run.data.glob("*"))
    corpora = _prepare(request, run, config)
    if changed := [name for name, corpus in corpora.items() if corpus.digest != digests.data.get(name)]:
        for folder in set(run.data.glob("*")) - prepared:
            shutil.rmtree(folder)
        listed = ", ".join(request.data[changed[0]])
        raise TrainingError(
            f"The data is not what the run in {run.directory} began with: {listed:.300} has changed. "
            f"Put the old data back to go on. {anew}"
        )
    sets, plan = _plan(request, config, corpora, teachers)
    _write_record(run, request, config, corpora, plan, teacher_digests)  # The data may have moved.
    log.info("Resuming the run in %s after step %s.", run.directory, f"{saved.state['step'] if saved else 0:,}")
    start = None if saved else _open_start(request.start)
    return Setup(run, request.recipe, config, device, numerics, sets, plan, teachers, start, saved)


def _prepare(request: _Request, run: Run, config: Config) -> dict[str, Corpus]:
    return {
        name: prepare_corpus([Path(path) for path in paths], run.tokenizer / TOKENIZER, config, run.data)
        for name, paths in request.data.items()
    }


def _plan(
    request: _Request, config: Config, corpora: Mapping[str, Corpus], teachers: Mapping[str, Source]
) -> tuple[dict[str, DataSet], Plan]:
    share = request.recipe.run.held_out
    sets = {name: DataSet(*corpus.split(share, MOST_HELD_OUT_TOKENS)) for name, corpus in corpora.items()}
    configs = {name: teacher.config for name, teacher in teachers.items()}
    return sets, plan_stages(request.recipe, config, sets, request.steps, configs)


def _write_record(
    run: Run, request: _Request, config: Config, corpora: Mapping[str, Corpus], plan: Plan, teachers: dict[str, str]
) -> None:
    digests = {"digests": {name: corpus.digest for name, corpus in corpora.items()}, "teacher_digests": teachers}
    steps = {planned.stage.name: planned.stage.steps for planned in plan.stages}
    run.write_record(request.to_dict() | digests | {"config": config.to_dict(), "planned_steps": steps})


def _recorded(run: Run, record: Mapping[str, Any]) -> tuple[_Request, Config, _Digests]:
    try:
        values: dict[str, Any] = {field.name: record[field.name] for field in dataclasses.fields(_Request)}
        values |= {"recipe": parse_recipe(record["recipe"]), "data": dict(record["data"])}
        digests = _Digests(dict(record["digests"]), dict(record.get("teacher_digests", {})))
        return _Request(**values), Config.from_dict(record["config"]), digests
    except (TrainingError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise TrainingError(f"{run.directory / RUN_FILE} is damaged ({error}). Restore it.") from None


def _identity(request: _Request) -> dict[str, Any]:
    """How often a run logs, validates and saves is no part of it."""
    recipe = request.recipe.to_dict()
    recipe["run"] = {"held_out": request.recipe.run.held_out}
    stages = {stage["name"]: stage for stage in recipe.pop("stage")}
    flags = {"--from": request.start, "--teacher": request.teacher, "--steps": request.steps}
    return {**flags, "the list of data sets": list(request.data), **recipe, "order": list(stages), "stage": stages}


def _difference(old: object, new: object, key: str) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_difference(old.get(name), new.get(name), f"{key}.{name}".lstrip(".")) for name in old | new)
        return next(filter(None, found), None)
    return None if old == new else f"{key} was {show(old)} and is now {show(new)}".replace("null", "not given")


def _absolute(model: str | None) -> str | None:
    """A Hugging Face id stays as it is."""
    if model is not None and os.path.exists(path := os.path.expanduser(model)):
        return os.path.realpath(path)
    return model


def _open_start(model: str | None) -> Start | None:
    if model is None:
        return None
    run = Run(Path(model))
    if os.path.lexists(run.directory / RUN_FILE) and (record := run.record()) and (saved := run.latest()):
        return Start(_recorded(run, record)[1], run.tokenizer / TOKENIZER, saved)
    source = open_source(model)
    return Start(source.config, source.tokenizer_path, source)


def _open_teachers(request: _Request) -> dict[str, Source]:
    stages = [stage for stage in request.recipe.stages if stage.kind == "distillation"]
    return {stage.name: open_source(model) for stage in stages if (model := request.teacher or stage.teacher)}


def _given_tokenizer(job: Job, start: Start | None, teachers: Mapping[str, Source]) -> Path | None:
    given = None if job.tokenizer is None else find_tokenizer(job.tokenizer)
    if start is None:
        return given or next((each.tokenizer_path for each in teachers.values() if each.tokenizer_path), None)
    if not isinstance(start.weights, Saved) and start.weights.synthetic:
        raise TrainingError("--from needs trained weights. For random ones, use --preset or --config instead.")
    if start.tokenizer_path is None:
        raise ModelError(f"{job.start} has no {TOKENIZER}. Put the one that it was trained with beside its shards.")
    if given is not None and not _same_tokens(given, start.tokenizer_path):
        raise TrainingError(f"{job.start} was trained with another tokenizer. Leave out --tokenizer.")
    return start.tokenizer_path


def _check_teachers(teachers: Mapping[str, Source], config: Config, tokenizer: Path) -> None:
    for teacher in teachers.values():
        own = teacher.tokenizer_path
        if teacher.config.vocab_size != config.vocab_size or own is None or not _same_tokens(own, tokenizer):
            raise TrainingError(f"The teacher {teacher.name} has another tokenizer. Use one with the student's.")
        teacher.open()


def _teacher_digests(teachers: Mapping[str, Source]) -> dict[str, str]:
    """Of the weights, however they are sharded."""
    digests = {}
    for stage, teacher in teachers.items():
        digest = hashlib.sha256()
        for name in sorted(tensor_specs(teacher.config)):
            digest.update(teacher.read(name).view(-1).view(torch.uint8).numpy().data)
        digests[stage] = digest.hexdigest()
    return digests


def _same_tokens(first: Path, second: Path) -> bool:
    one, other = Tokenizer(first), Tokenizer(second)
    ids = range(max(one.vocab_size, other.vocab_size))
    return all(one.token_bytes(token) == other.token_bytes(token) for token in ids)


def _require_room(
    config: Config, recipe: Recipe, teachers: Mapping[str, Source], device: torch.device, numerics: Numerics
) -> None:
    needed = training_bytes(config, numerics.dtype, optimizer=recipe.optimizer.rules, tables=recipe.optimizer.tables)
    if needed > (free := free_memory(device)):
        raise CapacityError(
            f"Training {count_parameters(config)[0]:,} parameters needs {gibibytes(needed)} of "
            f"{'GPU memory' if device.type == 'cuda' else 'RAM'} for weights, gradients and optimizer state, and more "
            f"for activations, but {gibibytes(free)} is free. Use a smaller model, such as --preset tiny or small."
        )
    for teacher in teachers.values():
        if needed + (size := count_parameters(teacher.config)[0] * numerics.dtype.itemsize) > free:
            raise CapacityError(
                f"The teacher {teacher.name} needs {gibibytes(size)}, but the student leaves "
                f"{gibibytes(free - needed)} free. Use a smaller teacher."
            )
