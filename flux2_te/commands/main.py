"""Runs one command. Errors become exit codes here and nowhere else."""

import logging
import sys
import warnings

from flux2_te.commands.app import app
from flux2_te.commands.signals import stopping_on_signals
from flux2_te.errors import (
    HOST_ADVICE,
    Flux2TEError,
    Flux2TEWarning,
    OutOfMemory,
    log,
    printable,
    too_long,
)

# Not by `levelname`, which any library can change, as convert_to_quant does.
_LABELS = {logging.WARNING: "warning: ", logging.ERROR: "error: "}


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = _LABELS.get(record.levelno, "")
        print(label + printable(record.getMessage()), file=sys.stderr)


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        raise Flux2TEError(f"cannot write to stdout: {error.strerror}") from None


def run_command(arguments: list[str] | None) -> None:
    """Runs the command that `arguments` name, and always ends with SystemExit."""
    handler = _Stderr()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with stopping_on_signals(), warnings.catch_warnings():
            warnings.simplefilter("always", Flux2TEWarning)
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            try:
                # On Windows, typer would put file names for a prompt's * and values for its %NAME%.
                app(arguments, prog_name="flux2-te", windows_expand_args=False)
            finally:
                _flush_stdout()
    except (Flux2TEError, OSError) as error:
        log.error("%s%s", error, too_long(getattr(error, "filename", None)))
        sys.exit(1)
    except MemoryError:
        log.error("%s", OutOfMemory(HOST_ADVICE, "the machine"))
        sys.exit(1)
    finally:
        log.removeHandler(handler)
