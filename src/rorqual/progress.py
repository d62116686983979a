"""Progress bars. They go to standard error, and only if that is a terminal."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

Advance = Callable[[int], None]


@contextlib.contextmanager
def progress_bar(label: str, total: int, *, in_bytes: bool = False) -> Iterator[Advance]:
    console = Console(stderr=True)
    done = progress.DownloadColumn(binary_units=True) if in_bytes else progress.MofNCompleteColumn()
    columns = progress.TextColumn(label), progress.BarColumn(), done, progress.TimeRemainingColumn()
    bar = progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)
