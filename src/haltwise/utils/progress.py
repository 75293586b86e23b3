"""Progress with time left, on standard error: a bar in a terminal, an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

Advance = Callable[[float], None]

SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(description: str, total: float, *, done: float = 0) -> Iterator[Advance]:
    """Yield a function to call with each amount of work finished. `done` is what a resumed job has."""
    console = Console(stderr=True)
    bar = Progress(
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=120,
        redirect_stdout=False,
    )
    job = bar.add_task(escape(description), total=total, completed=int(done))
    last_line = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal last_line
        bar.advance(job, amount)
        if bar.disable and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line, task = time.monotonic(), bar.tasks[job]
            left = "" if task.time_remaining is None else f", {timedelta(seconds=task.time_remaining)} left"
            console.out(f"{description}: {task.percentage:.0f}%{left}", highlight=False)

    with bar:
        yield advance
