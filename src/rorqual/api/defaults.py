"""The sampling that a checkpoint asks for in its `generation_config.json`. Whatever a request gives wins over it."""

import dataclasses
import os

from rorqual.config.jsonfile import read_object
from rorqual.config.rules import show
from rorqual.engine.sampling import Sampling
from rorqual.errors import ModelError, RequestError
from rorqual.weights.checkpoint import GENERATION_CONFIG, Checkpoint
from rorqual.weights.source import Source

KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
MAX_BYTES = 4 << 20


def read_defaults(source: Source) -> Sampling:
    """Other keys are ignored, since the file is written for other programs too. A null counts as absent."""
    if not isinstance(source, Checkpoint) or not os.path.lexists(path := source.directory / GENERATION_CONFIG):
        return Sampling()
    document = read_object(path, MAX_BYTES)
    if not isinstance(samples := document.get("do_sample"), bool | None):
        raise ModelError(f"{path}: do_sample is {show(samples)}. Give true or false.")
    try:
        defaults = Sampling(**{key: document[key] for key in KEYS if document.get(key) is not None})
    except RequestError as error:
        raise ModelError(f"{path}: {error}") from None
    return dataclasses.replace(defaults, temperature=0.0) if samples is False else defaults
