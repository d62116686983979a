"""Rows of the model's own answers to the data's prompts, written by the engine from the current weights.

Of several ranks, the first writes them all. It needs room for the model as it is exported.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from rorqual.api.engine import Engine
from rorqual.api.inside import Inside, engine_around
from rorqual.engine.plan import Limits, make_plan
from rorqual.loading import Loader
from rorqual.train.data.packing import Packer, pack
from rorqual.train.documents import Document, Row
from rorqual.train.recipe import Stage
from rorqual.train.team import Team
from rorqual.weights.numerics import Numerics, choose_numerics
from rorqual.weights.source import Source

ROUNDS = 4
"""Answers that end early leave room, so more are asked for, up to this many times."""
Lender = Callable[[], AbstractContextManager[Source | None]]


class Sampler:
    def __init__(self, weights: Lender, device: torch.device, stage: Stage, page_tokens: int, team: Team) -> None:
        self._weights, self._device, self._stage, self._page_tokens = weights, device, stage, page_tokens
        self._team, self._answer_tokens = team, min(stage.sample_tokens, stage.length // 2)
        self._numerics: Numerics | None = None

    def rows(self, prompts: Packer, count: int, random: np.random.Generator) -> list[Row]:
        """`count` rows, in which only the answers are scored."""
        with self._weights() as source:
            engine = None if source is None else self._engine(source)
        del source
        rows = [] if engine is None else self._write(engine, prompts, count, random)
        if self._team.size == 1:
            return rows
        told = [[(each.tokens.tolist(), each.scored.tolist(), each.weight) for each in row] for row in rows]
        told, random.bit_generator.state = self._team.tell([told, random.bit_generator.state])
        return [
            [Document(np.array(ids, np.int32), np.array(scored), weight=w) for ids, scored, w in row] for row in told
        ]

    def _write(self, engine: Engine, prompts: Packer, count: int, random: np.random.Generator) -> list[Row]:
        samples, room = [], count * self._stage.length
        with engine:
            for _ in range(ROUNDS):
                asked: list[Document] = []
                left = room
                while left > 0:
                    for document in prompts.rows(1)[0]:
                        asked.append(self._prompt(document, random))
                        left -= len(asked[-1]) + self._answer_tokens
                samples += (answered := self._answer(engine, asked, random))
                if (room := room - sum(map(len, answered))) < self._stage.length // 2:
                    break
        rows = pack(samples, self._stage.length, self._page_tokens)
        return [rows[number % len(rows)] for number in range(count)]

    def _engine(self, source: Source) -> Engine:
        self._numerics = self._numerics or choose_numerics("fast", source.config, self._device)
        loader = Loader(source, self._device, self._numerics, drafter=False)
        plan, announcer = make_plan(loader, Limits(context_tokens=self._stage.length)), Engine.__module__
        logging.getLogger(announcer).addFilter(_is_warning)
        try:
            return engine_around(loader.load(), plan)
        finally:
            logging.getLogger(announcer).removeFilter(_is_warning)

    def _prompt(self, document: Document, random: np.random.Generator) -> Document:
        """A conversation up to one of its answers, or the first few tokens of a text."""
        scored, longest = document.scored, self._stage.length - self._answer_tokens
        answers = np.flatnonzero(scored[2:] & ~scored[1:-1]) + 2
        if len(answers):
            fitting = answers[answers <= longest]
            end = int(random.choice(fitting)) if len(fitting) else longest
        else:
            end = int(random.integers(min(len(document) - 1, self._answer_tokens))) + 1
        return Document(document.tokens[:end], np.zeros(end, np.bool_), weight=document.weight)

    def _answer(self, engine: Engine, prompts: Sequence[Document], random: np.random.Generator) -> list[Document]:
        # Each needs a seed of its own, and all must go in together for the engine's batches to repeat.
        settings = {"max_tokens": self._answer_tokens, "temperature": self._stage.sample_temperature}
        inside = Inside(engine)
        options = [inside.prompts.options(settings | {"seed": int(random.integers(2**62))}) for _ in prompts]
        outputs = inside.complete(list(map(inside.prompts.raw, (prompt.tokens for prompt in prompts), options)))
        samples = []
        for prompt, output in zip(prompts, outputs, strict=True):
            tokens = np.concatenate((prompt.tokens, output.token_ids)).astype(np.int32)
            samples.append(Document(tokens, np.arange(len(tokens)) >= len(prompt), weight=prompt.weight))
        return samples


def rows_to_tensors(rows: Sequence[Row]) -> dict[str, Tensor]:
    """A checkpoint keeps the samples that are waiting, because the weights that wrote them are gone."""
    documents = [document for row in rows for document in row]
    return {
        "tokens": torch.from_numpy(np.concatenate([document.tokens for document in documents])),
        "scored": torch.from_numpy(np.concatenate([document.scored for document in documents])),
        "lengths": torch.tensor([len(document) for document in documents]),
        "weights": torch.tensor([document.weight for document in documents], dtype=torch.float64),
        "rows": torch.tensor([len(row) for row in rows]),
    }


def rows_from_tensors(tensors: Mapping[str, Tensor]) -> list[Row]:
    tokens, scored = (tensors[name].clone().split(tensors["lengths"].tolist()) for name in ("tokens", "scored"))
    parts = zip(tokens, scored, tensors["weights"].tolist(), strict=True)
    documents = (Document(ids.numpy(), asked.numpy(), weight=weight) for ids, asked, weight in parts)
    return [[next(documents) for _ in range(count)] for count in tensors["rows"].tolist()]


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING
