"""The user's data sets, by name, and the part of them that a stage takes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rorqual.errors import DataError
from rorqual.train.data.corpus import Corpus
from rorqual.train.data.packing import Source
from rorqual.train.data.store import TEXT
from rorqual.train.recipe import Portion, Stage
from rorqual.train.recipe_files import NAME

UNNAMED = "data"
MOST_HELD_OUT_TOKENS = 1 << 20


class DataSet(NamedTuple):
    training: Corpus
    held_out: Corpus


def name_paths(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Absolute paths by set, from `PATH` and `NAME=PATH`. The paths without a name form one set."""
    sets: dict[str, list[str]] = {}
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if not (equals and NAME.fullmatch(name)) or os.path.lexists(argument):
            name, path = UNNAMED, argument
        if not path:
            raise DataError(f"--data {argument!r} has no path.")
        sets.setdefault(name, []).append(os.path.abspath(os.path.expanduser(path)))
    return dict(sorted(sets.items()))


def documents_for(stage: Stage, corpus: Corpus) -> Corpus:
    table = corpus.arrays["documents"]
    pictured = np.diff(table["images"], prepend=0)[corpus.numbers] > 0
    wanted = pictured if stage.only == "images" else np.ones_like(pictured)
    if stage.only == "conversations":
        wanted = table["kind"][corpus.numbers] != TEXT
    if stage.own_samples or stage.kind == "distillation":  # Prompts are ids alone, and a teacher may take no images.
        wanted = wanted & ~pictured
    kept = {name: getattr(corpus, name)[wanted] for name in ("numbers", "starts", "lengths")}
    return corpus if wanted.all() else dataclasses.replace(corpus, digest=f"{corpus.digest} {stage.only}", **kept)


def has_images(corpus: Corpus) -> bool:
    return bool(np.diff(corpus.arrays["documents"]["images"], prepend=0)[corpus.numbers].any())


def sources_for(stage: Stage, sets: Mapping[str, DataSet]) -> dict[str, Source]:
    """The sets that have something for the stage. A calibration takes what is held out."""
    sources = {}
    for name, data in sets.items():
        corpus = documents_for(stage, data.held_out if stage.kind == "calibration" else data.training)
        portion = stage.mix.get(name) if stage.mix else Portion(share=corpus.tokens)
        if portion is None or not portion.share:
            continue
        score_prompts = stage.score_prompts if portion.score_prompts is None else portion.score_prompts
        score_prompts &= not stage.own_samples  # The sampler finds the prompts by what is not scored.
        pieces, *_ = corpus.cut(stage.length, score_prompts=score_prompts)
        if len(corpus.captions() if stage.kind == "contrastive" else pieces):
            sources[name] = Source(corpus, portion.share, score_prompts, portion.weight)
    return sources
