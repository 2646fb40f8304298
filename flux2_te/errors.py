"""What the package raises, warns and logs with, and how values are shown in messages."""

import errno
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

log = logging.getLogger("flux2_te")
HOST_ADVICE = "Lower --max-length or --batch-size, or close other programs"
_LONGEST_FOLDER = 248  # on Windows, where a file's path may have 12 characters more


class Flux2TEError(Exception):
    """Bad input, or a request that this machine cannot meet. The message names the cause."""


class NoRoom(Flux2TEError):
    """The device has too little free memory, which may change."""

    needed = 0  # the bytes that would do, where they are known


class OutOfMemory(NoRoom):
    def __init__(self, advice: str, holder: str = "the GPU") -> None:
        super().__init__(advice, holder)
        self.advice = advice
        self.holder = holder

    def __str__(self) -> str:
        return f"{self.holder} ran out of memory; {self.advice}"


class Flux2TEWarning(UserWarning):
    """The result is as asked, but may not be what was meant: a cut prompt, unusual taps."""


def warn(message: str, stacklevel: int = 1) -> None:
    warnings.warn(message, Flux2TEWarning, stacklevel=stacklevel + 1)


def too_long(*paths: object) -> str:
    """Returns advice if a path may be too long for Windows, which calls such a file missing."""
    lengths = (len(os.path.abspath(str(path))) for path in paths if path)  # noqa: PTH100
    if sys.platform != "win32" or max(lengths, default=0) < _LONGEST_FOLDER:
        return ""
    return (
        ". Its path may be too long for Windows: use a shorter folder, "
        "or turn on LongPathsEnabled in the registry"
    )


def cause_of(error: OSError) -> str:
    cause = str(error.strerror or error).rstrip(".")
    if sys.platform == "win32" and isinstance(error, PermissionError):
        return (
            f"{cause}. Windows lets no one change a file that a program has open, such as a "
            "trainer or ComfyUI: close it, or check the file's permissions"
        )
    if error.errno in (errno.ENOENT, errno.EINVAL):
        return cause + too_long(error.filename, error.filename2)
    return cause


@contextmanager
def naming_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Flux2TEError(f"cannot read {error.filename}: {cause_of(error)}") from None


def refuse_lfs_pointer(path: object, first_bytes: bytes) -> None:
    if first_bytes.startswith(b"version https://git-lfs"):
        raise Flux2TEError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def need_extra(what: str, extra: str, *modules: str) -> None:
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise Flux2TEError(
            f'{what} needs {" and ".join(missing)}: in a clone, pip install ".[{extra}]"'
        )


def shortened(items: Sequence[object], most: int) -> str:
    """The first `most` items with commas between them, and an ellipsis if there are more."""
    shown = ", ".join(map(str, items[:most]))
    return f"{shown}, ..." if items[most:] else shown


def printable(message: str) -> str:
    """Escapes control characters, so that a path or a tensor's name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
