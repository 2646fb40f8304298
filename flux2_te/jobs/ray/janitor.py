"""A small process that clears a private Ray away once the driver ends, however it ends.

Ray's workers outlive its shutdown by seconds, and its agents outlive a killed driver by a minute.
This file runs as a program: it reads process ids until its input closes.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def janitor(folder: str) -> Iterator[Callable[[], None]]:
    """Gives a function that hands over the processes which this one has started in the block."""
    child = subprocess.Popen(
        [sys.executable, __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # out of Ctrl-C's reach
    )
    others = set(psutil.Process().children(recursive=True))

    def hand_over() -> None:
        for process in set(psutil.Process().children(recursive=True)) - others:
            print(process.pid, file=child.stdin, flush=True)

    try:
        yield hand_over
    finally:
        child.communicate()


def _clear_away(folder: str) -> None:
    processes = set()  # each knows its start time, so an id that is used again is safe
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            processes.add(psutil.Process(int(line)))
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 30  # one that is stuck in a disk's driver cannot be killed
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
    shutil.rmtree(folder)


if __name__ == "__main__":
    _clear_away(sys.argv[1])
