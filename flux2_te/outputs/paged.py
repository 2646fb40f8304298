"""A file of JSON lines that many processes add to, and that a kill may cut.

Appends from two machines can overwrite each other on a network disk. So each process has a page of
its own, and the pages join the file when the job ends or the next one begins.
"""

import json
import os
import secrets
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flux2_te.errors import Flux2TEError
from flux2_te.outputs.atomic import PendingFile, delete, naming_errors

_PAGE = secrets.token_hex(8)  # this process's
_page_lock = threading.Lock()


@dataclass(frozen=True)
class Paged:
    path: Path
    version: int

    def _pages(self) -> list[Path]:
        return list(self.path.parent.glob(f"{self.path.stem}.{'[0-9a-f]' * len(_PAGE)}.jsonl"))

    def add(self, row: Sequence[object]) -> None:
        with _page_lock, self.path.with_suffix(f".{_PAGE}.jsonl").open("ab") as page:
            page.write(b"\n" + json.dumps(row).encode())

    def read(self) -> tuple[dict[str, Any], list[list[Any]]]:
        """Returns the header and the whole rows, each of which begins with a name."""
        if not self.path.exists():
            return {}, []
        with naming_errors(self.path):
            whole = b"".join(path.read_bytes() for path in (self.path, *self._pages()))
        first, *lines = whole.split(b"\n")
        rows = []
        try:
            header = json.loads(first)
            if header["format_version"] > self.version:
                raise Flux2TEError(f"{self.path} is from a later flux2-te; upgrade to read it")
        except (ValueError, KeyError, TypeError):
            raise Flux2TEError(f"{self.path} is damaged, or not flux2-te's; move it away") from None
        for line in lines:
            with suppress(ValueError):
                rows.append(json.loads(line))
        rows = [row for row in rows if isinstance(row, list) and row and isinstance(row[0], str)]
        return header, rows

    def save(self, rows: Iterable[Sequence[object]], **header: object) -> None:
        """Replaces the file and all its pages with these rows."""
        lines = [{"format_version": self.version, **header}, *rows]
        with naming_errors(self.path), PendingFile(self.path) as pending:
            pending.file.write("\n".join(map(json.dumps, lines)).encode())
        delete(*self._pages())

    def delete(self) -> None:
        delete(*self._pages(), self.path)

    def gather(self) -> None:
        """Appends the pages unchecked, since a network disk may be slow to show their files."""
        with naming_errors(self.path), self.path.open("ab") as file:
            for page in self._pages():
                file.write(page.read_bytes())
                file.flush()
                os.fsync(file.fileno())
                delete(page)
