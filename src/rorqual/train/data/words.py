"""DeepSeek's pre-tokenizer, and a way of encoding much text under it that looks up each word only once."""

import re
from array import array
from typing import Any

from rorqual.chat.tokenizer import Tokenizer

SPLITS = (
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
"""Applied in turn, each to the pieces that the one before leaves."""

# In `SPLITS`, a space either begins a match or follows white space. So text may be cut before any other space.
# A repeated group would take memory for each line without such a space.
_WORD = re.compile(r"(?s)\s*+\S++(?:(?= )|.*?\S(?= )|.*)|\s++")
_MOST_WORDS = 2**19
_LONGEST_WORD = 40


class Words(dict[str, bytes]):
    """Gives the ids of `Tokenizer.encode_plain`, as int32 bytes, several times as fast."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._separable = _splits_like_deepseek(*tokenizer.splitting_rules())

    def encode(self, text: str) -> bytes:
        return b"".join(map(self.__getitem__, _WORD.findall(text))) if self._separable else self[text]

    def __missing__(self, word: str) -> bytes:
        ids = array("i", self._tokenizer.encode_plain(word)).tobytes()
        if len(word) <= _LONGEST_WORD:
            if len(self) == _MOST_WORDS:
                self.clear()
            self[word] = ids
        return ids


def _splits_like_deepseek(normalizer: Any, pre_tokenizer: Any) -> bool:
    *splits, last = (pre_tokenizer or {}).get("pretokenizers") or [{}]
    return (
        normalizer in (None, {"type": "Sequence", "normalizers": []})
        and splits
        == [{"type": "Split", "pattern": {"Regex": s}, "behavior": "Isolated", "invert": False} for s in SPLITS]
        and (last["type"], last.get("add_prefix_space"), last.get("use_regex")) == ("ByteLevel", False, False)
    )
