"""Progress with time left, on standard error: a bar in a terminal or notebook, or lines in a log."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import IO

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

Advance = Callable[[float], None]

SECONDS_BEFORE_SHOWING = 1
SECONDS_BETWEEN_LINES = 30

_hidden = ContextVar("hidden", default=False)


class PipeConsole(Console):
    """A console whose reader may leave, as `head` does. The work then goes on in silence."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        silence(self.file)


def silence(stream: IO[str]) -> None:
    """Send all further output nowhere, including what Python flushes on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def progress(description: str, total: float, *, done: float = 0) -> Iterator[Advance]:
    """Yield a function to call with each amount of work finished. `done` is what a resumed job has.

    Work that ends quickly shows nothing, and neither does work inside other work that shows its progress.
    """
    if _hidden.get():
        yield lambda amount: None
        return
    bar: Progress | None = None
    last_line = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal bar, done, last_line
        done += amount
        waited = time.monotonic() - last_line
        if bar is None and waited < SECONDS_BEFORE_SHOWING:
            return
        if bar is None:
            bar = _start_bar(description, total, done)
        bar.update(bar.task_ids[0], completed=done)
        if bar.disable and waited > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            task = bar.tasks[0]
            left = "" if task.time_remaining is None else f", {timedelta(seconds=task.time_remaining)} left"
            bar.console.out(f"{description}: {task.percentage:.0f}%{left}", highlight=False)

    try:
        with progress_hidden():
            yield advance
    finally:
        if bar is not None and not bar.disable:
            bar.stop()


@contextmanager
def progress_hidden() -> Iterator[None]:
    """Show no progress for the work inside."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


def _start_bar(description: str, total: float, done: float) -> Progress:
    console = PipeConsole(stderr=True)
    bar = Progress(
        console=console,
        transient=True,
        disable=not (console.is_terminal or console.is_jupyter),
        refresh_per_second=2,
        speed_estimate_period=120,
        redirect_stdout=False,
    )
    bar.add_task(escape(description), total=total, completed=int(done))
    bar.start()
    return bar
