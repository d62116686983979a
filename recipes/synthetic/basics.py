"""What people try first and the teacher rarely writes: greetings, who the model is, capitals, words and thinking."""

from recipes.public.cleaning import sentences
from recipes.records import Record, assistant, system, user
from recipes.synthetic.material import Exchange, Material
from recipes.synthetic.phrasebook import PHRASES, Phrasebook, Slots, capitalised

_EFFORTS = (None, None, None, "low", "max")
_WITH_ARTICLE = ("United ", "Netherlands", "Philippines", "Czech ", "Dominican ", "Central African", "Middle ", "DRC")


def record(book: Phrasebook, material: Material) -> Record:
    opening = [system(book.draw("persona"))] if book.chance(0.2) else []
    if book.chance(0.13):
        said, reply = _exchange(book, material, taught=200)
        quoted = '"' + sentences(said)[0][:160] + '"'
        answer = assistant(reply) | {"reasoning_content": book.draw("thought", quoted=quoted)}
        effort = book.rng.choice(_EFFORTS)
        return {"messages": [*opening, user(said), answer]} | ({"reasoning_effort": effort} if effort else {})
    turns = book.rng.choice((1, 1, 1, 2, 3))
    exchanges = [_exchange(book, material, taught=40 if opening else 15 * (turns > 1)) for _ in range(turns)]
    return {"messages": opening + [turn for said, reply in exchanges for turn in (user(said), assistant(reply))]}


def pleasantry(book: Phrasebook) -> Exchange:
    slots = Slots(book)
    said, reply = map(slots.fill, book.rng.choice(PHRASES["basics"]["exchanges"]))
    return capitalised(said) if book.chance(0.75) else said, reply


def _exchange(book: Phrasebook, material: Material, taught: int) -> Exchange:
    """`taught` weighs the teacher's exchanges against 100 for all the others."""
    kind = book.rng.choices(("pleasantry", "country", "word", "taught"), (30, 40, 30, taught))[0]
    if kind == "pleasantry":
        return pleasantry(book)
    if kind == "taught":
        return book.rng.choice(material.exchanges)
    said, reply = _geography(book, material.countries) if kind == "country" else _definition(book, material.words)
    return book.typed(said), capitalised(reply)


def _geography(book: Phrasebook, countries: list[Record]) -> Exchange:
    """Large countries and those of Europe are asked about most."""
    weights = [min(c["population"], 6e7) ** 0.5 * (3 if c["region"] == "Europe" else 1) for c in countries]
    country = book.rng.choices(countries, weights)[0]
    name, people = country["name"], country["population"]
    rounded = f"{people / 1e6:.0f} million" if people > 2e6 else f"{round(people, 2 - len(str(people))):,}"
    nation, region = ("the " * place.startswith(_WITH_ARTICLE) + place for place in (name, country["region"]))
    slots = Slots(book, country | {"nation": nation, "region": region, "people": rounded})
    if country["background"] and book.chance(0.04):
        return book.draw("describe_country", nation=slots["nation"]), country["background"]
    _, question, answer = book.rng.choice([row for row in PHRASES["basics"]["geography"] if slots[row[0]]])
    return slots.fill(question), slots.fill(answer)


def _definition(book: Phrasebook, words: list[Record]) -> Exchange:
    entry = book.rng.choice(words[: book.rng.choice((2000, 6000, 18_000))])
    word, meaning = entry["word"], entry["definition"]
    if entry["part"] == "noun" and meaning.startswith(("a ", "an ")) and book.chance(0.5):
        return book.fill("what is a/an {w}?", w=word), book.fill("a/an {w} is {m}.", w=word, m=meaning)
    return book.draw("define", term=word), f'The word "{word}" means {"to " * (entry["part"] == "verb")}{meaning}.'
