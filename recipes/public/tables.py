"""Words, names and countries, from which conversations are made by program."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from recipes.public import cleaning
from recipes.records import Record

PARTS_OF_SPEECH = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}
_NOT_COUNTRIES = ("meta", "oceans", "world", "antarctica")


def words(files: Path) -> list[Record]:
    """WordNet's single words, commonest first, each with the definition of its first sense."""
    folder, counts, found = files / "usr/share/wordnet", Counter(), []
    for line in _lines(folder / "cntlist.rev"):
        sense, _, count = line.split()
        word, _, kind = sense.partition("%")
        counts[word, PARTS_OF_SPEECH[kind[0]]] += int(count)
    for part in ("noun", "verb", "adj", "adv"):
        senses = {line[:8]: line for line in _lines(folder / f"data.{part}")}
        for line in _lines(folder / f"index.{part}"):
            fields = line.split()
            word, sense = fields[0], senses[fields[-int(fields[2])]]
            # A name is listed in lower case too, but its sense spells it with a capital.
            if re.fullmatch("[a-z]{3,14}", word) and re.search(rf" {word}(\(\w+\))? ", sense.partition("|")[0]):
                gloss = sense.partition(" | ")[2]
                definition = cleaning.tidy(re.sub(r"\(.*?\)", "", gloss).split(";")[0].split('"')[0]).rstrip(":,. ")
                if definition and not cleaning.is_crude(f"{word} {gloss}") and "offensive" not in gloss:
                    found.append({"word": word, "part": part, "count": counts[word, part], "definition": definition})
    return sorted(found, key=lambda entry: -entry["count"])


def proper_names(wordnet: Path, names: Path) -> Iterator[Record]:
    """First names from a list of them, and surnames and cities from WordNet's instances."""
    first = {name.strip() for file in ("female.txt", "male.txt") for name in _lines(names / file)}
    found = {"first": {name for name in first if name.isalpha()}, "surname": set(), "city": set()}
    for line in _lines(wordnet / "usr/share/wordnet/data.noun"):
        head, _, gloss = line.partition(" | ")
        _, topic, _, _, name, *_ = head.split()
        if " @i " in head and re.fullmatch("[A-Z][a-z]{2,}(_[A-Z][a-z]+)?", name):
            if topic == "18" and "_" not in name:
                found["surname"].add(name)
            elif topic == "15" and re.search(r"\b(city|town|capital)\b", gloss):
                found["city"].add(name.replace("_", " "))
    for kind, entries in found.items():
        yield from ({"kind": kind, "name": name} for name in sorted(entries) if not cleaning.is_crude(name))


def factbook_entries(files: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each country's name, and its texts by their path, such as "Government/Capital/name"."""
    for path in sorted(files.glob("package/*/*.json")):
        if path.parent.name not in _NOT_COUNTRIES:
            fields = dict(_flatten(json.loads(path.read_text(encoding="utf-8")), ""))
            name = _first(fields.get("Government/Country name/conventional short form", "none"))
            name = _first(fields.get("Government/Country name/conventional long form", "")) if name == "none" else name
            if name and name != "none":
                yield name, fields


def countries(files: Path) -> Iterator[Record]:
    for name, fields in factbook_entries(files):
        people = re.match(r"[\d,]+(?![\d.])", fields.get("People and Society/Population", ""))
        if people and (capital := _first(fields.get("Government/Capital/name", ""))):
            background = cleaning.tidy(fields.get("Introduction/Background", "").replace("++", ""))
            yield {
                "name": name,
                "capital": capital,
                "population": int(people[0].replace(",", "")),
                "region": fields.get("Geography/Map references", "Europe" if name == "France" else ""),
                "language": re.match(r"([A-Z][a-z]+ ?)*", fields.get("People and Society/Languages", ""))[0].strip(),
                "background": " ".join(cleaning.sentences(background)[:3]),
            }


def _flatten(tree: Record, path: str) -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{path}/{key}")
        elif isinstance(value, str):
            yield path[1:], value


def _first(text: str) -> str:
    return re.split(r" \(|;| \+\+", text)[0].strip()


def _lines(path: Path) -> list[str]:
    """Without the licence at the top, whose lines are indented."""
    return [line for line in path.read_text(encoding="latin-1").splitlines() if line and line[0] != " "]
