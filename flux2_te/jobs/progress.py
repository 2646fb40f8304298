"""How far a job is, on stderr: a bar on a terminal, and plain lines in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

log = logging.getLogger("flux2_te")

_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of prompts that are finished."""
    began = last_line = time.monotonic()
    done = 0

    def status() -> str:
        rate = done / max(time.monotonic() - began, 1e-9)
        left = timedelta(seconds=round((total - done) / rate))
        return f"{done:,}/{total:,} prompts, {rate:.1f} a second, {left} left"

    if total > 1 and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        with Progress(BarColumn(), "{task.description}", console=Console(stderr=True)) as bar:
            task = bar.add_task(f"0/{total:,} prompts", total=total)

            def move_bar(count: int) -> None:
                nonlocal done
                done += count
                bar.update(task, completed=done, description=status())

            yield move_bar
        return

    def log_line(count: int) -> None:
        nonlocal done, last_line
        done += count
        if total > 1 and (done == total or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES):
            last_line = time.monotonic()
            log.info("%s", status())

    yield log_line
