import json
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, models

from checkpoints import GOLDEN, GOLDEN_CHECKPOINT, odd_config
from rorqual.config import Config
from rorqual.errors import ModelError
from rorqual.model.ngrams import hash_constants, table_sizes, token_classes
from rorqual.weights.synthetic_spec import released_config

TINY = Config.from_file(GOLDEN_CHECKPOINT / "config.json")
TOKENIZER = Tokenizer.from_file(str(GOLDEN_CHECKPOINT / "tokenizer.json"))


def test_token_classes_equal_the_golden_map():
    classes = token_classes(TOKENIZER, TINY)
    assert classes.dtype == torch.int32
    assert classes.tolist() == json.loads((GOLDEN / "engram_tiny.json").read_text())["token_map"]


def test_case_accents_and_surrounding_space_share_a_class():
    groups = [["cafe", " Café", "CAFE\n", "ｃａｆｅ"], [" ", "\n\n", "\t "], ["a b", "A\n b"], ["\u0301"], ["\u0302"]]
    words = [word for group in groups for word in group]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="cafe"))
    classes = token_classes(tokenizer, replace(TINY, engram_compressed_vocab_size=len(groups)))
    assert classes[: len(words)].tolist() == [number for number, group in enumerate(groups) for _ in group]


def test_ids_that_pad_the_embedding_take_the_padding_class():
    classes = token_classes(TOKENIZER, replace(TINY, vocab_size=512))
    assert classes[480:].tolist() == [classes[TINY.engram_pad_token_id].item()] * 32


def test_another_class_count_is_refused():
    with pytest.raises(ModelError, match="390 Engram classes, but engram_compressed_vocab_size is 391"):
        token_classes(TOKENIZER, replace(TINY, engram_compressed_vocab_size=391))


@pytest.mark.parametrize(("config", "file"), [(TINY, "engram_tiny.json"), (released_config(), "engram_released.json")])
def test_hash_constants_equal_the_golden_ones(config, file):
    golden = json.loads((GOLDEN / file).read_text())
    assert table_sizes(config) == config.engram_num_embeddings
    for place, layer in enumerate(config.engram_layer_ids):
        constants = hash_constants(config, layer)
        assert {tensor.dtype for tensor in constants} == {torch.int64}
        assert constants.multipliers.tolist() == golden["multipliers"][place]
        assert constants.primes.tolist() == [prime for order in golden["primes"][place] for prime in order]
        assert constants.offsets.tolist() == golden["offsets"][place]


@pytest.mark.parametrize("start", [1, 2, 53, 54])
def test_primes_are_dealt_out_in_order_from_the_start_itself(start):
    config = odd_config(engram_vocab_size=start)
    dealt = [prime for layer in config.engram_layer_ids for prime in hash_constants(config, layer).primes.tolist()]
    primes = [n for n in range(max(start, 2), 300) if all(n % divisor for divisor in range(2, n))]
    assert dealt == primes[:18]


def test_a_table_size_that_is_not_the_sum_of_its_primes_is_refused():
    with pytest.raises(ModelError, match=r"engram_num_embeddings\[1\] is 1,553.*1,552 rows"):
        hash_constants(replace(TINY, engram_num_embeddings=(1362, 1553)), 4)
