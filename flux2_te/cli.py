"""The command line. Errors become exit codes here and nowhere else."""

import gc
import logging
import os
import signal
import sys
import warnings
from contextlib import suppress

import typer

from flux2_te.commands.bench import bench
from flux2_te.commands.encode import encode
from flux2_te.commands.inspect import inspect
from flux2_te.commands.install_comfyui import install_comfyui
from flux2_te.commands.serve import serve
from flux2_te.commands.verify import verify
from flux2_te.errors import HOST_ADVICE, Flux2TEError, Flux2TEWarning, OutOfMemory, log, printable
from flux2_te.version import VERSION

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (encode, serve, inspect, verify, bench, install_comfyui):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"flux2-te {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Turn prompts into FLUX.2 prompt embeddings."""


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        print(label + printable(record.getMessage()), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    handler = _Stderr()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # Unwinding removes partial files, which dying on the spot would leave.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", Flux2TEWarning)
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            # On Windows, typer would put file names for a prompt's * and values for its %NAME%.
            app(arguments, prog_name="flux2-te", windows_expand_args=False)
    except (Flux2TEError, OSError) as error:
        log.error("%s", error)
        sys.exit(1)
    except MemoryError:
        log.error("%s", OutOfMemory(HOST_ADVICE, "the machine"))
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, before)
        log.removeHandler(handler)


def run() -> None:
    """The program. Collecting and tearing down torch's many objects would add most of a second."""
    gc.set_threshold(100_000)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        main()
    except SystemExit as stop:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(int(stop.code or 0))  # every file has been synced and closed by now
