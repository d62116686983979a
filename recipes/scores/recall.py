"""Recall by distance and style, and the same with global attention removed."""

import dataclasses
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

import rorqual
from recipes import records
from recipes.public.cleaning import sentences
from recipes.records import Record, assistant, system, user
from recipes.scores.chat import QUESTIONS
from recipes.scores.subject import Subject, share, show
from rorqual.api.inside import engine_around
from rorqual.engine.plan import Limits, make_plan
from rorqual.evaluation.scores import tokenizer_of

STYLES = ("chat", "document", "monotony", "system", "distractors")
DISTANCES, QUICK_DISTANCES = (150, 500, 1000, 2000, 3000, 4000), (200, 1000, 4000)

_NUMBERS = [str(number) for number in range(1000, 100_000, 37)]
_NAMES = ["Biscuit", "Marigold", "Thaddeus", "Pickle", "Juniper", "Oswin", "Nutmeg", "Philippa", "Zorblat", "Waffles"]
_WORDS = ["lantern", "marmalade", "tundra", "saffron", "compass", "velvet", "pebble", "harbor", "walnut", "thimble"]
_TOWNS = ["Tromso", "Valparaiso", "Ljubljana", "Timbuktu", "Dunedin", "Galway", "Porto", "Halifax", "Bergen"]
_FACTS = (
    (
        "Quick note before anything else: the bike lock combination is {}.",
        "What's the bike lock combination?",
        _NUMBERS,
    ),
    ("We've got a ferret at home and his name is {}.", "What's our ferret's name?", _NAMES),
    ("Hang on to this for me. The clubhouse password is {}.", "I've lost the clubhouse password, what was it?", _WORDS),
    ("These days I live in {}, near the station.", "Can you say where I live?", _TOWNS),
    ("Jot this down: my library card number is {}.", "Right, so what was my library card number?", _NUMBERS),
    ("In case it matters, the name of the lighthouse keeper is {}.", "What's the lighthouse keeper called?", _NAMES),
    ("Tonight's watchword is {}; keep it safe.", "Which watchword did I give you?", _WORDS),
    ("The wifi at the cabin uses the password {}.", "How do I get on the cabin wifi? What's the password?", _WORDS),
    ("You should know our new boat is called {}.", "Remind me, what did we call the boat?", _NAMES),
    ("For the form: my locker is number {}.", "Which number is my locker?", _NUMBERS),
    ("My sister has just moved to {}.", "Where has my sister moved to?", _TOWNS),
    ("The pass key is {}. Remember it.", "What is the pass key?", _NUMBERS),
    ("We settled on {} as the project's code name.", "And the project's code name was what, again?", _WORDS),
    ("{} gets you through the side gate, should you ever need it.", "What gets me through the side gate?", _NUMBERS),
    ("After a long argument the kids picked {} for the tortoise's name.", "What is the tortoise called?", _NAMES),
    ("Our accountant, {}, is away until Thursday.", "Who is our accountant?", _NAMES),
    ("The courier left parcel {} with the neighbours.", "What was the number of the parcel?", _NUMBERS),
    ("Type {} when the till asks for the override code.", "What's the override code for the till?", _NUMBERS),
    ("This year the chess congress meets in {}, of all places.", "Which town hosts the chess congress?", _TOWNS),
    ("Everyone at the allotments knows my grandad as {}.", "What do they call my grandad?", _NAMES),
    ('The backup drive unlocks with "{}", all lower case.', "What unlocks the backup drive?", _WORDS),
    ("Reception gave me {} as a claim number, so don't lose it.", "I need my claim number. What is it?", _NUMBERS),
    ("It was in {} that my parents first met.", "Where did my parents meet?", _TOWNS),
    ("Staging runs on a machine that we named {} last spring.", "What's the staging machine's name?", _NAMES),
    ("Crossword answer for nine across: {}", "What was the answer for nine across?", _WORDS),
    ("The ferry docks at {} before it turns for home.", "Where does the ferry dock?", _TOWNS),
    ("Say {} to the doorman and he'll let you in.", "What should I say to the doorman?", _WORDS),
    ("My insurance policy, number {}, runs out in the autumn.", "Tell me my insurance policy number.", _NUMBERS),
    ("{} will be looking after the bees while we're away.", "Who's looking after the bees?", _NAMES),
    ("They've switched the studio's entry word over to {} as of today.", "Entry word for the studio?", _WORDS),
    ("The meter showed {} when I read it this morning.", "What was the meter reading?", _NUMBERS),
)
_MONOTONY = ("The river flows past the mill.", "Clouds drift over the hills.", "A cart rolls down the lane.")

