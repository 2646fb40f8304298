"""A dataset folder: a file for each distinct prompt, a manifest, and a record of the job.

A file's name is a hash of all that decides its contents, so a file that exists is never stale, and
no id or prompt has any say in a path.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flux2_te.errors import Flux2TEError
from flux2_te.outputs.atomic import PendingFile, naming_errors, remove_partials
from flux2_te.outputs.paged import Paged

MANIFEST = "manifest.jsonl"
RECORD = "flux2-te.json"
LEDGER = ".flux2-te-files"  # every name that a job here set out to write
FOLDER_VERSION = 1
FILE_NAME = re.compile(r"[0-9a-f]{32}\.(safetensors|npy)")


@dataclass
class Record:
    format_version: int = FOLDER_VERSION
    complete: bool = False  # false from a job's first change to the folder until its manifest
    settings: dict[str, Any] = field(default_factory=dict)
    manifest_sha256: list[str] = field(default_factory=list)  # the old and the new, during a change
    listed_bytes: int = 0  # of the manifest's files together
    weights: dict[str, str] = field(default_factory=dict)  # the files' stamp -> their digest


def read_record(root: Path) -> Record | None:
    path = root / RECORD
    try:
        raw = json.loads(path.read_bytes())
        if raw["format_version"] > FOLDER_VERSION:
            raise Flux2TEError(f"{path} is from a later flux2-te; upgrade to read it")
        return Record(**{name: raw[name] for name in vars(Record())})
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Flux2TEError(f"{path} is not a record that flux2-te wrote ({error!r})") from None


def checksums_in(root: Path) -> Paged:
    """Rows of a file's name and its checksum, added before the file gets that name."""
    return Paged(root / ".flux2-te-sums.jsonl", version=1)


def file_names(settings: dict[str, Any], texts: Iterable[str], suffix: str) -> list[str]:
    lead = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).digest()
    return [hashlib.sha256(lead + text.encode()).hexdigest()[:32] + suffix for text in texts]


class Directory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = read_record(root) or Record()

    def known_tokens(self) -> dict[str, int]:
        """The manifest's token counts, by file. A manifest that we did not write is refused."""
        path, digest, tokens = self.root / MANIFEST, hashlib.sha256(), {}
        if not path.exists() and not path.is_symlink():
            return {}
        with naming_errors(path), path.open("rb") as file:
            for line in file:
                digest.update(line)
            if digest.hexdigest() not in self.record.manifest_sha256:
                raise Flux2TEError(
                    f"{path} was not written by flux2-te, or was edited since. "
                    "It will not be overwritten: move it, or choose another folder"
                )
            file.seek(0)
            for row in map(json.loads, file):
                tokens[row["file"]] = row["tokens"]
        self.record.manifest_sha256 = [digest.hexdigest()]
        return tokens

    def stored_names(self) -> set[str]:
        names = os.listdir(self.root) if self.root.is_dir() else ()  # noqa: PTH208 (far quicker)
        return set(filter(FILE_NAME.fullmatch, names))

    def _size(self, names: Iterable[str]) -> int:
        with naming_errors(self.root):
            return sum(os.stat(f"{self.root}/{name}").st_size for name in names)  # noqa: PTH116

    def intact(self, listed: set[str], stored: set[str]) -> set[str]:
        """The manifest's files, if none is missing or has changed size: none need be opened."""
        return (
            listed if listed <= stored and self._size(listed) == self.record.listed_bytes else set()
        )

    def claim(self, names: Iterable[str]) -> None:
        with naming_errors(self.root / LEDGER), (self.root / LEDGER).open("ab") as file:
            file.writelines(b"\n" + name.encode() for name in names)

    def claimed(self, names: Iterable[str]) -> set[str]:
        """Those of `names` that a job here wrote. No other file is ever replaced or deleted."""
        path, wanted = self.root / LEDGER, set(names)
        if not (wanted and path.exists()):
            return set()
        with naming_errors(path):
            return wanted.intersection(path.read_text("latin-1").split())

    def save_record(self) -> None:
        with naming_errors(self.root / RECORD), PendingFile(self.root / RECORD) as pending:
            pending.file.write(json.dumps(asdict(self.record), indent=1).encode() + b"\n")

    def finish(self, rows: Iterable[dict[str, Any]]) -> None:
        """The record learns the manifest's hash first, so that a kill cannot make it foreign."""
        digest, names = hashlib.sha256(), set()
        with naming_errors(self.root / MANIFEST), PendingFile(self.root / MANIFEST) as pending:
            for row in rows:
                line = json.dumps(row).encode() + b"\n"
                digest.update(line)
                pending.file.write(line)
                names.add(row["file"])
            self.record.manifest_sha256.append(digest.hexdigest())
            self.record.complete = False
            self.save_record()
        self.record.listed_bytes = self._size(names)
        self.record.manifest_sha256, self.record.complete = [digest.hexdigest()], True
        self.save_record()


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """Makes the folder, and holds it until the block or the process ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(root / ".flux2-te.lock")
    with naming_errors(root):
        root.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise Flux2TEError(f"another flux2-te job is writing to {root}") from None
    try:
        with naming_errors(root):
            remove_partials(root)
        yield
    finally:
        lock.release()
