"""What encoder replay, decoder replay and FP4 main entries each cost, on a bounded sample of the user's data.

Text is scored on the window of tokens after a cut, which are the ones that attend directly to what a replay
approximated.
"""

import dataclasses
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from rorqual.chat.tokenizer import Tokenizer
from rorqual.config import Config
from rorqual.evaluation import facts
from rorqual.evaluation.cuts import APPROXIMATIONS, Cut, Pair, replayed_after_hit
from rorqual.evaluation.passages import Passage, passages
from rorqual.evaluation.scores import Data, Score
from rorqual.model.transformer import Transformer
from rorqual.progress import progress_bar

MOST_CUTS = 32
TEXT_WINDOWS = 16
"""A text is divided into passages of this many windows, each of which can give one cut."""


@dataclass
class Side:
    """The results with an approximation, or without it."""

    score: Score = field(default_factory=Score)
    recalled: Counter[str] = field(default_factory=Counter)
    """Facts, by their place."""


@dataclass
class Cost:
    approximate: Side = field(default_factory=Side)
    exact: Side = field(default_factory=Side)
    divergence_nats: float = 0.0
    """KL(exact || approximate), summed over the scored tokens."""
    agreements: int = 0
    """The scored positions at which both sides find the same token likeliest."""
    cuts: int = 0
    asked: Counter[str] = field(default_factory=Counter)
    """Facts, by their place."""

    def add_text(self, pair: Pair, ids: Sequence[int], tokenizer: Tokenizer) -> None:
        targets = torch.tensor(ids, device=pair.exact.device)[:, None]
        for side, logprobs in zip((self.approximate, self.exact), pair, strict=True):
            side.score.add(ids, logprobs.gather(1, targets)[:, 0].tolist(), tokenizer)
        self.divergence_nats += float((pair.exact.exp() * (pair.exact - pair.approximate)).sum())
        self.agreements += int((pair.exact.argmax(1) == pair.approximate.argmax(1)).sum())
        self.cuts += 1

    def add_answer(self, pair: Pair, question: facts.Question) -> None:
        """A fact is recalled if greedy decoding would go on from the answer's opening with its value."""
        value = slice(-question.value_tokens, None)
        for side, logprobs in zip((self.approximate, self.exact), pair, strict=True):
            side.recalled[question.place] += logprobs[value].argmax(1).tolist() == question.ids[value]
        self.asked[question.place] += 1


def measure(model: Transformer, tokenizer: Tokenizer, data: Data, most_tokens: int) -> dict[str, Cost]:
    config, costs = model.config, {name: Cost() for name in APPROXIMATIONS}
    every = passages(data.records("Sampling"), tokenizer, config, most_tokens, TEXT_WINDOWS * config.sliding_window)
    chosen, text = _sample(every, config)
    conversations = list(facts.conversations(text, tokenizer, config, most_tokens))
    with progress_bar("Approximating", len(chosen) + len(conversations)) as advance:
        for passage in chosen:
            following = passage.ids[passage.prompt_tokens :]
            for name, pair in Cut(model, passage, len(following)).compare(following).items():
                costs[name].add_text(pair, following, tokenizer)
            advance(1)
        for passage, questions in conversations:
            cut = Cut(model, passage, max(len(question.ids) for question in questions))
            for question in questions:
                for name, pair in cut.compare(question.ids).items():
                    costs[name].add_answer(pair, question)
            advance(1)
    return costs


def _sample(every: Iterable[Passage], config: Config) -> tuple[list[Passage], list[int]]:
    """A uniform choice of passages whose prompts end at a cut, and the data's first tokens to plant facts in."""
    rng, window, seen = random.Random(0), config.sliding_window, 0
    chosen: list[Passage] = []
    text: list[int] = []
    for passage in every:
        text += passage.ids[passage.prompt_tokens :][: facts.CONVERSATIONS * facts.FILLER_WINDOWS * window - len(text)]
        length = len(passage.ids)
        cut = passage.prompt_tokens if passage.prompt_tokens > 1 else max(length - window, length // 2)
        if replayed_after_hit(config, cut).start:  # Replaying from the first token would lose nothing.
            seen += 1
            place = len(chosen) if seen <= MOST_CUTS else rng.randrange(seen)
            if place < MOST_CUTS:
                chosen[place : place + 1] = [
                    dataclasses.replace(passage, ids=passage.ids[: cut + window], prompt_tokens=cut)
                ]
    return chosen, text
