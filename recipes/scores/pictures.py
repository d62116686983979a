"""Accuracy on Fashion-MNIST's test pictures."""

import re

import PIL.Image

from recipes import fashion
from recipes.records import image_part, text_part, user
from recipes.scores.subject import Subject, share, show

_QUESTIONS = (
    "What have we got here?",
    "Which thing to wear or carry is pictured?",
    "Put a name to this, please.",
    f"Sort this into a class ({', '.join(fashion.LABELS)}).",
)
_LABEL = re.compile("|".join(f"({re.escape(label.partition('/')[0])})" for label in fashion.LABELS), re.I)


def measure(subject: Subject) -> dict:
    pictures, labels = fashion.read_part(fashion.parts(subject.public, "test")[0])
    conversations = []
    for index, picture in enumerate(pictures[: 200 if subject.quick else 2000]):
        parts = [image_part(fashion.png(PIL.Image.fromarray(picture))), text_part(_QUESTIONS[index // 2 % 4])]
        conversations.append([user(parts[::-1] if index % 2 else parts)])
    outputs = subject.engine.generate_many(conversations, max_tokens=16, temperature=0)
    right = [named(output.text) == label for output, label in zip(outputs, labels.tolist(), strict=False)]
    for output, label in zip(outputs[:4], labels, strict=False):
        show(fashion.LABELS[label], output.text)
    return {"all": share(right), "image_first": share(right[::2]), "text_first": share(right[1::2])}


def named(answer: str) -> int | None:
    """The first label in an answer."""
    return (match := _LABEL.search(answer)) and match.lastindex - 1
