"""Answers that have begun to repeat themselves, of which only the end is scored.

A small model that takes its likeliest token tends to go round in circles, and clean text never shows it the way out.
"""

import random
import re

from recipes.records import Record, assistant, user
from recipes.synthetic.material import Material

_SENTENCE_END = re.compile(r"(?<=[a-z)][.!?])\s+")


def record(rng: random.Random, material: Material) -> Record:
    while True:
        question, answer = rng.choice(material.exchanges)
        said = [text for text in _SENTENCE_END.split(answer) if text.endswith((".", "!", "?"))]
        said = said[: rng.randint(1, 6)]
        if said and len(said[-1].split()) > 4 and "```" not in answer:
            break
    text = rng.choices((_phrase, _sentences, _lines), (4, 3, 3))[0](rng, said).rstrip(".!?,")
    return {"messages": [user(question), assistant(text + ".") | {"score_from": len(text)}]}


def _phrase(rng: random.Random, said: list[str]) -> str:
    """A sentence whose last words come again and again."""
    *before, last = said
    words = last[:-1].split()
    joint = rng.choice((", ", ", ", ", and ", " and ", " or ", " of ", ", which is ", " that is ", " with ", " "))
    tail = words[-rng.choice((1, 2, 2, 3, 3, 4, 6, 8, 12)) :]
    times = rng.randint(2, 4) + 2 * (len(tail) < 3)
    return " ".join([*before, " ".join(words) + (joint + " ".join(tail)) * times])


def _sentences(rng: random.Random, said: list[str]) -> str:
    """The last sentence or two again, perhaps with another opening or one word changed."""
    cycle = said[-rng.randint(1, 2) :]
    again = [_varied(rng, text, said) for text in cycle * rng.randint(1, 3)]
    return " ".join(said) + "".join(rng.choice((" ", " ", "\n\n")) + text for text in again)


def _lines(rng: random.Random, said: list[str]) -> str:
    """A list or a verse that is stuck on a few lines."""
    words = " ".join(said).split()
    starts = [rng.randrange(len(words)) for _ in range(rng.randint(1, 6))]
    lines = [" ".join(words[start : start + rng.randint(2, 14)]).rstrip(".,!?").capitalize() for start in starts]
    lines += [_varied(rng, line, said) for line in lines[-rng.randint(1, 3) :] * rng.randint(2, 3)]
    form = rng.choice(("{n}. {line}.", "{n}. {line}", "- {line}", "* {line}", "{line},", "{line}."))
    listing = rng.choice(("\n", "\n", "\n\n")).join(form.format(n=n, line=line) for n, line in enumerate(lines, 1))
    return rng.choice(("", said[0][:-1] + ":\n\n")) + listing


def _varied(rng: random.Random, text: str, said: list[str]) -> str:
    words = text.split()
    if len(words) > 5 and rng.random() < 0.3:
        words[rng.randrange(len(words) - 1)] = rng.choice(rng.choice(said).split()).strip(".!?")
    return " ".join(words)
