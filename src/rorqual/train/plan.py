"""Fits a recipe's stages to the model and the data at hand. A resumed run makes the same plan again."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

from rorqual.cache.memory import group_tokens
from rorqual.config import Config
from rorqual.errors import TrainingError
from rorqual.train.data.packing import Source
from rorqual.train.datasets import DataSet, has_images, sources_for
from rorqual.train.recipe import Recipe, Stage, scale_steps
from rorqual.train.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Planned:
    stage: Stage
    """With only the parts that the model has. Its `teacher_stage`, if it needs one, is a stage that runs."""
    sources: dict[str, Source]
    schedule: Schedule
    steps_before: int
    span: int
    """Its schedule has this many steps, of which earlier stages take `steps_before`."""

    def rate_factor(self, step: int) -> float:
        return self.schedule.factor(self.steps_before + step, self.span)


@dataclass(frozen=True)
class Plan:
    stages: list[Planned]
    skipped: dict[str, str]
    """The reason, by stage."""


def plan_stages(
    recipe: Recipe, config: Config, sets: Mapping[str, DataSet], steps: int | None, teachers: Mapping[str, Config]
) -> Plan:
    """`teachers` has the config of each stage's teacher, if that is a checkpoint."""
    kept, sources, skipped, owners = [], {}, {}, {}
    owner, latest = recipe.stages[0], dict[str, str | None]()  # For each stage, the last by then to train the backbone.
    for stage in recipe.stages:
        owner = owners[stage.name] = owner if stage.schedule is None else stage
        sources[stage.name] = sources_for(stage, sets)
        teacher_stage = None if stage.name in teachers else latest.get(stage.teacher_stage or "")
        stage = _with_parts(dataclasses.replace(stage, teacher_stage=teacher_stage), config, sources[stage.name])
        if reason := _why_skipped(stage, config, sources[stage.name], sets, stage.name in teachers):
            skipped[stage.name] = reason
            log.warning("Skipping the stage %s: %s.", stage.name, reason)
        else:
            kept.append(_with_length(stage, config, teachers.get(stage.name, config)))
            if absent := [name for name, part in stage.mix.items() if part.share and name not in sources[stage.name]]:
                log.warning("The stage %s goes without %s, which the data lacks.", stage.name, ", ".join(absent))
        latest[stage.name] = next((each.name for each in kept[::-1] if each.backbone and not each.has_stand_in), None)
    if not kept:
        raise TrainingError("Every stage was skipped. Give the data that the recipe needs, or use another recipe.")
    for name in sets:
        if not any(name in sources[stage.name] for stage in kept):
            log.warning("No stage trains on the data set %s. Name it in a stage's mix.", name)

    stages, planned = tuple(kept) if steps is None else scale_steps(tuple(kept), steps), []
    for place, stage in enumerate(stages):
        owner = owners[stage.name]
        shared = [each.steps if owners[each.name] is owner else 0 for each in stages]
        planned.append(
            Planned(stage, sources[stage.name], owner.schedule or Schedule(), sum(shared[:place]), sum(shared))
        )
    return Plan(planned, skipped)


def page_tokens(*configs: Config) -> int:
    """Documents start at multiples of this, so that no group of any of these models holds two of them."""
    return math.lcm(*map(group_tokens, configs))


def _with_parts(stage: Stage, config: Config, sources: Mapping[str, Source]) -> Stage:
    """Without images, vision is frozen too: weight decay alone would wear it away."""
    sees = any(has_images(source.corpus) for source in sources.values())
    present = {
        "indexers": config.index_source_layer_ids,
        "drafter": config.has_drafter,
        "aligner": sees,
        "vision": sees,
    }
    rates = {part: rate for part, rate in stage.rates.items() if present.get(part, True)}
    return dataclasses.replace(stage, rates=rates, draft_anchors=stage.draft_anchors if config.has_drafter else 0)


def _why_skipped(
    stage: Stage, config: Config, sources: Mapping[str, Source], sets: Mapping[str, DataSet], has_teacher: bool
) -> str | None:
    if not stage.backbone and not config.has_drafter:
        return "the model has no drafter"
    if stage.has_stand_in and config.vision is None:
        return "the model has no vision"
    if stage.kind == "distillation" and not has_teacher and stage.teacher_stage is None:
        return "there is no teacher"
    if stage.mix and not stage.mix.keys() & sets.keys():
        return f"there is no data named {' or '.join(stage.mix)} (give it as --data {next(iter(stage.mix))}=PATH)"
    if not sources:
        kind = stage.only if stage.only != "all" else "documents that it can use"
        return f"{'the held-out' if stage.kind == 'calibration' else 'its'} data has no {kind}"
    if not stage.rates and stage.kind != "calibration":
        return "it trains only parts that the model lacks, or that the data does not reach"
    return None


def _with_length(stage: Stage, config: Config, teacher: Config) -> Stage:
    page = page_tokens(config, teacher)
    length = min(stage.length, config.max_position_embeddings, teacher.max_position_embeddings) // page * page
    if length < 2:
        raise TrainingError(f"stage {stage.name}: length must be at least {page}, the model's longest group.")
    if length != stage.length:
        log.warning("To suit the model, the stage %s has length %d, not %d.", stage.name, length, stage.length)
    return dataclasses.replace(stage, length=length)
