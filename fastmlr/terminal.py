"""Tables and progress bars. Nothing that is printed here is read as markup."""

import io
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LITERAL: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
_SECONDS_A_LINE = 10  # of progress, where it cannot be redrawn


def console(stderr: bool = False) -> Console:
    result = Console(stderr=stderr, **_LITERAL)
    if not result.is_terminal:
        result.width = 200  # a file or a pipe has no edge to wrap at
    return result


def plain(text: object) -> str:
    """Users' text with its control characters spelled out, so a terminal does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: object, stderr: bool = False) -> None:
    console(stderr).print(plain(text), soft_wrap=True)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> None:
    console().print(_table(columns, rows, text_columns))


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """What `print_table` prints, as plain text."""
    text = io.StringIO()
    page = Console(
        file=text, width=console().width, color_system=None, force_jupyter=False, **_LITERAL
    )
    page.print(_table(columns, rows, text_columns))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> Table:
    """The first `text_columns` are set to the left, and the numbers after them to the right."""
    headers = (
        Column(plain(name), justify="left" if place < text_columns else "right", overflow="fold")
        for place, name in enumerate(columns)
    )
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(plain, row))
    return table


class _Lines(progress.Progress):
    """For a file or a pipe, where nothing can be redrawn: a line now and then, while work lasts."""

    def __init__(self) -> None:
        super().__init__(console=console(stderr=True), disable=True, auto_refresh=False)
        self._last_line = time.monotonic()

    def advance(self, task_id: progress.TaskID, advance: float = 1) -> None:
        self.update(task_id, advance=advance)

    def update(self, task_id: progress.TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        if time.monotonic() - self._last_line >= _SECONDS_A_LINE:
            self._last_line = time.monotonic()
            task = next(task for task in self.tasks if task.id == task_id)
            total = "" if task.total is None else f"/{task.total:.0f}"
            done = f"{task.completed:.0f}{total} after {task.elapsed or 0:.0f} s"
            say(f"{task.description}: {done}", stderr=True)

    def stop(self) -> None:
        """Rich's would leave a blank line."""


def progress_bar(show: bool = True, transient: bool = False) -> progress.Progress:
    """On standard error, so that results can be piped."""
    if show and not (sys.stderr.isatty() or console().is_jupyter):
        return _Lines()
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console(stderr=True),
        disable=not show,
        transient=transient,
        refresh_per_second=2,
    )
