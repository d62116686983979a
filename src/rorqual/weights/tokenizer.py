"""Finds and reads a tokenizer.json, and checks that its ids are the model's."""

import os
from pathlib import Path

from tokenizers import Tokenizer

from rorqual.config import Config
from rorqual.config.jsonfile import read_text
from rorqual.errors import ModelError

TOKENIZER = "tokenizer.json"


def find_tokenizer(place: str | os.PathLike[str]) -> Path:
    """The file that a `tokenizer` option names, itself or through its directory."""
    if not isinstance(place, str | os.PathLike):
        raise ModelError(f"tokenizer must be the path of a {TOKENIZER} or its directory, not {type(place).__name__}.")
    path = Path(os.path.expanduser(place))
    if os.path.isdir(path):
        path /= TOKENIZER
    if not os.path.exists(path):
        raise ModelError(f"There is no tokenizer at {path}. Give a {TOKENIZER} or a directory that holds one.")
    return path


def read_tokenizer(path: Path, config: Config) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"{path} is not a valid {TOKENIZER}: {str(error)[:200]}.") from None
    if (size := max(tokenizer.get_vocab(with_added_tokens=True).values(), default=0) + 1) > config.vocab_size:
        raise ModelError(
            f"{path} has {size:,} tokens, but the model's vocab_size is {config.vocab_size:,}. "
            "Use the tokenizer that the model was trained with."
        )
    return tokenizer
