"""`rorqual chat`: a conversation in the terminal, or one turn for each line of piped input."""

import codecs
import contextlib
import io
import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import typer

import rorqual
from rorqual.cli import answers, terminal
from rorqual.cli.content import ImageFile, content
from rorqual.cli.files import read_text
from rorqual.cli.options import ChatFlags, EngineFlags, SamplingFlags
from rorqual.errors import ContextLengthError, RequestError, RorqualError

if TYPE_CHECKING:
    from rorqual.api.prompts import Prompts

HELP = """\
/image PATH  attach an image to the next message
/clear       forget the conversation
/help        show this
/exit        leave, as does Ctrl-D
Ctrl-C stops an answer. Start a line with // to send it with one / in front."""

_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)


def chat(*, style: ChatFlags, sampling: SamplingFlags, options: EngineFlags) -> None:
    """Talk to a model in the terminal."""

    def try_the_shortest_turn(prompts: "Prompts", synthetic: bool) -> None:
        checked = prompts.options(sampling.for_engine(synthetic=synthetic))
        prompts.chat([*style.opening(), {"role": "user", "content": ""}], checked, **style.for_engine())

    style.check()
    sampling.check()
    interactive, failed = sys.stdin is not None and sys.stdin.isatty(), False
    with options.start(try_the_shortest_turn) as engine:
        conversation = Conversation(engine, style, sampling)
        for line in _lines(interactive):
            if line == "/exit":
                break
            try:
                conversation.take(line)
            except RorqualError as error:
                remedy = " /clear forgets the conversation." if isinstance(error, ContextLengthError) else ""
                terminal.notice(f"Error: {error}{remedy}")
                failed = True
            except KeyboardInterrupt:
                if not interactive:
                    raise
                terminal.notice("Stopped.")
    if failed and not interactive:
        raise typer.Exit(2)


class Conversation:
    """A turn that fails changes nothing. One that is interrupted keeps what was shown of its answer."""

    def __init__(self, engine: "rorqual.Engine", style: ChatFlags, sampling: SamplingFlags) -> None:
        self._engine, self._style = engine, style
        self._options = style.for_engine() | sampling.for_engine(synthetic=engine.info.synthetic)
        self._messages = style.opening()
        self._images: list[ImageFile] = []

    def take(self, line: str) -> None:
        if (command := _COMMAND.fullmatch(line)) is None:
            self._answer(line[1:] if line.startswith("//") else line)
        elif command[1] == "image" and command[2]:
            image = ImageFile(_unquote(command[2]))
            image.check(self._engine.info.config)
            self._images.append(image)
            terminal.notice("The image goes with your next message.")
        elif line == "/clear":
            self._messages, self._images = self._style.opening(), []
            terminal.notice("The conversation is forgotten.")
        elif line in ("/help", "/?"):
            terminal.notice(HELP)
        else:
            raise RequestError(f"{line!r:.80} is not a command. They are /image PATH, /clear, /help and /exit.")

    def _answer(self, text: str) -> None:
        messages = [*self._messages, {"role": "user", "content": content(text, self._images)}]
        printer = answers.Printer()
        try:
            with self._engine.stream(messages, **self._options) as stream:
                output = printer.show(answers.with_progress(self._engine, stream))
        except KeyboardInterrupt:
            if printer.text:
                self._remember(messages, printer)
            raise
        self._remember(messages, printer)
        terminal.notice(answers.summary(output))

    def _remember(self, messages: list[dict[str, Any]], printer: answers.Printer) -> None:
        reply = {"role": "assistant", "content": printer.text, "reasoning_content": printer.reasoning}
        self._messages, self._images = [*messages, reply], []


def _lines(interactive: bool) -> Iterator[str]:
    """The lines that are not blank, until the input ends."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # Bytes that are not text then fail their own turn only.
    if interactive:
        terminal.notice("Type a message, or /help.")
        _edit_lines()
    for line in _typed_lines() if interactive else _piped_lines():
        if line := line.lstrip("\ufeff\r\n").rstrip():
            yield line


def _piped_lines() -> Iterable[str]:
    """Each line as it comes. UTF-16 and UTF-32 can't be split as bytes, so they are read to their end first."""
    if sys.stdin is None:
        return ()
    first = sys.stdin.buffer.readline()
    if b"\x00" in first or first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return read_text("-", already_read=first).split("\n")
    return itertools.chain([first.decode(sys.stdin.encoding, "surrogateescape")], sys.stdin)


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            if not sys.stdout.isatty():
                terminal.write(">>> ", sys.stderr)
            yield input(">>> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            terminal.notice("\nUse /exit or Ctrl-D to leave.")
        except EOFError:
            terminal.notice("")
            return


def _edit_lines() -> None:
    with contextlib.suppress(ImportError):  # Windows has no readline; its console edits lines itself.
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # A pasted text is then one message.


def _unquote(path: str) -> str:
    """A file that is dragged into a terminal arrives quoted or escaped as for a shell."""
    with contextlib.suppress(ValueError):
        if not os.path.exists(path) and len(words := shlex.split(path)) == 1:
            return words[0]
    return path
