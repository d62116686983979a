"""Readers of running text. Each takes a package's files and yields its works, as names with paragraphs."""

import gzip
import random
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from recipes.public import cleaning
from recipes.public.tables import factbook_entries
from recipes.records import Record, assistant, user

Works = Iterator[tuple[str, list[str]]]

CORPORA = "lib/nltk_data/corpora"
_NOVELISTS = ("austen", "bryant", "burgess", "carroll", "chesterton", "edgeworth")
_LEFT_OUT_GENRES = ("spam", "twitter", "email", "jokes", "movie-script", "face-to-face", "telephone")
_PYTHON_DOCS = "usr/share/doc/python3.11/html"


def addresses(files: Path) -> Works:
    for path in sorted(files.glob("package/data/*.txt")):
        text = re.sub(r"[(\[](Applause|Laughter)\.?[)\]]", "", _text(path), flags=re.I)
        yield path.stem, cleaning.regroup(text, random.Random(path.stem))


def inaugurals(files: Path) -> Works:
    for path in sorted(files.glob(f"{CORPORA}/inaugural/*.txt")):
        yield path.stem, [line for line in map(cleaning.tidy, _text(path).splitlines()) if line and line.isascii()]


def moby_dick(files: Path) -> Works:
    for path in sorted(files.glob("package/data/chapter_*.txt")):
        yield path.stem, _unstressed(cleaning.blocks(_text(path)))


def novels(files: Path) -> Works:
    """In parts of 100 paragraphs. One in ten keeps hard line breaks, as users' text files do."""
    for path in sorted(files.glob(f"{CORPORA}/gutenberg/*.txt")):
        if path.name.startswith(_NOVELISTS):
            paragraphs = _unstressed(cleaning.blocks(_text(path))[1:])
            for first in range(0, len(paragraphs), 100):
                part = paragraphs[first : first + 100]
                yield f"{path.stem}-{first}", [textwrap.fill(p, 72) for p in part] if first % 1000 == 500 else part


def masc(files: Path) -> Works:
    folder = files / CORPORA / "masc_tagged"
    for line in _text(folder / "categories.txt").splitlines():
        name, _, genre = line.strip().rpartition(" ")
        if genre not in _LEFT_OUT_GENRES and (folder / name).is_file():
            paragraphs = map(cleaning.untag, cleaning.blocks(_text(folder / name)))
            yield name, [p for p in paragraphs if len(p) > 30 and p[-1] in '.?!"' and not cleaning.is_crude(p)]


def factbook(files: Path) -> Works:
    for name, fields in factbook_entries(files):
        wanted = ("Background", "Economy - overview", "Demographic profile")
        texts = [text for key, text in fields.items() if key.endswith(wanted)]
        yield name, [cleaning.tidy(paragraph) for text in texts for paragraph in text.split("++") if paragraph.strip()]


def jargon(files: Path) -> Works:
    text = gzip.decompress((files / "usr/share/doc/jargon-text/jargon.txt.gz").read_bytes()).decode()
    plain = (re.sub(r"^(\d+\. )?(\[.*?\] )?|[{}]", "", block) for block in cleaning.blocks(text))
    paragraphs = [paragraph for paragraph in plain if cleaning.is_prose(paragraph)]
    for first in range(0, len(paragraphs), 40):
        yield str(first), paragraphs[first : first + 40]


def python_docs(files: Path) -> Works:
    """Without the questions and answers, which are kept for scoring."""
    return _pages(files / _PYTHON_DOCS, "tutorial/*", "howto/*", "reference/*", "library/*", "glossary")


def django_docs(files: Path) -> Works:
    folders = "intro", "topics", "howto", "faq", "misc", "internals"
    return _pages(files / "usr/share/doc/python-django-doc/html", *(f"{folder}/**/*" for folder in folders))


def rust_book(files: Path) -> Works:
    return _pages(files / "usr/share/doc/rust-doc/html/book", "ch*")


def python_source(files: Path) -> Works:
    for path in sorted(files.glob("usr/lib/python3.11/*.py")):
        if not path.name.startswith("_"):
            yield path.stem, re.split(r"\n\n(?=\n*(?:    )?(?:def|class) )", _text(path))


def python_answers(files: Path) -> Iterator[Record]:
    """Questions from Python's FAQ, each with the prose that its answer opens with."""
    for path in sorted((files / _PYTHON_DOCS / "faq").glob("*.html")):
        for heading, body in re.findall(r"<h[23]>([^\n]*?)</h[23]>((?:\s*<p>.*?</p>)+)", _text(path), re.S):
            question, answer = cleaning.strip_tags(heading).rstrip("¶"), "\n\n".join(cleaning.html_prose(body))
            if question.endswith("?") and answer:
                yield {"prompt": question, "text": answer}


def small_talk(files: Path) -> Iterator[Record]:
    for topic in ("conversations", "greetings", "food", "science", "sports", "literature", "history", "trivia"):
        for talk in _text(files / f"chatterbot_corpus/data/english/{topic}.yml").split("\n- - ")[1:]:
            lines = [cleaning.tidy(line).strip("'\"") for line in talk.split("\n  - ")]
            pairs = zip(lines[::2], lines[1::2], strict=False)
            if messages := [turn for said, reply in pairs for turn in (user(said), assistant(reply))]:
                yield {"messages": messages}


def _pages(folder: Path, *patterns: str) -> Works:
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern + ".html")):
        yield str(path.relative_to(folder)), cleaning.html_prose(_text(path))


def _unstressed(paragraphs: list[str]) -> list[str]:
    return [p.replace("_", "").replace("`", "'") for p in paragraphs if not p.isupper() and not cleaning.is_crude(p)]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        return path.read_text(encoding="latin-1")
