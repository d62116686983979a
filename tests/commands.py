"""Runs the `rorqual` command in this process, which spares each test the import of torch."""

import io
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from rorqual.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Stream(io.TextIOWrapper):
    def __init__(self, data=b"", *, terminal=False, encoding="utf-8"):
        super().__init__(io.BytesIO(data), encoding=encoding)
        self._terminal = terminal

    def isatty(self):
        return self._terminal

    def written(self):
        self.flush()
        return self.buffer.getvalue().decode(self.encoding)


def rorqual(*arguments, stdin=None):
    """Without the bytes of `stdin`, standard input is a terminal."""
    out, err = Stream(), Stream()
    streams = {"stdin": Stream(stdin or b"", terminal=stdin is None), "stdout": out, "stderr": err}
    with mock.patch.multiple(sys, **streams), pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    return Result(ending.value.code, out.written(), err.written())
