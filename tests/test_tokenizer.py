import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.chat.tokenizer import Detokenizer, Tokenizer
from rorqual.errors import ModelError, RequestError

GOLDEN = Path(__file__).parent / "golden"
CASE = json.loads((GOLDEN / "cases.json").read_text(encoding="utf-8"))["text"]
PATH = GOLDEN / "checkpoint/tokenizer.json"
TOKENIZER = Tokenizer(PATH)
LIBRARY = tokenizers.Tokenizer.from_file(str(PATH))


def test_a_raw_prompt_gives_the_golden_ids_and_decodes_back():
    ids = TOKENIZER.encode(CASE["prompt"])
    assert ids == CASE["input_ids"][: CASE["prompt_len"]]
    assert TOKENIZER.decode(ids) == CASE["prompt"]
    assert TOKENIZER.encode("") == []
    assert Tokenizer(PATH.parent, model_vocab_size=480).vocab_size == 480


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_text_streams_back_in_whole_characters(text):
    detokenizer = Detokenizer(TOKENIZER)
    assert "".join(detokenizer.feed([token_id]) for token_id in TOKENIZER.encode(text)) == text
    assert detokenizer.flush() == ""


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 520)))
def test_any_ids_stream_to_what_the_library_decodes(ids):
    detokenizer = Detokenizer(TOKENIZER)
    streamed = "".join(detokenizer.feed([token_id]) for token_id in ids) + detokenizer.flush()
    assert streamed == TOKENIZER.decode(ids) == LIBRARY.decode(ids, skip_special_tokens=False)


def test_ids_that_the_tokenizer_lacks_decode_to_nothing():
    assert TOKENIZER.decode([-1, 480, 2**40]) == ""


def test_a_lone_surrogate_is_named():
    with pytest.raises(RequestError, match=r"character 3 is the lone surrogate U\+DCE9"):
        TOKENIZER.encode("caf\udce9")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "can't be read"),
        (b"", "not a valid tokenizer.json"),
        (b"{}", "not a valid tokenizer.json"),
        (PATH.read_bytes()[:5000], "not a valid tokenizer.json"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 6\n", "Git LFS pointer"),
        (tokenizers.Tokenizer(tokenizers.models.BPE()).to_str().encode(), "not a byte-level"),
    ],
    ids=["missing", "empty", "other JSON", "truncated", "pointer", "other kind"],
)
def test_a_bad_tokenizer_file_gets_one_message(tmp_path, content, message):
    if content is not None:
        (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        Tokenizer(tmp_path)


def test_a_tokenizer_with_more_ids_than_the_model_is_refused():
    with pytest.raises(ModelError, match="480 ids but the model has only 479"):
        Tokenizer(PATH, model_vocab_size=479)
