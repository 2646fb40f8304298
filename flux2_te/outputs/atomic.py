"""Files that appear whole or not at all."""

import functools
import hashlib
import itertools
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from flux2_te.errors import Flux2TEError, cause_of
from flux2_te.outputs.names import is_device, name_problem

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
        raise Flux2TEError(f"cannot write {path}: {cause_of(error)}") from None


def patiently(change: Callable[[], object]) -> None:
    """Calls `change`, and tries again on Windows, where a virus scanner holds each new file."""
    for seconds in (0.01, 0.04, 0.15, 0.8) if sys.platform == "win32" else ():
        with suppress(PermissionError):
            change()
            return
        time.sleep(seconds)
    change()


def delete(*paths: Path) -> None:
    for path in paths:
        with naming_errors(path):
            patiently(functools.partial(path.unlink, missing_ok=True))


class PendingFile:
    """A file that gets its name, `path`, only if the block ends without error.

    Making one proves that the folder can be written.
    """

    def __init__(self, path: Path, partial: Path | None = None) -> None:
        self.path = path
        self._partial = partial or partial_path(path.parent)
        try:
            self.file: BinaryIO = self._partial.open("xb")
        except (KeyboardInterrupt, SystemExit):  # a signal is handled once the file exists
            if not self._partial.name.startswith(_UNNAMED):  # which may be another run's
                self._partial.unlink(missing_ok=True)
            raise

    def __enter__(self) -> "PendingFile":
        return self

    def discard(self) -> None:
        with suppress(OSError):  # closing flushes, which a full disk refuses again
            self.file.close()
        with suppress(PermissionError):  # the next run clears it
            self._partial.unlink(missing_ok=True)

    def _take_name(self) -> None:
        patiently(lambda: self._partial.replace(self.path))

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                with naming_errors(self.path):
                    self.file.flush()
                    os.fsync(self.file.fileno())
                    self.file.close()
                    self._take_name()
        finally:
            self.discard()


class _Output(PendingFile):
    """A file that holds a whole job's work, and takes another name rather than be lost."""

    def _take_name(self) -> None:
        try:
            super()._take_name()
        except PermissionError as error:
            other = next(path for path in _numbered(self.path) if not os.path.lexists(path))
            self._partial.rename(other)
            raise Flux2TEError(
                f"the results are in {other}, since {self.path} cannot be replaced: "
                f"{cause_of(error)}"
            ) from None


def _numbered(path: Path) -> Iterator[Path]:
    if not is_device(path.name):
        yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def check_name(path: Path) -> None:
    problem = name_problem(path.name)
    if problem:
        raise Flux2TEError(f"cannot write {path}: that {problem}")


def open_output(path: Path) -> PendingFile:
    check_name(path)
    with naming_errors(path):
        if path.exists() and not path.is_file():
            raise Flux2TEError(f"cannot write {path}: it is a folder or a device, not a file")
        stem = f".flux2-te-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}-"
        remove_partials(path.parent, stem)  # of two runs for one path, the later one wins
        return _Output(path, partial_path(path.parent, stem))


def slug(text: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", text.lower()))[:48].rstrip("-") or "prompt"


def _hold(descriptor: int) -> None:
    """Locks a file until it is closed. Windows needs no lock, since it deletes no open file."""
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
    _remove_abandoned(Path())
    for path in _numbered(Path(slug(text) + suffix)):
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
            held = os.dup(pending.file.fileno())
            stack.callback(os.close, held)
            with suppress(OSError):  # where there are no locks, no run clears another's file
                _hold(held)
        yield stack.enter_context(pending)
