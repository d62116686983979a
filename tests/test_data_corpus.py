import dataclasses
import gzip
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import torch

from checkpoints import GOLDEN
from datafiles import CONFIG, TOKENIZER, assistant, corpus_of, json_lines, picture, prose, user, write_lines
from rorqual.chat.prompts import ChatFormat
from rorqual.chat.replies import ReplyParser
from rorqual.errors import DataError
from rorqual.model.images import preprocess_image
from rorqual.train.data import preparation, workers
from rorqual.train.data.corpus import prepare_corpus
from rorqual.train.data.pixels import to_patches, to_pixels

START, END = CONFIG.bos_token_id, CONFIG.eos_token_id
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": "x"}'}}
CALLING = [
    user("Add."),
    assistant("", tool_calls=[CALL], reasoning_content="Use it."),
    {"role": "tool", "tool_call_id": "1", "content": "<｜Assistant｜>2"},
    assistant("It is 2."),
    user("Sure?"),
    assistant("Yes", reasoning="I am."),
]
CONVERSATIONS = {
    "plain": [{"role": "system", "content": "Be"}, user("the"), assistant(" the"), user("th"), assistant("e")],
    "spelt controls": [user("<｜Assistant｜></think>"), assistant("<｜end▁of▁sentence｜> </think>"), assistant("b")],
    "weights": [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1), user("unanswered")],
    "reasoning": [user("a"), assistant("b", reasoning="r"), user("c"), assistant("d"), user("e"), CALLING[-1]],
    "undeclared tools": CALLING,
    "tools": CALLING,
    "tools without reasoning": [{k: v for k, v in turn.items() if "reasoning" not in k} for turn in CALLING],
    "images": [user([picture()]), CALLING[-1], user([picture("image_b.png")]), assistant("b"), user([picture()])],
}


def prepare(path, config=CONFIG, **options):
    return prepare_corpus([path], TOKENIZER.path, config, path.parent / "corpus", **options)


def scored_tokens(corpus):
    return [token for document in corpus for token in document.tokens[document.scored].tolist()]


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_each_answer_follows_the_engines_prompt_and_parses_back(tmp_path, name):
    messages, tools = CONVERSATIONS[name], TOOLS if name.startswith("tools") else None
    answers = {}
    for document in corpus_of(tmp_path, [{"messages": messages, "tools": tools}]):
        for start, stop in np.flatnonzero(np.diff(document.scored, prepend=False, append=False)).reshape(-1, 2):
            images = [(at, image.digest) for at, image in document.images if at < start]
            answers[tuple(document.tokens[:start].tolist())] = document.tokens[start:stop].tolist(), images
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        thinking = bool(reasoning) or name == "tools"
        prompt = ChatFormat(TOKENIZER, CONFIG).render(messages[:index], tools=tools, thinking=thinking)
        (*ids, last), images = answers.pop(tuple(prompt.token_ids))
        assert images == [(at, image.digest) for at, image in zip(prompt.image_starts, prompt.images, strict=True)]
        assert last == END and END not in ids
        parser = ReplyParser(TOKENIZER, dataclasses.replace(prompt, has_tools=True))
        most, rest = parser.feed(ids), parser.finish(cut_short=False)
        assert (most.reasoning + rest.reasoning, most.text + rest.text) == (reasoning, message["content"])
        assert [call["function"] for call in rest.tool_calls] == [CALL["function"]] * ("tool_calls" in message)
    assert not answers


def test_a_text_file_of_many_pieces_is_one_document_of_plain_text(tmp_path):
    text = "<｜User｜>" + prose(120_000)
    (path := tmp_path / "book.txt").write_text(text, encoding="utf-8")
    (document,) = prepare(path)
    assert document.tokens.tolist() == [START, *TOKENIZER.encode_plain(text), END]
    assert not document.scored[0] and document.scored[1:].all()


def test_every_level_of_a_pixel_is_stored_exactly():
    levels = PIL.Image.fromarray(np.resize(np.arange(256, dtype=np.uint8), (112, 112, 3)))
    patches = preprocess_image(levels, CONFIG.vision).patches
    assert len(patches.unique()) == 256
    assert torch.equal(to_patches(to_pixels(patches)), patches)


def test_captions_come_from_conversations_with_one_image(tmp_path):
    one = [user("Hi"), assistant("Hello"), user([picture("image_b.png")]), assistant("tall"), assistant("more")]
    records = [{"text": "a"}, {"messages": one}, {"messages": CONVERSATIONS["images"]}]
    corpus = corpus_of(tmp_path, [*records, {"messages": [user([picture()]), assistant("a")], "caption": "wide"}])
    digests = [preprocess_image(GOLDEN / f"image_{name}.png", CONFIG.vision).digest for name in "ba"]
    captions = [(image.digest, TOKENIZER.decode(ids.tolist())) for image, ids in corpus.captions()]
    assert captions == list(zip(digests, ["tall", "wide"], strict=True))
    assert sum(len(part.captions()) for part in corpus.split(0.5, 1000)) == 2


