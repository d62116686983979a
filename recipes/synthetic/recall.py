"""Conversations that plant facts and ask for them later.

An answer restates the key before the value, so that finding the value is a matter of matching the last few tokens.
Everything but the filler is drawn first, and the filler gets the tokens that are left.
"""

import dataclasses
from collections.abc import Callable

from recipes import records
from recipes.records import Record, assistant, system, user
from recipes.synthetic.facts import Fact, draw_facts
from recipes.synthetic.filler import Filler
from recipes.synthetic.material import TURN_TOKENS
from recipes.synthetic.phrasebook import Phrasebook
from recipes.synthetic.tools import preamble

_FACT_TOKENS = 55
"""Roughly what planting a fact, asking for it and answering take."""
_CALL_TOKENS = 300
"""More than the schema, request and call that put a document in a tool's result."""
_SLACK_TOKENS = 16
"""For the start token, and for pieces that take more tokens joined than apart."""

Turns = list[Record]


class Recall:
    def __init__(self, book: Phrasebook, filler: Filler, count: Callable[[str], int]) -> None:
        self._book, self._rng, self._filler, self._count = book, book.rng, filler, count

    def record(self, tokens: int, single: float) -> Record:
        """A document of at most `tokens`. With probability `single` it has just one fact."""
        most = min(18, tokens // _FACT_TOKENS)
        wanted = 1 if most < 2 or self._book.chance(single) else self._rng.randint(max(2, most // 2), most)
        style = self._rng.choices((self._chat, self._document, self._text), (54, 39, 7))[0]
        while (record := style(draw_facts(self._book, wanted), tokens - _SLACK_TOKENS)) is None:
            wanted = max(1, wanted - 1)
        return record

    def _chat(self, facts: list[Fact], tokens: int) -> Record | None:
        book, rng, opening, questions = self._book, self._rng, [], self._questions(facts)
        if book.chance(0.16):
            told, facts = facts[:3], facts[3:]
            lines = [book.draw("persona"), *(fact.planted(book) for fact in told)]
            opening = [system(rng.choice(" \n").join(lines[rng.randint(0, 1) :]))]
        elif book.chance(0.15):
            opening = [system(book.draw("persona"))]
        plants, places = self._plants(facts), {}
        spare = tokens - self._cost(opening, *(turns for _, turns in plants), *(turns for _, turns in questions))
        if spare < 0:
            return None
        exchanges, timeline = self._filler.exchanges(spare), []
        for place, (told, turns) in zip(self._places(len(plants)), plants, strict=True):
            places |= dict.fromkeys(told, place)
            if exchanges and book.chance(0.1):  # Said in passing, before a question about something else.
                said, reply = exchanges.pop()
                turns = [user(f"{turns[0]['content']} {said}"), assistant(reply, scored=False)]
            timeline.append((place, turns))
        for index, (said, reply) in enumerate(exchanges):
            timeline.append(((index + 0.5) / len(exchanges), [user(said), assistant(reply, scored=False)]))
        early = rng.choice((0, 0, 0.5)) if len(questions) > 1 else 0
        for number, (fact, turns) in enumerate(questions):
            timeline.append((rng.uniform(places.get(fact, 0), 1) if number and book.chance(early) else 1, turns))
        timeline.sort(key=lambda entry: entry[0])
        return {"messages": opening + [message for _, turns in timeline for message in turns]}

    def _plants(self, facts: list[Fact]) -> list[tuple[list[Fact], Turns]]:
        """Exchanges that plant one fact or a few, in an order that puts corrections last."""
        book, plants, left = self._book, [], [fact for fact in facts if not fact.outdated]
        for fact in (fact for fact in facts if fact.outdated):
            plants.append(([], [user(_before(fact).planted(book)), self._acknowledgement()]))
        while left:
            size = self._rng.choice((1, 1, 1, 2, 3, 6))
            told, left = left[:size], left[size:]
            # A model that restates a fact has a second copy of it, but users also supply replies that do not.
            echo = "Got it. " + " ".join(fact.echo for fact in told)
            reply = assistant(echo) if book.chance(0.25) else self._acknowledgement()
            plants.append((told, [user(self._together(told)), reply]))
        for fact in (fact for fact in facts if fact.outdated):
            plants.append(([fact], [user(fact.planted(book, "correction")), self._acknowledgement()]))
        return plants

    def _together(self, facts: list[Fact]) -> str:
        if len(facts) in (2, 3) and self._book.chance(0.35):
            statement = ", ".join(fact.statement for fact in facts[:-1]) + " and " + facts[-1].statement
            return dataclasses.replace(facts[0], statement=statement).planted(self._book)
        return self._rng.choice("  \n").join(fact.planted(self._book) for fact in facts)

    def _document(self, facts: list[Fact], tokens: int) -> Record | None:
        book, rng = self._book, self._rng
        (_, (question, answer)), *later = self._questions(facts)
        opening = [system(book.draw("persona"))] if book.chance(0.15) else []
        heading = book.draw("opening") + rng.choice((" ", "\n", "\n\n")) if book.chance(0.45) else ""
        layout = rng.choices(("end", "start", "next", "system", "tool"), (60, 8, 20, 6, 6 * (tokens > 1500)))[0]
        reply, gap = self._acknowledgement(), rng.choice((" ", "\n", "\n\n", "\n\n"))
        fixed = self._cost(opening, [question, answer, user(heading), reply], *(turns for _, turns in later))
        fixed += (self._count(preamble()) + _CALL_TOKENS) * (layout == "tool")
        body = self._passage(facts, tokens - fixed)
        if body is None:
            return None
        record, asked, text = {}, question["content"], heading + body
        if layout == "end":
            turns = [*opening, user(text + gap + asked)]
        elif layout == "start":
            turns = [*opening, user(f"{asked}\n\n{text}")]
        elif layout == "next":
            turns = [*opening, user(text), reply, question]
        elif layout == "system":
            turns = [system(text), question]
        else:
            path, schema = book.draw("file"), {"type": "object", "properties": {"path": {"type": "string"}}}
            record["tools"] = [records.tool("read_file", "Read a file.", schema)]
            call = records.call("read_file", {"path": path})
            turns = [*opening, user(f"Read {path}."), call, records.result(body), reply, question]
        return record | {"messages": [*turns, answer, *(message for _, exchange in later for message in exchange)]}

    def _text(self, facts: list[Fact], tokens: int) -> Record | None:
        """The same without the chat format, for raw prompts. All of it is scored."""
        book, form = self._book, self._rng.choice(("{} {}", "{}\n{}", "Question: {}\nAnswer: {}", "Q: {}\nA: {}"))
        ending = "".join(
            "\n\n" + form.format(book.typed(fact.question), fact.answer) for fact in self._rng.sample(facts, len(facts))
        )
        body = self._passage(facts, tokens - self._count(ending), natural=book.chance(0.75))
        return None if body is None else {"text": body + ending}

    def _passage(self, facts: list[Fact], tokens: int, *, natural: bool = False) -> str | None:
        book = self._book
        lines = [_before(fact).planted(book) for fact in facts if fact.outdated]
        lines += [fact.planted(book) for fact in facts if not fact.outdated]
        lines += [fact.planted(book, "correction") for fact in facts if fact.outdated]
        spare = tokens - sum(self._count(line) + 1 for line in lines)
        if spare < 0:
            return None
        pieces, separator = self._filler.passage(spare, natural=natural)
        size = len(pieces)
        for place, line in reversed(list(zip(self._places(len(lines)), lines, strict=True))):
            pieces.insert(round(place * size), line)
        return separator.join(pieces)

    def _places(self, count: int) -> list[float]:
        """Ascending shares of the filler that come before each plant. Far is harder, so early places are favoured."""
        reach = self._rng.choice((0.1, 1, 1, 1))
        places = sorted(self._rng.uniform(0, reach) for _ in range(count))
        return [0, *places[1:]][:count] if self._book.chance(0.45) else places

    def _questions(self, facts: list[Fact]) -> list[tuple[Fact, Turns]]:
        """A few facts are left as distractors."""
        asked = self._rng.sample(facts, len(facts) - self._rng.randint(0, len(facts) // 4))
        return [(fact, [user(fact.asked(self._book)), assistant(fact.answer)]) for fact in asked]

    def _acknowledgement(self) -> Record:
        return assistant(self._book.draw("acknowledgement"), scored=False)

    def _cost(self, *groups: Turns) -> int:
        return sum(self._count(m["content"]) + TURN_TOKENS[m["role"]] for turns in groups for m in turns)


def _before(fact: Fact) -> Fact:
    return dataclasses.replace(fact, statement=fact.outdated)
