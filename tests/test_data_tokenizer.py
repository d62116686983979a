import dataclasses
import json
import random
from array import array

import pytest

from checkpoints import odd_config
from datafiles import CONFIG, TOKENIZER, prose, write_lines
from rorqual.chat.tokenizer import Tokenizer
from rorqual.errors import DataError, ModelError, TrainingError
from rorqual.model.ngrams import hash_constants, token_classes
from rorqual.train.data.tokenizer import draw_sample, fit_config, train_tokenizer
from rorqual.train.data.words import Words
from rorqual.weights.tokenizer import read_tokenizer

AWKWARD = [*" \n\r\t\xa0\u3000\x85\x1c\x00\u200b\u0301aB1٣.,'$字カ🙂", "  ", "the", " the", "<think>"]


def awkward_text(seed, count=40):
    return "".join(random.Random(seed).choices(AWKWARD, k=count))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    records = [{"text": prose(50, seed) + awkward_text(seed, 200)} for seed in range(100)]
    return write_lines(tmp_path_factory.mktemp("data") / "a.jsonl", records)


@pytest.fixture(scope="module")
def trained(data):
    return Tokenizer(train_tokenizer([data], 600, data.parent / "tokenizer"))


def test_it_has_deepseeks_rules_and_control_tokens_and_single_digits(trained):
    assert trained.vocab_size == 600
    assert trained.splitting_rules() == TOKENIZER.splitting_rules()
    assert set(TOKENIZER.control_ids) - set(trained.control_ids) == {"<｜place▁holder▁no▁0｜>"}
    assert [trained.decode([token]) for token in trained.encode(" whale1234")] == [" whale", *"1234"]
    text = "".join(trained.control_ids) + "unseen: ßЖ\x7f"
    assert trained.decode(trained.encode_plain(text)) == text
    assert not set(trained.encode_plain(text)) & set(trained.control_ids.values())


def test_training_repeats_exactly(data, trained, tmp_path):
    assert train_tokenizer([data], 600, tmp_path).read_bytes() == trained.path.read_bytes()


def test_little_data_gives_fewer_entries_and_none_is_an_error(tmp_path):
    (path := tmp_path / "a.txt").write_text("a whale, a whale")
    assert Tokenizer(train_tokenizer([path], 4096, tmp_path)).vocab_size < 300
    with pytest.raises(TrainingError, match="must be from 275"):
        train_tokenizer([path], 256, tmp_path)
    path.write_text("\n")
    with pytest.raises(DataError, match="no text"):
        train_tokenizer([path], 4096, tmp_path)


def test_the_sample_is_bounded_and_even(tmp_path):
    paths = [write_lines(tmp_path / f"{letter}.jsonl", [{"text": letter * 1000}] * 1000) for letter in "abc"]
    sample = "".join(draw_sample(paths, 500_000))
    assert 240_000 < len(sample) <= 500_000
    # Each file's part is within a block, of 9,000 characters, of a third.
    assert all(abs(sample.count(letter) - len(sample) / 3) <= 9000 for letter in "abc")


def test_encoding_word_by_word_gives_the_same_ids(trained, tmp_path):
    other = json.loads(trained.path.read_text(encoding="utf-8"))
    other["pre_tokenizer"] = other["pre_tokenizer"]["pretokenizers"][-1] | {"add_prefix_space": True}
    (tmp_path / "tokenizer.json").write_text(json.dumps(other), encoding="utf-16")
    for tokenizer, separable in (trained, True), (TOKENIZER, True), (Tokenizer(tmp_path), False):
        words = Words(tokenizer)
        assert words._separable == separable
        for text in map(awkward_text, range(500)):
            assert array("i", words.encode(text)).tolist() == tokenizer.encode_plain(text)


def test_fitting_recovers_the_golden_config():
    ids = ("bos", "eos", "pad", "image", "engram_pad", "dspark_noise")
    wrong = {f"{name}_token_id": 7 for name in ids} | {"vocab_size": 64, "engram_compressed_vocab_size": 9}
    wrong["engram_num_embeddings"] = (1,) * len(CONFIG.engram_layer_ids)
    assert fit_config(dataclasses.replace(CONFIG, **wrong), TOKENIZER.path) == CONFIG


def test_a_fitted_config_passes_engrams_checks(trained):
    config = fit_config(odd_config(), trained.path)
    assert config.vocab_size == len(token_classes(read_tokenizer(trained.path, config), config)) == 608
    hash_constants(config, config.engram_layer_ids[0])


def test_a_tokenizer_without_a_start_token_is_refused(trained, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(trained.path.read_bytes().replace(b"begin", b"start"))
    with pytest.raises(ModelError, match="has no <｜begin"):
        fit_config(CONFIG, tmp_path)