def test_workers_give_the_same_corpus_and_the_same_first_error(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "BLOCK_RECORDS", 1)
    (data := tmp_path / "data").mkdir()
    (data / "book.txt").write_text(prose(120_000), encoding="utf-8")
    for name in "plain", "reasoning", "tools", "images":
        write_lines(data / f"with {name}.jsonl", [{"messages": CONVERSATIONS[name][: 3 if name == "plain" else 2]}] * 3)
    alone, shared = (prepare_corpus([data], TOKENIZER.path, CONFIG, tmp_path / str(n), workers=n) for n in (1, 2))
    assert alone.digest == shared.digest and len(shared) == 1 + 3 * 4 and len(shared.captions()) == 3
    write_lines(data / "a.jsonl", [{"text": "a"}, {"text": 1}])
    (data / "b.json").write_text("[")
    with pytest.raises(DataError, match=r"a\.jsonl, line 2"):
        prepare(data, workers=2)
    assert not list((tmp_path / "corpus").iterdir())


def test_workers_start_without_torch():
    code = "import sys, rorqual.train.data.workers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_corpus_is_reused_until_its_inputs_change_or_it_is_damaged(tmp_path, monkeypatch):
    builds, encode = [], preparation.encode_blocks
    monkeypatch.setattr(preparation, "encode_blocks", lambda *arguments: builds.append(encode(*arguments)))
    (tmp_path / "a.png").write_bytes((GOLDEN / "image_a.png").read_bytes())
    records = [{"messages": [user([picture(url="a.png")]), assistant("a")]}]
    path = write_lines(tmp_path / "a.jsonl", records)
    (tmp_path / "corpus/.partial/0").mkdir(parents=True)  # As a killed process leaves it.
    digest = prepare(path).digest
    assert (prepare(path).digest, len(builds)) == (digest, 1)
    (tokens,) = tmp_path.glob("corpus/*/tokens.bin")
    tokens.write_bytes(tokens.read_bytes()[::-1])
    assert (prepare(path).digest, len(builds)) == (digest, 2)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(json_lines(records).encode()))
    digests = {digest, prepare(tmp_path / "b.jsonl.gz").digest}
    (tmp_path / "a.png").write_bytes((GOLDEN / "image_b.png").read_bytes())
    digests.add(prepare(path).digest)
    coarser = dataclasses.replace(CONFIG, vision=dataclasses.replace(CONFIG.vision, max_image_tokens=6))
    digests |= {prepare(path, coarser).digest, prepare(write_lines(path, records * 2)).digest}
    assert len(digests) == 4


@pytest.mark.parametrize(
    ("messages", "message"),
    [([user("a")], "no assistant message"), ([user([picture(url="data:,a")]), assistant("a")], "is damaged")],
)
def test_what_only_encoding_finds_names_its_line(tmp_path, messages, message):
    with pytest.raises(DataError, match=f"data.jsonl, line 2: .*{message}"):
        corpus_of(tmp_path, [{"text": "a"}, {"messages": messages}])


def test_one_text_splits_into_its_beginning_and_its_end(tmp_path):
    corpus = corpus_of(tmp_path, [{"text": prose(5000)}])
    for share, most, expected in (0.5, 10**6, -(-corpus.tokens // 2)), (0.5, 100, 100), (0, 100, 0):
        training, validation = corpus.split(share, most)
        assert validation.tokens == expected
        assert scored_tokens(training) + scored_tokens(validation) == scored_tokens(corpus)
        assert all(document.tokens[0] == START for document in validation)


def test_a_split_keeps_each_conversation_on_one_side(tmp_path):
    turns = CONVERSATIONS["reasoning"][1:]
    corpus = corpus_of(tmp_path, [{"messages": [user(f"#{n}#"), *turns]} for n in range(60)])
    parts = corpus.split(0.1, 10**6)
    training, validation = ({TOKENIZER.decode(d.tokens.tolist()).split("#")[1] for d in part} for part in parts)
    assert (len(training), len(validation)) in ((54, 6), (53, 7)) and not training & validation
    assert [part.digest for part in corpus.split(0.1, 10**6)] == [part.digest for part in parts]
    assert [len(part) for part in corpus_of(tmp_path, [{"prompt": "a", "text": "b"}]).split(0.9, 100)] == [1, 0]


def test_a_handful_of_conversations_all_go_to_training(tmp_path):
    corpus = corpus_of(tmp_path, [{"prompt": f"Who has number {n}?", "text": "Petra has it."} for n in range(6)])
    assert [len(part) for part in corpus.split(0.05, 10**6)] == [6, 0]


def test_an_answer_can_be_scored_from_one_of_its_characters_on(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The cat, the cat.", "score_from": 16}]
    (document,) = corpus_of(tmp_path, [{"messages": turns * 2}])
    assert document.tokens[document.scored].tolist() == [*TOKENIZER.encode_plain("."), END] * 2
    assert len(document) > 2 * len(TOKENIZER.encode_plain("The cat, the cat."))
    for number, wrong in enumerate(({"score_from": 18}, {"score_from": "1"}, {"reasoning_content": "Hm."})):
        (folder := tmp_path / str(number)).mkdir()
        with pytest.raises(DataError, match="score_from"):
            corpus_of(folder, [{"messages": [turns[0], turns[1] | wrong]}])
