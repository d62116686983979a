"""From files to plain paragraphs, and from paragraphs to documents."""

import html
import random
import re
from collections.abc import Iterable, Iterator

DOCUMENT_BYTES = (1000, 2000, 3000, 5000, 8000)

_TYPOGRAPHY = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "\xa0": " ", "…": "...", "\x1a": ""})
_CRUDE = re.compile(r"\b(fuck|shit|cunt|nigg|dick\b|bitch|porn|penis|sex\b|whore|slut|fagg|asshole|rape)", re.I)
_SENTENCE_END = re.compile(r"(?<=[a-z0-9]{2}[.?!])(?<!Mrs\.) (?=[A-Z])")


def tidy(text: str) -> str:
    """One line, with single spaces and plain quotes."""
    return " ".join(text.translate(_TYPOGRAPHY).split())


def is_crude(text: str) -> bool:
    return _CRUDE.search(text) is not None


def is_prose(paragraph: str, least_bytes: int = 100) -> bool:
    """Whether this is whole sentences, with little code or markup in them."""
    if len(paragraph) < least_bytes or not paragraph[0].isupper() or paragraph[-1] not in '.?!")':
        return False
    return len(re.findall(r"[^A-Za-z ,.'\"-]", paragraph)) < 0.035 * len(paragraph) and not is_crude(paragraph)


def sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text)


def blocks(text: str) -> list[str]:
    """The paragraphs between blank lines, unwrapped."""
    return [block for block in map(tidy, re.split(r"\n\s*\n", text)) if block]


def strip_tags(markup: str) -> str:
    return tidy(html.unescape(re.sub(r"<[^>]*>", "", markup)))


def html_prose(markup: str) -> list[str]:
    return [text for text in map(strip_tags, re.findall(r"<p>(.*?)</p>", markup, re.S)) if is_prose(text)]


def regroup(text: str, rng: random.Random) -> list[str]:
    """Paragraphs of a few sentences, for a text that has lost its own."""
    left, paragraphs = sentences(tidy(text)), []
    while left:
        count = rng.randint(2, 7)
        paragraphs.append(" ".join(left[:count]))
        del left[:count]
    return paragraphs


def untag(tagged: str) -> str:
    """Running text from `word_TAG` tokens."""
    text = tidy(" ".join(token.rpartition("_")[0] for token in tagged.split()))
    text = re.sub(r" (?=[,.;:?!%)\]]|(?:n't|'(?:s|re|ve|ll|d|m)?)(?: |$))|(?<=[($\[]) ", "", text)
    return re.sub(r'" (.*?) ?"', r'"\1"', text)


def documents(paragraphs: Iterable[str], rng: random.Random, separator: str = "\n\n") -> Iterator[str]:
    """Consecutive paragraphs, joined up to one of `DOCUMENT_BYTES`. A scrap at the end is dropped."""
    held, size, limit = [], 0, rng.choice(DOCUMENT_BYTES)
    for paragraph in paragraphs:
        if size > 400 and size + len(paragraph) > limit:
            yield separator.join(held)
            held, size, limit = [], 0, rng.choice(DOCUMENT_BYTES)
        if len(paragraph) <= DOCUMENT_BYTES[-1]:
            held.append(paragraph)
            size += len(paragraph) + len(separator)
    if size > 400:
        yield separator.join(held)
