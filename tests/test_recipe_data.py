"""The bundled model's data recipes, on a few lines of stand-in material."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import deepseek_recipe as recipe
import numpy as np
import pytest
import torch
from recipes import fashion, records
from recipes.public import cleaning
from recipes.scores import chat, pictures
from recipes.synthetic import images
from recipes.synthetic.facts import draw_facts
from recipes.synthetic.material import Material
from recipes.synthetic.sets import MILLION_TOKENS, Maker
from recipes.synthetic.tools import _schemas_alone

from checkpoints import GOLDEN_CHECKPOINT
from rorqual.chat.messages import build_conversation
from rorqual.chat.prompts import ChatFormat
from rorqual.chat.tokenizer import Tokenizer
from rorqual.train.data.records import read_records
from stepping import Feed, Stepper, golden_model, random_ids

PARAGRAPH = "The boat left the harbour at dawn. Nobody on board had slept well. By noon the wind had dropped."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Both the public data and the teacher's."""
    folder, rng = tmp_path_factory.mktemp("material"), random.Random(0)
    words = [
        {"word": "".join(rng.choices("abcdefghilmnorstu", k=6)), "part": part, "definition": "a kind of thing"}
        for part in ("noun", "verb", "adj") * 100
    ]
    country = {"name": "Peru", "capital": "Lima", "population": 3 * 10**7, "region": "South America"}
    talk = [{"messages": [records.user("Where did it go?"), records.assistant(PARAGRAPH)]}]
    files = {
        "tables/words": words,
        "tables/names": [{"kind": kind, "name": "Ada"} for kind in ("first", "surname", "city")],
        "tables/countries": [country | {"language": "Spanish", "background": PARAGRAPH}],
        "prose/book": [{"text": f"{PARAGRAPH}\n\n{PARAGRAPH}"}],
        "code/python": [{"text": "def f(x):\n    return x"}],
        "small_talk/chatterbot": talk,
        "chat-00": talk,
    }
    for name, lines in files.items():
        records.write(folder / f"{name}.jsonl.xz", lines)
    fashion.write_parts(folder, "train", np.zeros((40, 28, 28), np.uint8), np.arange(40, dtype=np.uint8) % 10)
    return folder


@pytest.fixture(scope="module")
def maker(folder):
    return Maker(Material.load(folder, folder), seed=1, tokenizer=GOLDEN_CHECKPOINT)


def test_the_command_writes_sets_that_the_trainer_reads_without_importing_torch(folder, tmp_path):
    sizes = [word for name in MILLION_TOKENS for word in ("--" + name.replace("_", "-"), "0.02")]
    program = "import sys, recipes.synthetic.__main__ as m; m.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", program, "--public", folder, "--teacher", folder, "--out", tmp_path, *sizes]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    for name in (*MILLION_TOKENS, "images"):
        assert len(list(read_records([tmp_path / name]))) >= 16


@pytest.mark.parametrize("name", MILLION_TOKENS)
def test_a_seed_repeats_and_no_notation_is_left_in_the_text(maker, name):
    first, again, other = (list(maker.records(name, number, 30_000)) for number in (0, 0, 1))
    assert first == again != other
    assert not re.search(r"\{\w+\}|\||a/an|[~^¶]", json.dumps(first, ensure_ascii=False))


def test_a_fact_is_stated_and_answered_with_its_value(maker):
    book = maker.book("facts", 0)
    for facts in (draw_facts(book, count) for count in (1, 12) * 100):
        assert len({fact.key for fact in facts}) == len(facts)
        assert all(fact.value in fact.planted(book) and fact.value in fact.answer for fact in facts)


def test_long_conversations_reach_the_length_limit_but_never_pass_it(maker):
    config = golden_model().config
    form = ChatFormat(Tokenizer(GOLDEN_CHECKPOINT / "tokenizer.json"), config)
    conversations = [record for record in maker.records("recall_long", 0, 250_000) if "messages" in record]
    # The prompt for a further answer adds two tokens.
    lengths = [len(form.render(r["messages"], tools=r.get("tools")).token_ids) - 2 for r in conversations]
    assert 4000 < max(lengths) <= 4096


def test_calls_follow_their_schema_and_copy_the_request(maker):
    for record in (record for record in maker.records("tools", 0, 200_000) if "tools" in record):
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in record["tools"]}
        for request, reply in zip(record["messages"], record["messages"][1:], strict=False):
            for function in (call["function"] for call in reply.get("tool_calls", ())):
                for name, value in json.loads(function["arguments"]).items():
                    wanted = schemas[function["name"]]["properties"][name]["type"]
                    assert isinstance(value, {"string": str, "integer": int, "number": int | float}[wanted])
                    assert all(word in request["content"].lower() for word in re.findall(r"\w+", str(value).lower()))


def test_schemas_alone_are_the_end_of_the_real_preamble():
    tools = [records.tool("a", "Does it, café.", {"type": "object", "properties": {}}), records.tool("b", None, {})]
    conversation = build_conversation([records.user("Hi")], tools, False, None)
    assert _schemas_alone(tools) + "<｜User｜>" in recipe.DeepseekV41Encoding().render_conversation(conversation).prompt


def test_the_scorer_reads_each_training_answer_as_its_label(maker, folder):
    for record in images.records(maker.book("images", 0), fashion.parts(folder, "train")[0]):
        assert fashion.LABELS[pictures.named(record["messages"][-1]["content"])] == record["caption"]


def test_a_round_yields_the_matching_drafts_and_one_token_more():
    model, prompt = golden_model(), random_ids(5, 0)
    stepper = Stepper(model, [Feed([*prompt, 7] + [7] * model.config.dspark_block_size)])
    stepper.step(stepper.run(0, 0, len(prompt)))
    first, second, third, *_ = stepper.draft({0: len(prompt)}).tokens[0].tolist()
    with torch.no_grad():
        assert chat.round_yields(model, [prompt], [[7, first, second, third + 1, 9]]) == [3, 1]


def test_cleaning_unwraps_paragraphs_and_cuts_only_between_them():
    paragraphs = cleaning.blocks("\r\n\r\n".join([PARAGRAPH.replace(". ", ".\r\n")] * 200))
    documents = list(cleaning.documents(paragraphs, random.Random(0)))
    assert len(documents) > 2 and {part for text in documents for part in text.split("\n\n")} == {PARAGRAPH}
    assert cleaning.untag("It_PRP is_VBZ n't_RB (_( yet_RB )_) $_$ 5_CD ._.") == "It isn't (yet) $5."
