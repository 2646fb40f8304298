"""Which files in another program's cache we wrote, and from what.

Its names do not cover the weights, and sometimes not the caption. So each file is noted, before it
gets its name, with its size, its modification time and a hash of all that decided its values.

Appends from two machines can overwrite each other on a network disk. So each process notes its
files on a page of its own, and the pages join the journal when the job ends or the next one begins.
"""

import json
import os
import secrets
import threading
from pathlib import Path

from flux2_te.errors import Flux2TEError
from flux2_te.outputs.atomic import PendingFile, naming_errors

JOURNAL_VERSION = 1


_PAGE = secrets.token_hex(8)  # this process's
_page_lock = threading.Lock()


def write_noted(
    root: Path, tool: str, name: str, key: str, parts: list[bytes | memoryview]
) -> None:
    path = root / name
    with naming_errors(path), PendingFile(path) as pending:
        pending.file.writelines(parts)
        pending.file.flush()
        os.fsync(pending.file.fileno())  # a network disk settles the time only now
        status = os.fstat(pending.file.fileno())
        line = json.dumps([name, key, status.st_size, status.st_mtime_ns])
        with _page_lock, (root / f".flux2-te-{tool}.{_PAGE}.jsonl").open("ab") as page:
            page.write(b"\n" + line.encode())


class Journal:
    def __init__(self, root: Path, tool: str) -> None:
        self._root, self._path = root, root / f".flux2-te-{tool}.jsonl"
        self.weights: dict[str, str] = {}  # the files' stamp -> their digest
        self.ours: dict[str, str] = {}  # name -> key, of the files that are still as we left them
        self._lines: dict[str, bytes] = {}
        if self._path.exists():
            self._read()

    def _pages(self) -> list[Path]:
        return list(self._root.glob(f"{self._path.stem}.{'[0-9a-f]' * len(_PAGE)}.jsonl"))

    def _read(self) -> None:
        with naming_errors(self._path):
            whole = b"".join(path.read_bytes() for path in (self._path, *self._pages()))
        first, *lines = whole.split(b"\n")
        try:
            header = json.loads(first)
            if header["format_version"] > JOURNAL_VERSION:
                raise Flux2TEError(f"{self._path} is from a later flux2-te; upgrade to read it")
            self.weights = dict(header["weights"])
        except (ValueError, KeyError, TypeError):
            raise Flux2TEError(f"{self._path} is not a journal that flux2-te wrote") from None
        for line in lines:
            try:
                name, key, size, modified = json.loads(line)
                status = (self._root / name).stat()
            except (ValueError, TypeError, OSError):
                continue  # a line cut by a kill, or a file that is gone
            inside = not Path(name).is_absolute() and ".." not in Path(name).parts
            if inside and (status.st_size, status.st_mtime_ns) == (size, modified):
                self.ours[name], self._lines[name] = key, line

    def save(self) -> None:
        """Writes it anew, without the files that are no longer ours."""
        header = json.dumps({"format_version": JOURNAL_VERSION, "weights": self.weights}).encode()
        with naming_errors(self._path), PendingFile(self._path) as pending:
            pending.file.write(b"\n".join([header, *self._lines.values()]))
        with naming_errors(self._path):
            for page in self._pages():
                page.unlink()

    def gather(self) -> None:
        """Takes in the pages as they are. A network disk may be slow to show their files."""
        with naming_errors(self._path), self._path.open("ab") as journal:
            for page in self._pages():
                journal.write(page.read_bytes())
                journal.flush()
                os.fsync(journal.fileno())
                page.unlink()

    def delete(self, name: str) -> None:
        with naming_errors(self._root / name):
            (self._root / name).unlink()
        del self.ours[name], self._lines[name]
