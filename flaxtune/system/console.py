"""Messages and progress bars, on standard error."""

import sys
import time

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from flaxtune.system.escaping import escape_control_characters, escape_message

# The minimum interval between two progress lines.
LOG_INTERVAL_SECONDS = 60
NOTEBOOK_REFRESH_SECONDS = 0.25


class Console:
    """Shows progress as one bar in a terminal, one updated line in a notebook, or a line a minute in a file.

    Args:
        quiet: show nothing.
        title: a prefix for progress labels. A console with a title prints no messages.
    """

    def __init__(self, quiet: bool = False, title: str = "") -> None:
        self._title = title
        self._is_notebook = rich.console.Console().is_jupyter
        self._rich_console = rich.console.Console(
            stderr=True, quiet=quiet, force_jupyter=False, markup=False, highlight=False, emoji=False
        )
        self._bar: Progress | None = None
        self._label = ""
        self._last_line_time = 0.0
        self._notebook_line_width = 0

    def create_progress_console(self, title: str) -> "Console":
        """Return a console for one run of many, which shows progress under `title` and prints no messages."""
        return Console(self._rich_console.quiet, f"{title}: ")

    def mute(self) -> None:
        """Show nothing from now on."""
        self._rich_console.quiet = True

    def print_message(self, text: str) -> None:
        """Remove any progress bar, and print `text` with its control characters escaped."""
        self.close()
        if not self._title:
            self._rich_console.print(escape_message(text), soft_wrap=True)

    def show_progress(self, label: str, completed: int = 0, total: int | None = None) -> None:
        """Update the progress bar, or start one if `label` is new. Without `total`, it is indeterminate."""
        label = escape_control_characters(self._title + label)
        if self._bar is None or label != self._label:
            self._bar = self._start_bar(label, completed, total)
        (task,) = self._bar.tasks
        self._bar.update(task.id, completed=completed)
        interval = NOTEBOOK_REFRESH_SECONDS if self._is_notebook else LOG_INTERVAL_SECONDS
        if total and not self._supports_bars and time.monotonic() - self._last_line_time > interval:
            self._last_line_time = time.monotonic()
            remaining = "" if task.time_remaining is None else f", {task.time_remaining:.0f} s left"
            self._print_progress_line(f"{label}: {completed} of {total}{remaining}")

    def close(self) -> None:
        """Remove the progress bar or line, if there is one."""
        if self._bar is not None and self._supports_bars:
            self._bar.stop()
        if self._notebook_line_width:
            self._print_progress_line("")
        self._bar = None
        self._notebook_line_width = 0

    @property
    def _supports_bars(self) -> bool:
        return self._rich_console.is_terminal and not self._is_notebook

    def _start_bar(self, label: str, completed: int, total: int | None) -> Progress:
        self.close()
        count_columns = [MofNCompleteColumn(), TimeRemainingColumn()] if total else []
        columns = [TextColumn("{task.description}", markup=False), BarColumn(), *count_columns]
        bar = Progress(*columns, console=self._rich_console, transient=True, refresh_per_second=4)
        bar.add_task(label, total=total, completed=completed)
        self._label = label
        self._last_line_time = time.monotonic()
        if self._supports_bars:
            bar.start()
        return bar

    def _print_progress_line(self, line: str) -> None:
        if not self._is_notebook:
            self._rich_console.print(line)
        elif not self._rich_console.quiet:
            print(
                f"\r{line:{self._notebook_line_width}}", end="" if line else "\r", file=sys.stderr, flush=True
            )
            self._notebook_line_width = len(line)
