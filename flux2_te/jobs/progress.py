"""How far a job is, on stderr: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from flux2_te.errors import log

_SECONDS_BETWEEN_LINES = 10.0


class Advance(Protocol):
    def __call__(self, count: int, /, took: float | None = None) -> None:
        """Counts `count` more prompts as done. The first call's `took` leaves a slow start out."""


@contextmanager
def progress(total: int, unit: str = "prompts") -> Iterator[Advance]:
    began = last_line = time.monotonic()
    done = 0

    def status(count: int, took: float | None) -> str:
        nonlocal began, done
        if took and not done:
            began = time.monotonic() - took
        done += count
        rate = done / max(time.monotonic() - began, 1e-9)
        left = timedelta(seconds=round((total - done) / rate))
        return f"{done:,}/{total:,} {unit}, {rate:.1f} a second, {left} left"

    if total > 1 and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        columns = (BarColumn(), "{task.description}")
        console = Console(stderr=True)
        with Progress(*columns, console=console, redirect_stdout=False) as bar:
            task = bar.add_task(f"0/{total:,} {unit}", total=total)

            def move_bar(count: int, /, took: float | None = None) -> None:
                bar.update(task, advance=count, description=status(count, took))

            yield move_bar
        return

    def log_line(count: int, /, took: float | None = None) -> None:
        nonlocal last_line
        line = status(count, took)
        if total > 1 and (done == total or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES):
            last_line = time.monotonic()
            log.info("%s", line)

    yield log_line
