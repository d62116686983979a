"""Facts to plant. Values are random, so only copying answers a question, and keys differ within a conversation."""

import re
from dataclasses import dataclass

from recipes.synthetic.phrasebook import PHRASES, Phrasebook, Slots, capitalised, listed

_RELATIONS = PHRASES["facts"]["relations"]
_KEYS = {kind: listed(keys) for kind, keys in PHRASES["facts"]["keys"].items()}
_KEY_KINDS = [*_KEYS, *["digits"] * 6, *["secret"] * 4, "code", *["anything"] * 6]
_QUOTABLE = ("secret", "code", "phrase", "title", "anything", "digits", "pet_name")


@dataclass(frozen=True)
class Fact:
    key: str
    """Equal for facts that would contradict each other."""
    value: str
    statement: str
    """Without a capital or a full stop."""
    question: str
    """Without a capital."""
    answer: str
    echo: str
    """The fact as the assistant would restate it."""
    outdated: str | None
    """A statement with another value, for this one to correct."""

    def planted(self, book: Phrasebook, wording: str = "planting") -> str:
        upper = self.statement if self.statement.startswith(self.value) else capitalised(self.statement)
        return book.draw(wording, s=self.statement, S=upper)

    def asked(self, book: Phrasebook) -> str:
        return book.carelessly(book.draw("asking", q=self.question, Q=capitalised(self.question)))


def draw_facts(book: Phrasebook, count: int) -> list[Fact]:
    """Often a fact has the form of the one before, so that only the key tells them apart."""
    facts: dict[str, Fact] = {}
    form, alike = None, book.rng.choice((0, 0, 0.3, 0.8))
    while len(facts) < count:
        if form is None or not book.chance(alike):
            form = book.rng.choice(_RELATIONS if book.chance(0.42) else _KEY_KINDS)
        fact = _keyed(book, form, alone=count == 1) if isinstance(form, str) else _related(book, *form)
        if not any(fact.key in key or key in fact.key for key in facts):
            facts[fact.key] = fact
    return list(facts.values())


def _related(book: Phrasebook, kind: str, statement: str, question: str, answer: str) -> Fact:
    slots = Slots(book, {"v": book.draw("rare" if kind in ("food", "job", "hobby") and book.chance(0.2) else kind)})
    reply, said, asked = capitalised(slots.fill(answer)), slots.fill(statement), slots.fill(question)
    if book.chance(0.12):
        asked = book.fill("[do you remember|remind me|tell me|I forgot|can you recall][,|:] {q}", q=asked)
    key = _identity(Slots(book, slots | {"v": ""}).fill(answer.partition("{v}")[0]))
    return Fact(key, slots["v"], said, asked + "?", reply, reply, _outdated(book, statement, slots, kind))


def _keyed(book: Phrasebook, kind: str, *, alone: bool) -> Fact:
    key = book.fill(book.rng.choice(_KEYS[kind]))
    owner = "the" if re.search(" (of|for|to) ", key) and book.chance(0.9) else book.draw("owner")
    kind = "anything" if book.chance(0.15) else kind
    value = book.draw(kind)
    mark = book.rng.choice(('"', '"', "'", "**")) if kind in _QUOTABLE and book.chance(0.12) else ""
    slots, statement = Slots(book, {"key": f"{owner} {key}", "v": mark + value + mark}), book.template("statement")
    wanted = f"{book.rng.choice(('my', 'the')) if owner in ('my', 'the', 'our') and book.chance(0.15) else owner} {key}"
    if alone and book.chance(0.25):
        wanted = _loosely(book, owner, key)
    question = book.draw("question", key=wanted)
    if alone and book.chance(0.05):
        question, wanted = book.draw("vague_question"), slots["key"]
    answer, echo = (
        capitalised(f"{re.sub('^(my|our) ', 'your ', name)} is {slots['v']}.") for name in (wanted, slots["key"])
    )
    question += "" if question.endswith((".", f"{wanted} is")) else "?"
    outdated = _outdated(book, statement, slots, kind)
    return Fact(_identity(slots["key"]), slots["v"], slots.fill(statement), question, answer, echo, outdated)


def _loosely(book: Phrasebook, owner: str, key: str) -> str:
    """The key as someone might misremember it, which is clear enough when there is only one fact."""
    head = re.split(" (?:of|for|to) ", key)[0]
    if re.search("code|number|key|PIN|word|combination", head) and book.chance(0.4):
        return book.fill("the [|secret ][code|number|password|key|word|secret]")
    return f"{owner} {head if head != key else head.split()[-1]}"


def _outdated(book: Phrasebook, statement: str, slots: Slots, kind: str) -> str | None:
    return Slots(book, slots | {"v": book.draw(kind)}).fill(statement) if book.chance(0.05) else None


def _identity(key: str) -> str:
    """The key between spaces, without its owner, its verb or British spelling."""
    words = re.sub(r"^(my|your|our|the) | is( \w+)?$", "", key.lower())
    return f" {words.replace('our', 'or')} "
