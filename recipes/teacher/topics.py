"""Lists topics from WordNet 3.0: `python -m recipes.teacher.topics /usr/share/wordnet > topics.txt`.

A line is a noun phrase with its article ("a whale", "tea", "the sun"), a tab and a kind. The most common come first,
judged by WordNet's tag counts and by how often its definitions use the word.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# A noun's kind is that of the first of these among its ancestors, else that of its lexicographer file, else "idea".
ANCESTORS = {
    "illness": {"ill_health", "symptom"},
    "hobby": {"sport", "game", "dancing", "diversion"},
    "field": {"discipline"},
    "job": {"professional", "skilled_worker", "scientist", "creator", "entertainer", "communicator", "employee"},
    "dish": {"dish", "baked_goods", "beverage", "dessert", "condiment"},
    "nature": {"atmospheric_phenomenon", "celestial_body"},
    "site": {"building", "room", "place_of_business", "facility"},
}
FILES = {5: "animal", 6: "object", 8: "body", 12: "feeling", 13: "food", 17: "nature", 18: "person", 19: "nature"}
FILES |= {20: "plant", 27: "material"}
# WordNet's counts come from the press and from its own definitions, so what children ask about is put first by hand.
# A leading + stands for the indefinite article.
EVERYDAY = {
    "animal": """+dog +cat +whale +elephant +lion +tiger +bear +horse +bird +fish +dolphin +shark +bee +ant +spider
        +rabbit +fox +wolf +monkey +penguin +owl +eagle +frog +snake +turtle +butterfly +cow +pig +sheep +chicken +duck
        +mouse +giraffe +zebra +kangaroo +panda +octopus +bat +squirrel +dinosaur +crocodile +camel +blue_whale""",
    "dish": """tea coffee bread pizza pasta soup rice +cake +pancake +sandwich +salad +omelette +cookie +smoothie
        +burger ice_cream hot_chocolate lemonade toast curry sushi apple_pie +taco popcorn oatmeal spaghetti""",
    "food": """+apple +banana +egg milk cheese chocolate +potato +tomato +carrot +orange +strawberry honey sugar butter
        +onion +lemon garlic yogurt +avocado broccoli salmon breakfast""",
    "nature": """the_sun the_moon the_sky the_Earth the_ocean rain snow +rainbow +cloud +star +volcano +earthquake
        gravity lightning thunder wind +planet +black_hole Mars Jupiter Saturn Venus the_solar_system +galaxy +river
        +mountain +desert +forest fire light sound electricity photosynthesis evolution climate_change +atom DNA
        +hurricane +tornado +tide +glacier the_universe winter summer spring autumn""",
    "object": """+computer +car +bicycle +phone +airplane +book +train +camera +clock +guitar +piano +robot +battery
        +television +refrigerator +telescope +rocket +boat +bridge +magnet +light_bulb +laptop +engine +umbrella""",
    "idea": """love friendship happiness music art the_internet artificial_intelligence machine_learning democracy money
        time sleep exercise +dream inflation +algorithm +neural_network programming +database +website education +noun
        +verb +prime_number +triangle +poem freedom +tax +vaccine recycling social_media +language_model""",
    "hobby": """football chess running swimming cooking reading painting tennis basketball yoga gardening hiking
        photography cycling writing camping baseball golf drawing meditation""",
    "field": "physics biology chemistry history mathematics philosophy economics geography",
    "country": """France Japan the_United_States Germany Italy Spain China the_United_Kingdom India Canada Australia
        Brazil Russia Egypt Mexico""",
    "place": """Europe Africa Asia Antarctica Mount_Everest the_Pacific_Ocean the_Nile the_Sahara the_Amazon_rainforest
        the_Eiffel_Tower the_Great_Wall_of_China the_Grand_Canyon the_Alps the_Statue_of_Liberty""",
    "figure": """Albert_Einstein William_Shakespeare Isaac_Newton Napoleon Abraham_Lincoln Leonardo_da_Vinci Marie_Curie
        Charles_Darwin George_Washington Cleopatra Julius_Caesar Mozart Beethoven Mahatma_Gandhi Nelson_Mandela Plato
        Winston_Churchill Jane_Austen Charles_Dickens Pablo_Picasso Vincent_van_Gogh Galileo Thomas_Edison Aristotle
        Alan_Turing Martin_Luther_King Christopher_Columbus Neil_Armstrong Mark_Twain Nikola_Tesla Barack_Obama""",
    "history": """World_War_II World_War_I the_Roman_Empire the_French_Revolution the_Renaissance the_Cold_War
        ancient_Egypt ancient_Greece the_Industrial_Revolution the_American_Civil_War Christmas Halloween
        the_Olympic_Games the_moon_landing the_Great_Depression the_Middle_Ages""",
    "illness": "+cold +headache the_flu +fever +cough stress +sore_throat insomnia +allergy",
    "body": "the_heart the_brain blood the_skin the_immune_system the_stomach +lung +cell",
}
COUNTED = {"animal", "job", "person", "site", "object"}


@dataclass(frozen=True)
class Synset:
    file: int
    words: list[str]
    parents: list[str]
    named: bool
    links: int
    gloss: str


def _entries(path: Path) -> Iterator[str]:
    return (line for line in path.read_text().splitlines() if not line.startswith(" "))


def _synset(line: str) -> Synset:
    head, gloss = line.split(" | ", 1)
    fields = head.split()
    links = re.findall(r" (@i?) (\d{8}) n", head)
    words = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
    named = any(mark == "@i" for mark, _ in links)
    return Synset(int(fields[1]), words, [to for _, to in links], named, int(fields[4 + 2 * len(words)]), gloss)


def indefinite(noun: str) -> str:
    return f"an {noun}" if re.match(r"(?!uni|us[eu]|uti|eu|one)[aeiou]|hour|hon[eo][sr]|heir", noun) else f"a {noun}"


def bare(phrase: str) -> str:
    return re.sub(r"^(an?|the) ", "", phrase)


def plural(noun: str) -> str:
    rules = {
        r"(fish|sheep|deer|craft|series|species)$": r"\1", r"(?<!hu)man$": "men", "child$": "children",
        "person$": "people", "foot$": "feet", "tooth$": "teeth", r"\bgoose$": "geese", "mouse$": "mice",
        r"(kni|wi|li)fe$": r"\1ves", r"(l|ea|oa)f$": r"\1ves", "sis$": "ses", r"([^aeiou])y$": r"\1ies",
        r"(s|x|z|sh|ch|ato|hero|cano)$": r"\1es",
    }  # fmt: skip
    return next((re.sub(old, new, noun) for old, new in rules.items() if re.search(old, noun)), noun + "s")


def topics(folder: Path) -> list[tuple[str, str]]:
    synsets = {line[:8]: _synset(line) for line in _entries(folder / "data.noun")}
    senses = {f[0]: f[-int(f[2]) :] for f in map(str.split, _entries(folder / "index.noun"))}
    parts = ("verb", "adj", "adv")
    not_only_nouns = {line.split()[0] for part in parts for line in _entries(folder / f"index.{part}")}
    as_noun, otherwise, uses = Counter(), Counter(), Counter()
    for key, _, count in map(str.split, _entries(folder / "cntlist.rev")):
        word, sense = key.split("%")
        (as_noun if sense[0] == "1" else otherwise)[word] += int(count)
    for part in ("noun", *parts):
        for line in _entries(folder / f"data.{part}"):
            words = re.findall(r"[A-Za-z-]+|[^\w\s]", line.split(" | ", 1)[1])
            uses.update(" ".join(words[i : i + n]) for n in (1, 2, 3) for i in range(len(words) - n + 1))

    @cache
    def ancestors(offset: str) -> frozenset[str]:
        return frozenset(name for up in synsets[offset].parents for name in (synsets[up].words[0], *ancestors(up)))

    found = {}
    for offset, synset in synsets.items():
        if re.search(r"offensive|obscen|vulgar|slur|derogat|disparag|slang|sexual|genital", synset.gloss):
            continue
        above = ancestors(offset)
        for word in synset.words[:1] if synset.named else synset.words:
            key, noun = word.lower(), word.replace("_", " ")
            if senses[key][0] != offset or not re.fullmatch(r"[A-Za-z -]{3,}", noun) or noun.count(" ") > 2:
                continue
            score = as_noun[key] + (uses[noun] + uses[plural(noun)]) / 2
            the = f"the {noun}" if uses[f"the {noun}"] > 0.6 * uses[noun] else noun
            if synset.named and synset.file == 18:
                full = [name for name in synset.words if name.count("_") == 1 and name.endswith("_" + word)]
                score = min(score, 10) + 3 * synset.links + 2 * len(synset.words) - 8 if " " not in noun else score
                found[(full[0] if full else word).replace("_", " ")] = score, "figure"
            elif synset.named and synset.file in (15, 17) and noun[0].isupper():
                kind = "country" if "country" in above else "city" if "city" in above else "place"
                found[the] = score + synset.links / 2, "nature" if "celestial_body" in above else kind
            elif synset.named or (noun.istitle() and synset.file in (4, 11)):
                found[the] = score, "history"
            elif noun.islower() and otherwise[key] <= as_noun[key] and (as_noun[key] or key not in not_only_nouns):
                kind = next((k for k, names in ANCESTORS.items() if names & above), FILES.get(synset.file, "idea"))
                if (noun.endswith("s") and noun[:-1] in senses) or noun in ("are", "someone", "genu", "being"):
                    continue
                counted = uses[indefinite(noun)] + uses[plural(noun)] > (0.04 if kind in COUNTED else 0.2) * uses[noun]
                counted &= kind not in ("material", "field", "feeling", "hobby")
                if not as_noun[key]:  # Without tags, the first sense of a word with many may be a rare one.
                    score /= len(senses[key])
                found[indefinite(noun) if counted else the if kind in ("nature", "body") else noun] = score, kind
    ranked = sorted(found.items(), key=lambda item: -item[1][0])
    listed = {}
    for kind, words in EVERYDAY.items():
        for noun in (word.replace("_", " ") for word in words.split()):
            listed[bare(noun.lstrip("+"))] = indefinite(noun[1:]) if noun[0] == "+" else noun, kind
    for phrase, (score, kind) in ranked:
        if score >= 1:
            listed.setdefault(bare(phrase), (phrase, kind))
    return list(listed.values())


if __name__ == "__main__":
    print("\n".join(f"{phrase}\t{kind}" for phrase, kind in topics(Path(sys.argv[1]))))
