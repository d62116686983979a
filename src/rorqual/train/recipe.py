"""A recipe: a model's shapes, the optimizer's settings and the stages. docs/training.md describes every key."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from rorqual.config import Config
from rorqual.train.groups import Optimizer, Tables
from rorqual.train.schedule import Schedule
from rorqual.train.switches import Switches

Kind = Literal["language", "contrastive", "captioning", "distillation", "draft", "calibration"]


@dataclass(frozen=True, kw_only=True)
class Optimizing:
    learning_rate: float = 3e-3
    weight_decay: float = 0.1
    engram_rate: float = 5.0
    clip: float = 1.0
    rules: Optimizer = "recipe"
    tables: Tables = "sinkhorn"


@dataclass(frozen=True, kw_only=True)
class Keeping:
    """How often a run looks at itself. Only `held_out` changes what it learns."""

    held_out: float = 0.01
    log_steps: int = 10
    validation_steps: int = 1000
    validation_batches: int = 4
    checkpoint_seconds: float = 300.0


@dataclass(frozen=True, kw_only=True)
class Portion:
    """One data set in a stage's mix."""

    share: float
    score_prompts: bool | None = None
    """None follows the stage."""
    weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Stage(Switches):
    name: str
    kind: Kind = "language"
    steps: int
    length: int
    sequences: int = 1
    batches: int = 1

    only: Literal["all", "conversations", "images"] = "all"
    """The documents that it takes from each set."""
    mix: dict[str, Portion] = field(default_factory=dict)
    score_prompts: bool = True

    rates: dict[str, float]
    """Factors on the learning rate, by part. A part without one is frozen."""
    bias_speed: float = 1e-3
    schedule: Schedule | None = None
    """None goes on with the schedule of the stage before."""

    own_samples: bool = False
    sample_steps: int = 8
    """How many steps one round of samples serves."""
    sample_tokens: int = 128
    sample_temperature: float = 1.0
    teacher: str | None = None
    teacher_stage: str | None = None

    pairs: int = 256
    """Images and captions in a contrastive step."""
    stand_in_width: int = 128
    stand_in_layers: int = 2
    """Of the text tower or language model that a vision stage trains and then throws away."""

    @property
    def has_stand_in(self) -> bool:
        return self.kind in ("contrastive", "captioning")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: Config | None
    """None if it must start from a checkpoint. What depends on the tokenizer is fitted to it later."""
    seed: int
    optimizer: Optimizing
    run: Keeping
    stages: tuple[Stage, ...]

    def to_dict(self) -> dict[str, Any]:
        """In the layout of a recipe's file, with every default spelt out."""
        document = dataclasses.asdict(dataclasses.replace(self, model=None))
        document["stage"] = list(document.pop("stages"))
        return document | {"model": None if self.model is None else self.model.to_dict()}


def scale_steps(stages: tuple[Stage, ...], total: int) -> tuple[Stage, ...]:
    """The stages with `total` steps among them, in their old proportions as nearly as one step for each allows."""
    wanted = {place: stage.steps for place, stage in enumerate(stages) if stage.steps}
    assert total >= len(wanted)
    exact = {place: steps * total / sum(wanted.values()) for place, steps in wanted.items()}
    given = {place: max(1, int(steps)) for place, steps in exact.items()}
    while given and (excess := sum(given.values()) - total):
        sign = 1 if excess > 0 else -1
        able = [place for place in given if given[place] > sign]
        given[max(able, key=lambda place: sign * (given[place] - exact[place]))] -= sign
    return tuple(dataclasses.replace(stage, steps=given.get(place, 0)) for place, stage in enumerate(stages))
