"""Files that appear whole or not at all."""

import hashlib
import itertools
import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from flux2_te.errors import Flux2TEError

_IN_LOCKED_FOLDER = ".flux2-te-job-"
_UNNAMED = ".flux2-te-new-"


def partial_path(folder: Path, stem: str = _IN_LOCKED_FOLDER) -> Path:
    return folder / f"{stem}{secrets.token_hex(8)}.partial"


def remove_partials(folder: Path, stem: str = _IN_LOCKED_FOLDER) -> None:
    """Delete what a killed run left half written."""
    for path in folder.glob(f"{stem}*.partial"):
        path.unlink(missing_ok=True)


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Flux2TEError(f"cannot write {path}: {error.strerror or error}") from None


class PendingFile:
    """Written under a hidden name, synced, and renamed to `path` if the block ends without error.

    Making one proves that the folder can be written.
    """

    def __init__(self, path: Path, partial: Path | None = None) -> None:
        self.path = path
        self._partial = partial or partial_path(path.parent)
        self.file: BinaryIO = self._partial.open("xb")

    def __enter__(self) -> "PendingFile":
        return self

    def discard(self) -> None:
        with suppress(OSError):  # closing flushes, which a full disk refuses again
            self.file.close()
        self._partial.unlink(missing_ok=True)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                with naming_errors(self.path):
                    self.file.flush()
                    os.fsync(self.file.fileno())
                    self.file.close()
                    self._partial.replace(self.path)
        finally:
            self.discard()


def open_output(path: Path) -> PendingFile:
    with naming_errors(path):
        if path.exists() and not path.is_file():
            raise Flux2TEError(f"cannot write {path}: it is a folder or a device, not a file")
        stem = f".flux2-te-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}-"
        remove_partials(path.parent, stem)  # of two runs for one path, the later one wins
        return PendingFile(path, partial_path(path.parent, stem))


def slug(text: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", text.lower()))[:48].rstrip("-") or "prompt"


def _hold(descriptor: int) -> None:
    """Until it is closed. Windows needs no lock, since it deletes no file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(f"{_UNNAMED}*.partial"):
        with suppress(OSError):  # a run holds it, or it has just got its name
            with path.open("r+b") as file:
                _hold(file.fileno())
            path.unlink()


@contextmanager
def open_unused_name(text: str, suffix: str) -> Iterator[PendingFile]:
    """A new file in the working folder, named after `text`.

    The hidden file's name follows from the final one, so two runs at once cannot pick the same.
    """
    stem = slug(text)
    _remove_abandoned(Path())
    for number in itertools.count(1):
        path = Path(f"{stem}{suffix}" if number == 1 else f"{stem}-{number}{suffix}")
        with naming_errors(path):
            try:
                pending = PendingFile(path, Path(f"{_UNNAMED}{path}.partial"))
            except FileExistsError:
                continue
        if not os.path.lexists(path):
            break
        pending.discard()
    with ExitStack() as stack:
        if sys.platform != "win32":  # the lock must outlast the rename
            stack.callback(os.close, held := os.dup(pending.file.fileno()))
            with suppress(OSError):  # where there are no locks, no run clears another's file
                _hold(held)
        yield stack.enter_context(pending)
