"""A small process that clears a private Ray away once the driver ends, however and whenever.

Ray's workers outlive its shutdown by seconds, and its agents outlive a killed driver by a minute.
This file also runs as that program, which waits until its input closes.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_MARK = "FLUX2_TE_RAY_FOLDER"  # inherited, so that even an orphan is known by it


@contextmanager
def cleaning_up(folder: str) -> Iterator[None]:
    """Ends every process that descends from one started in the block, and removes `folder`."""
    # Not at the top: run as a program, this file cannot import a package that is not installed.
    from flux2_te.overriding import overriding_environment

    child = subprocess.Popen(
        [sys.executable, __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of Ctrl-C's reach
    )
    try:
        # Without SPT_NOENV, a process that sets its title overwrites what others see of the mark.
        with overriding_environment({_MARK: folder, "SPT_NOENV": "1"}):
            yield
    finally:
        child.communicate()


def _running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _clear_away(folder: str) -> None:
    deadline = time.monotonic() + 30  # one that is stuck in a disk's driver cannot be killed
    found: set[psutil.Process] = set()
    while time.monotonic() < deadline:
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == folder:
                    found.add(process)
                    process.kill()
        if not any(map(_running, found)):
            break
        time.sleep(0.02)
    shutil.rmtree(folder)


if __name__ == "__main__":
    sys.stdin.read()
    _clear_away(sys.argv[1])
