"""Fits a recipe's stages to the model and the data at hand. A resumed run makes the same plan again."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rorqual.cache.memory import group_tokens
from rorqual.config import Config
from rorqual.errors import TrainingError
from rorqual.train.data.packing import Source
from rorqual.train.datasets import DataSet, has_images, sources_for
from rorqual.train.recipe import Recipe, Stage, scale_steps
from rorqual.train.schedule import Schedule

log = logging.getLogger(__name__)

FEW_PASSES, MANY_PASSES = 0.5, 20
_NO_TEACHER = "there is no teacher"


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
    fitted, sources, skipped = {}, {}, {}
    for stage in recipe.stages:
        stage = _with_length(stage, config, teachers.get(stage.name, config))
        sources[stage.name] = sources_for(stage, sets)
        fitted[stage.name] = stage = _with_parts(stage, config, sources[stage.name])
        if reason := _why_skipped(stage, config, sources[stage.name], sets, stage.name in teachers):
            skipped[stage.name] = reason
    stepping = [name for name, stage in fitted.items() if stage.steps and name not in skipped]
    for name in sorted(stepping, key=lambda name: -fitted[name].steps)[steps or len(stepping) :]:
        skipped[name] = "--steps leaves it no step"

    kept, latest = [], dict[str, str | None]()  # For each stage, the last by then that trains the backbone.
    for name, stage in fitted.items():
        teacher_stage = None if name in teachers else latest.get(stage.teacher_stage or "")
        if stage.kind == "distillation" and name not in teachers and teacher_stage is None:
            skipped.setdefault(name, _NO_TEACHER)
        if name not in skipped:
            kept.append(dataclasses.replace(stage, teacher_stage=teacher_stage))
        latest[name] = next((each.name for each in kept[::-1] if each.backbone and not each.has_stand_in), None)

    stages = tuple(kept) if steps is None else scale_steps(tuple(kept), steps)
    plan = Plan(_with_schedules(stages, recipe, sources), skipped)
    _announce(plan, recipe, sets)
    _announce_cuts(plan)
    if not kept:
        raise TrainingError("Every stage was skipped. Give the data that the recipe needs, or use another recipe.")
    return plan


def page_tokens(*configs: Config) -> int:
    """Documents start at multiples of this, so that no group of any of these models holds two of them."""
    return math.lcm(*map(group_tokens, configs))


def _with_schedules(stages: Sequence[Stage], recipe: Recipe, sources: Mapping[str, dict[str, Source]]) -> list[Planned]:
    """A schedule spans those of its stages that run, even if the one that set it does not."""
    owner, owners, planned = recipe.stages[0], {}, []
    for stage in recipe.stages:
        owner = owners[stage.name] = owner if stage.schedule is None else stage
    for place, stage in enumerate(stages):
        schedule = owners[stage.name].schedule or Schedule()
        shared = [each.steps if owners[each.name] is owners[stage.name] else 0 for each in stages]
        planned.append(Planned(stage, sources[stage.name], schedule, sum(shared[:place]), sum(shared)))
    return planned


def _announce(plan: Plan, recipe: Recipe, sets: Mapping[str, DataSet]) -> None:
    """Says wherever the run will not be what the recipe or the user may expect."""
    for name, reason in plan.skipped.items():
        log.warning("Skipping the stage %s: %s.", name, reason)
    lengths, passes = {stage.name: stage.length for stage in recipe.stages}, dict[str, float]()
    for stage, sources in ((planned.stage, planned.sources) for planned in plan.stages):
        if stage.length != lengths[stage.name]:
            log.warning("To suit the model, the stage %s has length %d.", stage.name, stage.length)
        if absent := [name for name, portion in stage.mix.items() if portion.share and name not in sources]:
            log.warning("The stage %s goes without %s, which the data lacks.", stage.name, ", ".join(absent))
        tokens = stage.steps * stage.batches * stage.sequences * stage.length * (stage.kind == "language")
        for name, source in sources.items():
            share = source.share / sum(each.share for each in sources.values())
            passes[name] = passes.get(name, 0) + share * tokens / source.corpus.tokens
    for name in sets if plan.stages else ():
        if name not in passes:
            log.warning("No stage trains on the data set %s. Name it in a stage's mix.", name)
        elif passes[name] > MANY_PASSES:
            log.warning(
                f"The run reads the set '{name}' about {passes[name]:,.0f} times, so expect the model to learn it by "
                "heart. More data or fewer --steps would help it on other text."
            )
        elif 0 < passes[name] < FEW_PASSES:
            log.warning(f"The run reads only {passes[name]:.1%} of the set '{name}'. More --steps would read more.")


def _announce_cuts(plan: Plan) -> None:
    """Once for each set and length, however many stages share them."""
    cuts = {
        (name, planned.stage.length, source.score_prompts, source.corpus.digest): source
        for planned in plan.stages
        for name, source in planned.sources.items()
        if planned.stage.kind not in ("contrastive", "calibration")
    }
    notices = []
    for (name, length, *_), source in cuts.items():
        _, shortened, dropped = source.corpus.cut(length, score_prompts=source.score_prompts)
        if shortened or dropped:
            notices.append(
                f"In sequences of {length:,} tokens, {shortened:,} conversation(s) of the set '{name}' are cut short, "
                f"and {dropped:,} are left out because no answer begins in time."
            )
    for notice in dict.fromkeys(notices):
        log.warning(notice)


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
        return _NO_TEACHER
    if stage.mix and not stage.mix.keys() & sets.keys():
        return f"there is no data named {' or '.join(stage.mix)} (give it as --data {next(iter(stage.mix))}=PATH)"
    if not sources:
        kind = stage.only if stage.only != "all" else "documents"
        whose = "the held-out" if stage.kind == "calibration" else "its"
        return f"{whose} data has no {kind} that it can learn from"
    if not stage.rates and stage.kind != "calibration":
        return "it trains only parts that the model lacks, or that the data does not reach"
    return None


def _with_length(stage: Stage, config: Config, teacher: Config) -> Stage:
    page = page_tokens(config, teacher)
    length = min(stage.length, config.max_position_embeddings, teacher.max_position_embeddings) // page * page
    if length < 2:
        raise TrainingError(f"stage {stage.name}: length must be at least {page}, the model's longest group.")
    return dataclasses.replace(stage, length=length)
