"""Fashion-MNIST's training pictures, each with a question and an answer that names its label."""

from collections.abc import Iterator
from pathlib import Path

import PIL.Image

from recipes import fashion
from recipes.records import Record, assistant, image_part, system, text_part, user
from recipes.synthetic.phrasebook import Phrasebook, capitalised

_NAMES = (
    "a T-shirt/top",
    "a pair of trousers",
    *(f"a {label.lower()}" for label in fashion.LABELS[2:9]),
    "an ankle boot",
)
_SIDES = (32, 56, 56, 64, 84, 112, 112, 224)
_FILTERS = (PIL.Image.Resampling.NEAREST, PIL.Image.Resampling.BILINEAR, PIL.Image.Resampling.BICUBIC)


def records(book: Phrasebook, part: Path) -> Iterator[Record]:
    pictures, labels = fashion.read_part(part)
    for index in book.rng.sample(range(len(labels)), len(labels)):
        picture, label = PIL.Image.fromarray(pictures[index]), labels[index]
        if book.chance(0.05):
            picture = picture.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT)
        if book.chance(0.05):
            side = book.rng.choice(_SIDES)
            picture = picture.resize((side, side), book.rng.choice(_FILTERS))
        parts = [image_part(fashion.png(picture))]
        if book.chance(0.94):
            parts.insert(book.rng.randint(0, 1), text_part(_question(book)))
        opening = [system(book.draw("persona"))] if book.chance(0.06) else []
        messages = [*opening, user(parts), assistant(f"This is {_NAMES[label]}.")]
        yield {"messages": messages, "caption": fashion.LABELS[label]}


def _question(book: Phrasebook) -> str:
    question = book.draw("about_picture")
    if not book.chance(0.15):
        return book.typed(question)
    labels = ", ".join(fashion.LABELS if book.chance(0.7) else book.rng.sample(fashion.LABELS, len(fashion.LABELS)))
    return f"{capitalised(question)} {book.draw('choices', labels=labels.lower() if book.chance(0.5) else labels)}"
