"""Reads a user's text file or standard input, whatever editor or system wrote it."""

import os
import sys

from rorqual.decoding import decode_text
from rorqual.errors import RequestError

MAX_FILE_BYTES = 64 * 2**20  # A million tokens of English take about 4.5 MB in UTF-8, and 18 MB in UTF-32.


def read_text(path: str | os.PathLike[str], *, already_read: bytes = b"", may_be_empty: bool = False) -> str:
    """The text of a file, or of standard input for "-", without a byte order mark and with "\\n" for line ends."""
    from_stdin = os.fspath(path) == "-"
    name = "Standard input" if from_stdin else os.fspath(path)
    data = already_read + (_read_stdin() if from_stdin else _read_file(name))
    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"{name} is too large: the limit is {MAX_FILE_BYTES // 2**20} MiB. Give a part of it.")
    text = "".join(decode_text([data] if data else [], name))
    if not text.strip() and not may_be_empty:
        raise RequestError(f"{name} is empty. Give some text to read.")
    return text


def _read_stdin() -> bytes:
    return b"" if sys.stdin is None else sys.stdin.buffer.read(MAX_FILE_BYTES + 1)


def _read_file(path: str) -> bytes:
    if os.path.isdir(path):
        raise RequestError(f"{path} is a directory. Give a text file.")
    try:
        with open(path, "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"{path} can't be read: {error.strerror}.") from error
