"""Crosses templates with topics to make scripts."""

import random
import re
from collections import defaultdict
from itertools import accumulate
from pathlib import Path

from recipes.teacher import templates
from recipes.teacher.scripts import DOCUMENT, END, START
from recipes.teacher.topics import bare, plural

KINDS = {
    "idea": 15, "object": 10, "animal": 10, "nature": 10, "figure": 7, "country": 7, "dish": 5, "food": 4, "city": 3,
    "place": 3, "history": 3, "material": 3, "plant": 3, "body": 2, "illness": 2, "hobby": 3, "field": 3, "job": 3,
    "person": 2, "site": 1, "feeling": 1,
}  # fmt: skip
NAMED = {"figure", "country", "city", "place", "history"}
PROSE_SHARE = 0.095  # Of scripts. Prose is long, so this is about a fifth of the tokens.
MULTI_TURN_SHARE = 0.25

# Without a system turn the teacher often speaks as the user. One this short costs nine tokens and is enough.
BRIEF, HELPFUL, WRITER = "Be brief.", "You are a helpful assistant.", "You are a storyteller."
# The weight, the templates (None for those of the topic), the system turn, and the stretches that may answer.
REQUESTS = [
    (56, None, BRIEF, "brief brief brief brief brief answer"),
    (18, templates.OPEN, BRIEF, "brief brief brief brief brief answer"),
    (4, templates.EVERYDAY, BRIEF, "brief"),
    (3.5, templates.LISTS, BRIEF, "answer long"),
    (5, templates.STORIES, WRITER, "story"),
    (5, templates.CODE, BRIEF, "code"),
    (2, templates.REWRITES, HELPFUL, "brief"),
    (4, templates.GREETINGS, HELPFUL, "chat"),
    (2.5, templates.SMALL_TALK, HELPFUL, "chat"),
]


class Prompts:
    """A line of `topics` is a phrase and, after a tab, its kind; the most common of each kind come first."""

    def __init__(self, topics: Path) -> None:
        self.topics = defaultdict(list)
        for line in filter(str.strip, topics.read_text(encoding="utf-8-sig").splitlines()):
            phrase, _, kind = line.strip().partition("\t")
            if (kind := kind or "idea") not in KINDS:
                raise ValueError(f"{topics}: the kind of {phrase!r} is {kind!r}, not one of {', '.join(KINDS)}")
            self.topics[kind].append(phrase)
        if not self.topics:
            raise ValueError(f"{topics} lists no topics")
        self.zipf = {k: list(accumulate(1 / (rank + 25) for rank in range(len(v)))) for k, v in self.topics.items()}

    def _topic(self, rng: random.Random) -> tuple[str, dict[str, str]]:
        [kind] = rng.choices(list(self.topics), [KINDS[kind] for kind in self.topics])
        it, other = rng.choices(self.topics[kind], cum_weights=self.zipf[kind], k=2)
        many, are, do = (plural(bare(it)), "are", "do") if it.startswith(("a ", "an ")) else (it, "is", "does")
        words = {"it": it, "bare": bare(it), "many": many, "are": are, "do": do, "other": other}
        return kind, words | {"user": expand("{name}", {}, rng), "title": bare(it).title()}

    def _exchange(self, rng: random.Random, lines: str | None, stretches: str) -> str:
        kind, words = self._topic(rng)
        if lines is None:
            general = templates.ANY_TOPIC + ("" if kind in NAMED else templates.COMMON_NOUN)
            own = kind == "figure" or rng.random() < (0.65 if kind in NAMED else 0.15 if kind == "idea" else 0.4)
            lines = templates.BY_KIND[kind] if own else general
        request, _, opening = expand(lines, words, rng).partition(" => ")
        return f"\n{START}user\n{request}{END}\n{START}assistant\n{opening}<{rng.choice(stretches.split())}>{END}"

    def conversation(self, rng: random.Random) -> str:
        [(_, lines, system, stretches)] = rng.choices(REQUESTS, [weight for weight, *_ in REQUESTS])
        script = f"«{START}system\n{system}{END}»" + self._exchange(rng, lines, stretches)
        greeted = lines is templates.GREETINGS
        if rng.random() < (0.6 if greeted else MULTI_TURN_SHARE):
            for _ in range(rng.choice((1, 1, 2, 3))):
                # Some turns change the subject, as people who try a model out do.
                if greeted or rng.random() < 0.3:
                    [(_, lines, _, stretches)] = rng.choices(REQUESTS[:6], [weight for weight, *_ in REQUESTS[:6]])
                    script += self._exchange(rng, lines, stretches.split()[0])
                else:
                    script += self._exchange(rng, templates.FOLLOW_UPS, "brief")
                greeted = False
            if rng.random() < 0.15:
                script += self._exchange(rng, templates.FAREWELLS, "chat")
        return script

    def prose(self, rng: random.Random) -> str:
        kind, words = self._topic(rng)
        fitting = [lines for kinds, lines in templates.PROSE.items() if kind in kinds.split()] or [templates.PROSE[""]]
        opening = expand(rng.choice(fitting), words, rng)
        opening = re.sub(r"(^|»)[a-z]", lambda match: match[0].upper(), opening)
        return f"{DOCUMENT}{opening}<prose>{END}"

    def script(self, rng: random.Random) -> str:
        return self.prose(rng) if rng.random() < PROSE_SHARE else self.conversation(rng)


def expand(lines: str, words: dict[str, str], rng: random.Random) -> str:
    """Picks one of `lines` and resolves its braces, innermost first."""

    def resolve(match: re.Match) -> str:
        name = match[1]
        if "|" in name:
            return rng.choice(name.split("|"))
        return words[name] if name in words else f"{{{templates.WORDS[name]}}}"

    text, count = rng.choice([line for line in lines.splitlines() if line]), 1
    while count:
        text, count = re.subn(r"\{([^{}]*)\}", resolve, text)
    return text.replace("¶", "\n")