Case = tuple[str, int, str, list[Record], str]
"""A style, a distance, the planting, the conversation and the value that must be in the answer."""


def measure(subject: Subject) -> dict:
    return _score(subject.engine, list(_cases(subject, 2 if subject.quick else 14)))


def without_global_attention(subject: Subject) -> dict:
    """Every indexer selects nothing, so only the windows are left."""
    info = subject.engine.info
    with subject.loader(drafter=False) as loader:

        class Windowed(type(loader.numerics.ops)):
            def locate(self, picks, columns):
                return torch.full_like(picks, -1)

        loader = dataclasses.replace(loader, numerics=dataclasses.replace(loader.numerics, ops=Windowed()))
        plan = make_plan(loader, Limits(info.max_model_len, info.max_num_seqs))
        with engine_around(loader.load(), plan, tokenizer_of(subject.engine)) as engine:
            return _score(engine, list(_cases(subject, 1 if subject.quick else 4)))


def _score(engine: rorqual.Engine, cases: list[Case]) -> dict:
    outputs = engine.generate_many([messages for *_, messages, _ in cases], max_tokens=40, temperature=0)
    groups, wordings, shown = defaultdict(list), defaultdict(list), defaultdict(int)
    for (style, distance, plant, messages, value), output in zip(cases, outputs, strict=True):
        right = value.lower() in output.text.lower()
        for group in ("all", f"distance_{distance}", style):
            groups[group].append(right)
        wordings[plant].append(right)
        shown[right] += 1
        if shown[right] <= (2 if right else 6):
            show(f"{style} at {distance}, wanting {value}", messages[-1]["content"][-60:], output.text)
    for plant in sorted(wordings, key=lambda plant: share(wordings[plant]))[:4]:
        show("among the worst wordings", plant, share(wordings[plant]))
    return {group: share(groups[group]) for group in sorted(groups, key=lambda name: (name in STYLES, len(name)))}


def _cases(subject: Subject, repeats: int) -> Iterator[Case]:
    rng, tokenizer, facts = random.Random(0), tokenizer_of(subject.engine), itertools.cycle(_FACTS)
    paths = sorted((subject.heldout or subject.public / "heldout").glob("*.jsonl*"))
    paragraphs = [text for path in paths for record in records.read(path) for text in record["text"].split("\n\n")]
    paragraphs = [text for text in paragraphs if len(text) < 1200]

    def count(text: str) -> int:
        return len(tokenizer.encode_plain(text))

    for distance, style in itertools.product(QUICK_DISTANCES if subject.quick else DISTANCES, STYLES):
        for _ in range(repeats):
            plant, question, values = next(facts)
            value = rng.choice(values)
            rivals = rng.sample([fact for fact in _FACTS if fact[0] != plant], 3 * (style == "distractors"))
            others = [text.format(rng.choice([v for v in pool if v != value])) for text, _, pool in rivals]
            room = distance - count(question) - sum(count(text) + 10 for text in others) - 20
            messages = _lay_out(style, plant.format(value), question, others, room, paragraphs, count, rng)
            yield style, distance, plant, messages, value


def _lay_out(
    style: str,
    plant: str,
    question: str,
    others: list[str],
    room: int,
    paragraphs: list[str],
    count: Callable[[str], int],
    rng: random.Random,
) -> list[Record]:
    """The fact, `room` tokens of filler, and the question."""
    if style in ("document", "monotony"):
        prose = (line for _ in itertools.count() for line in sentences(rng.choice(paragraphs)))
        lines = _within(prose if style == "document" else itertools.cycle(_MONOTONY), lambda s: count(" " + s), room)
        return [user(" ".join([plant, *lines]) + "\n\n" + question)]
    talk = ((rng.choice(QUESTIONS), " ".join(sentences(rng.choice(paragraphs))[:3])) for _ in itertools.count())
    exchanges = _within(talk, lambda pair: count(pair[0]) + count(pair[1]) + 4, room)
    for text in others:
        exchanges.insert(rng.randint(0, len(exchanges)), (text, "Righto."))
    opening = [system(plant)] if style == "system" else [user(plant), assistant("Fine, I have that.")]
    return [*opening, *(turn for said, reply in exchanges for turn in (user(said), assistant(reply))), user(question)]


def _within(pieces: Iterator, cost: Callable, room: int) -> list:
    kept = []
    for piece in itertools.islice(pieces, 2000):
        if room < 30:
            break
        if (size := cost(piece)) <= room:
            kept.append(piece)
            room -= size
    return kept
