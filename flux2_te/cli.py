"""The program's entry. It imports next to nothing, so that it is ready for Ctrl-C at once."""

import gc
import os
import signal
import sys
from contextlib import suppress


def main(arguments: list[str] | None = None) -> None:
    from flux2_te.commands.main import run_command

    run_command(arguments)


def run() -> None:
    """Runs `main` as a process of its own."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # before a command begins, nothing is undone
    if sys.stdout is None:
        sys.exit("error: cannot write to stdout: it is closed")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Collecting and tearing down torch's many objects would add most of a second.
    gc.set_threshold(100_000)
    try:
        main()
    except SystemExit as stop:
        with suppress(OSError):
            sys.stderr.flush()
        os._exit(int(stop.code or 0))  # every file has been synced and closed by now
