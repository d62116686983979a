"""Text to copy, in which nearly every scored token is a lookup. This is the densest lesson in induction.

A word has other tokens after a space than after a quote or a line break, and a tool's argument must be respelt from one
to the other. Lists that change their layout teach that.
"""

import json

from recipes.records import Record, assistant, user
from recipes.synthetic.phrasebook import Phrasebook

_ITEMS = ("word", "word", "rare", "name", "city", "digits", "code", "made_up", "anything", "anything")


def record(book: Phrasebook) -> Record:
    if book.chance(0.3):
        return {"text": _repeated_lines(book)}
    exchanges = (book.rng.choice((_repetition, _relayout))(book) for _ in range(book.rng.randint(1, 3)))
    return {"messages": [turn for request, answer in exchanges for turn in (user(request), assistant(answer))]}


def _items(book: Phrasebook, most: int) -> list[str]:
    kind = book.rng.choice(_ITEMS)
    return [book.draw(kind) for _ in range(book.rng.randint(1, most))]


def _repetition(book: Phrasebook) -> tuple[str, str]:
    if book.chance(0.35):
        text = " ".join(book.draw("sentence") for _ in range(book.rng.randint(1, 5)))
    else:
        text = " ".join(_items(book, book.rng.choice((4, 16, 50))))
    return book.draw("repeat", t=text), text


def _relayout(book: Phrasebook) -> tuple[str, str]:
    items = _items(book, 16)
    row, lines, array = ", ".join(items), "\n".join(items), json.dumps(items, ensure_ascii=False)
    layouts = ("to_lines", row, lines), ("to_json", row, array), ("to_row", lines, row), ("from_json", array, row)
    wording, given, wanted = book.rng.choices(layouts, (3, 3, 1, 1))[0]
    return book.draw(wording, t=given), wanted


def _repeated_lines(book: Phrasebook) -> str:
    """Pairs that come back in other orders, so that position says nothing and the key must be matched."""
    form = book.rng.choice(("{}: {}", "{} = {}", "The {} is {}."))
    keys = dict.fromkeys(book.draw("noun") for _ in range(book.rng.choice((3, 6, 12, 24))))
    lines = [form.format(key, book.draw("anything")) for key in keys]
    return "\n\n".join("\n".join(book.rng.sample(lines, len(lines))) for _ in range(book.rng.randint(3, 4)))
