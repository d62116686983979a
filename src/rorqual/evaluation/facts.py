"""Conversations that plant facts in the user's text, and ask for each of them just after a cut."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rorqual.chat.prompts import ChatFormat
from rorqual.chat.tokenizer import Tokenizer
from rorqual.config import Config
from rorqual.evaluation.passages import Passage

CONVERSATIONS = 16
FILLER_WINDOWS = 8
"""How much of the user's text a conversation has."""
PLACES = ("far", "near")
_PER_PLACE = 2
_KEYS = ("door code", "room number", "ticket number", "pass key", "order number", "safe code", "flight number", "PIN")


@dataclass(frozen=True)
class Question:
    place: str
    """Where its fact is: "far" before the cut, or "near", in the last window."""
    ids: list[int]
    """All that follows the cut: the question, and the answer up to the end of the value."""
    value_tokens: int


def conversations(
    text: Sequence[int], tokenizer: Tokenizer, config: Config, most_tokens: int
) -> Iterator[tuple[Passage, list[Question]]]:
    """Each as the prompt before its cut, with its questions. `text` repeats if it is short.

    One that does not fit in `most_tokens` is left out.
    """
    chat, rng, window = ChatFormat(tokenizer, config), random.Random(0), config.sliding_window
    source = itertools.cycle(text)

    def filler(tokens: int) -> str:
        return tokenizer.decode(itertools.islice(source, tokens))

    for _ in range(CONVERSATIONS):
        keys = rng.sample(_KEYS, len(PLACES) * _PER_PLACE)
        values = rng.sample(range(10_000, 100_000), len(keys))
        lines = [f"\nThe {key} is {value}.\n" for key, value in zip(keys, values, strict=True)]
        near = "\n" + " ".join(line.strip() for line in lines[_PER_PLACE:]) + "\n"
        after = rng.randint(0, max(0, window - len(tokenizer.encode_plain(near)) - 1))
        body = "".join(filler(window // 2) + line for line in lines[:_PER_PLACE])
        body += filler(FILLER_WINDOWS * window - _PER_PLACE * (window // 2) - after) + near + filler(after)
        asked = []
        for key, value in zip(keys, values, strict=True):
            question = {"role": "user", "content": f"{body}\n\nWhat is the {key}?"}
            answers = (
                {"role": "assistant", "content": f"The {key} is{end}", "prefix": True} for end in ("", f" {value}")
            )
            opening, whole = (chat.render([question, answer]).token_ids for answer in answers)
            asked.append((whole, len(whole) - _shared_tokens(opening, whole)))
        if max(len(whole) for whole, _ in asked) <= most_tokens:
            unasked = chat.render([{"role": "user", "content": body}]).token_ids
            cut = _shared_tokens(unasked, *(whole for whole, _ in asked))
            questions = [Question(PLACES[i // _PER_PLACE], ids[cut:], count) for i, (ids, count) in enumerate(asked)]
            yield Passage(unasked[:cut], cut, 0), questions


def _shared_tokens(*sequences: list[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False)))
