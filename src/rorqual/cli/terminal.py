"""Results go to standard output and notices to standard error. Neither is ever read as markup.

Text from a model or a file could move the cursor or set the clipboard, so a terminal is shown its control characters
as escapes. A pipe or a file gets the text as it is.
"""

import contextlib
import io
import json
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from rorqual.errors import RorqualError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str, stream: TextIO | None = None) -> None:
    """Writes to standard output, or another stream, at once."""
    stream = stream or sys.stdout
    if stream.isatty():
        text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        if isinstance(error, BrokenPipeError) or stream is not sys.stdout:
            raise
        sys.stdout = io.StringIO()  # Or Python would try to flush it again as it exits.
        raise RorqualError(f"Standard output can't be written: {error.strerror}.") from error


def write_json(document: dict[str, Any]) -> None:
    write(json.dumps(document) + "\n")


def notice(text: str) -> None:
    write(text + "\n", sys.stderr)


@contextlib.contextmanager
def library_notices() -> Iterator[None]:
    """Shows what the library logs."""
    logger, handler = logging.getLogger("rorqual"), _Notices()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Logging is called from the engine's thread too, which a closed standard error must not stop.
        with contextlib.suppress(OSError):
            notice(self.format(record))
