import json
import math

import pytest
import torch

from commands import rorqual
from datafiles import CONFIG, TOKENIZER, assistant, picture, prose, user, write_lines
from engines import CHECKPOINT, TOLERANCE, golden_model
from rorqual.cache.step import replay_start
from rorqual.chat.prompts import ChatFormat
from rorqual.evaluation import replay
from rorqual.evaluation.passages import Passage, passages
from rorqual.train.data.records import Record
from stepping import Feed, largest_difference, stepped

START = CONFIG.bos_token_id
CHAT = ChatFormat(TOKENIZER, CONFIG)
MODEL = ("eval", "--model", CHECKPOINT, "--device", "cpu", "--numerics", "exact", "--data")


def evaluate(*arguments):
    result = rorqual(*MODEL, *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def logprobs(logits, ids):
    """Of the last `ids` of a sequence, from its logits."""
    return logits[-len(ids) - 1 : -1].log_softmax(-1).gather(1, torch.tensor(ids)[:, None])[:, 0]


@torch.no_grad()
def bits(prompt, ids, images=()):
    return -float(logprobs(golden_model()(torch.tensor([prompt + ids]), images=images)[0], ids).sum()) / math.log(2)


def test_bits_per_byte_are_those_of_the_models_logits(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffA café.\r\n".encode())
    history = [user([picture("image_b.png")]), assistant("First."), user("And?")]
    messages = [*history, assistant("Tall", reasoning_content="Unscored."), user("Bye")]
    records = [{"text": "<think>中"}, {"prompt": "Why?", "text": "So."}, {"messages": messages}]
    report = evaluate(tmp_path / "a.txt", write_lines(tmp_path / "b.jsonl", records))
    texts, pictured = ["A café.\n", "<think>中", "So.", "Tall"], CHAT.render(history)
    ids = [TOKENIZER.encode_plain(text) for text in texts]
    prompts = [START], [START], CHAT.render([user("Why?")]).token_ids, pictured.token_ids
    expected = sum(map(bits, prompts, ids, [(), (), (), pictured.images]))
    counts = len("".join(texts).encode()), sum(map(len, ids)), 4, 0
    assert tuple(report[key] for key in ("bytes", "tokens", "documents", "documents_in_pieces")) == counts
    assert report["bits_per_byte"] == pytest.approx(expected / counts[0], abs=TOLERANCE)


def test_a_text_longer_than_the_context_is_scored_in_pieces_and_says_so(tmp_path):
    ids = TOKENIZER.encode_plain(text := prose(12))
    arguments = write_lines(tmp_path / "a.jsonl", [{"text": text}]), "--max-model-len", 22
    expected = sum(bits([START], ids[start : start + 20]) for start in range(0, len(ids), 20))
    assert evaluate(*arguments)["bits_per_byte"] == pytest.approx(expected / len(text.encode()), abs=TOLERANCE)
    assert "1 document(s) did not fit in the context of 22 tokens" in rorqual(*MODEL, *arguments).out


def test_passages_do_not_depend_on_how_a_file_was_read():
    first, second = prose(30), " " + prose(30, 1)
    pieces = [Record("", first, ends=False), Record("", second, starts=False)]
    whole = [Record("", first + second)]
    assert list(passages(pieces, TOKENIZER, CONFIG, 17)) == list(passages(whole, TOKENIZER, CONFIG, 17))


def test_replay_is_scored_as_the_engines_steps_run_it(monkeypatch):
    monkeypatch.setattr(replay, "_STEP_TOKENS", 19)
    prompt, answer = CHAT.render([user([{"type": "text", "text": prose(4)}, picture()])]), [5, 90, 300]
    ids, end = prompt.token_ids + answer, len(prompt.token_ids)
    passage = Passage(ids, end, 0, list(zip(prompt.image_starts, prompt.images, strict=True)))
    results = []
    for start in 0, replay_start(CONFIG, end, exact=False):
        (logits,) = stepped(golden_model(), Feed(ids, (end, 1), prompt.images, start))
        results.append(replay.continuation_logprobs(golden_model(), passage, start))
        assert largest_difference(results[-1], logprobs(logits, answer)) < TOLERANCE
    assert largest_difference(*results) > 10 * TOLERANCE


def test_approximations_report_their_costs(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": prose(10), "text": "Yes."}, {"text": "a"}])
    report = evaluate(path, "--approximations")
    assert report["approximations"]["numerics"] is None  # On a CPU there is nothing to compare.
    replayed = report["approximations"]["replay"]
    expected = bits(CHAT.render([user(prose(10))]).token_ids, TOKENIZER.encode_plain("Yes.")) / 4
    assert (replayed["prompts"], replayed["bytes"], replayed["full"]) == (1, 4, pytest.approx(expected, abs=TOLERANCE))
    assert replayed["cost"] == replayed["replay"] - replayed["full"] != 0


@pytest.mark.gpu
def test_the_cost_of_fast_numerics_is_the_difference_of_two_runs(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": prose(10)}])
    report = evaluate(path, "--device", "cuda", "--approximations")
    exact, fast = report["bits_per_byte"], evaluate(path, "--device", "cuda", "--numerics", "fast")["bits_per_byte"]
    expected = {"exact": exact, "fast": fast, "cost": fast - exact}
    assert report["approximations"]["numerics"] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": 1}, "line 1: text must be"),
        ({"messages": [user("a")]}, "no answer to score"),
        ({"text": ""}, "no text"),
    ],
)
def test_bad_data_is_reported_before_a_model_is_loaded(tmp_path, record, message):
    result = rorqual("eval", "--model", tmp_path / "absent", "--data", write_lines(tmp_path / "a.jsonl", [record]))
    assert (result.status, result.out) == (2, "") and message in result.err


def test_a_prompt_that_fills_the_context_names_its_line(tmp_path):
    result = rorqual(
        *MODEL, write_lines(tmp_path / "a.jsonl", [{"prompt": prose(20), "text": "a"}]), "--max-model-len", 16
    )
    assert result.status == 2 and "line 1: this conversation needs" in result.err
