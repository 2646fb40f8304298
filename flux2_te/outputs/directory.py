"""A dataset folder: a file for each distinct prompt, a manifest, and a record of the job.

A file's name is a hash of all that decides its contents, so a file that exists is never stale, and
no id or prompt has any say in a path.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flux2_te.errors import Flux2TEError, cause_of
from flux2_te.outputs.atomic import PendingFile, naming_errors, remove_partials

MANIFEST = "manifest.jsonl"
RECORD = "flux2-te.json"
CLAIMS = ".flux2-te-files"  # every name that a job here set out to write
FOLDER_VERSION = 2
FILE_NAME = re.compile(r"[0-9a-f]{32}\.(safetensors|npy)")


@dataclass
class Record:
    format_version: int = FOLDER_VERSION
    complete: bool = False  # false from a job's first change to the folder until its manifest
    settings: dict[str, Any] = field(default_factory=dict)
    manifest_sha256: list[str] = field(default_factory=list)  # the old and the new, during a change
    weights: dict[str, str] = field(default_factory=dict)  # the files' stamp -> their digest
    inputs: list[str] = field(default_factory=list)  # as `noted` gives them; "" stands for stdin


class Listed(NamedTuple):
    """One line of the manifest."""

    id: str
    prompt: str
    file: str
    tokens: int


def read_manifest(path: Path, known: Collection[str]) -> tuple[str, list[Listed] | None]:
    """Returns its hash and its rows. There are no rows unless the hash is one of `known`."""
    with path.open("rb") as file:
        digest = hashlib.sha256()
        for line in file:
            digest.update(line)
        found = digest.hexdigest()
        if found not in known:
            return found, None
        file.seek(0)
        rows = map(json.loads, file)
        return found, [Listed(row["id"], row["prompt"], row["file"], row["tokens"]) for row in rows]


def read_record(root: Path) -> Record | None:
    path = root / RECORD
    try:
        raw = json.loads(path.read_bytes())
        if raw["format_version"] > FOLDER_VERSION:
            raise Flux2TEError(f"{path} is from a later flux2-te; upgrade to read it")
        if raw["format_version"] == 1:
            raw |= {"format_version": FOLDER_VERSION, "inputs": []}
        return Record(**{name: raw[name] for name in vars(Record())})
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Flux2TEError(f"{path} is not a record that flux2-te wrote ({error!r})") from None


def file_names(settings: dict[str, Any], texts: Iterable[str], suffix: str) -> list[str]:
    lead = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).digest()
    return [hashlib.sha256(lead + text.encode()).hexdigest()[:32] + suffix for text in texts]


class Directory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = read_record(root) or Record()

    def manifest(self) -> list[Listed]:
        """The last job's prompts. A manifest that we did not write is refused."""
        path = self.root / MANIFEST
        if not path.exists() and not path.is_symlink():
            return []
        with naming_errors(path):
            digest, rows = read_manifest(path, self.record.manifest_sha256)
        if rows is None:
            raise Flux2TEError(
                f"{path} was not written by flux2-te, or was edited since. "
                "It will not be overwritten: move it, or choose another folder"
            )
        self.record.manifest_sha256 = [digest]
        return rows

    def stored_names(self) -> set[str]:
        names = os.listdir(self.root) if self.root.is_dir() else ()  # noqa: PTH208 (far quicker)
        return set(filter(FILE_NAME.fullmatch, names))

    def status(self, name: str) -> os.stat_result:
        try:
            return os.stat(f"{self.root}/{name}")  # noqa: PTH116 (a Path doubles the time)
        except OSError as error:
            raise Flux2TEError(f"cannot read {self.root / name}: {cause_of(error)}") from None

    def claim(self, names: Iterable[str]) -> None:
        with naming_errors(self.root / CLAIMS), (self.root / CLAIMS).open("ab") as file:
            file.writelines(b"\n" + name.encode() for name in names)

    def claimed(self, names: Iterable[str]) -> set[str]:
        """Those of `names` that a job here wrote. No other file is ever replaced or deleted."""
        path = self.root / CLAIMS
        wanted = set(names)
        if not (wanted and path.exists()):
            return set()
        with naming_errors(path):
            return wanted.intersection(path.read_text("latin-1").split())

    def save_record(self) -> None:
        with naming_errors(self.root / RECORD), PendingFile(self.root / RECORD) as pending:
            pending.file.write(json.dumps(asdict(self.record), indent=1).encode() + b"\n")

    def finish(self, rows: Iterable[dict[str, Any]]) -> None:
        """Writes the manifest. The record gets its hash first, so a kill cannot make it foreign."""
        digest = hashlib.sha256()
        with naming_errors(self.root / MANIFEST), PendingFile(self.root / MANIFEST) as pending:
            for row in rows:
                line = json.dumps(row).encode() + b"\n"
                digest.update(line)
                pending.file.write(line)
            self.record.manifest_sha256.append(digest.hexdigest())
            self.record.complete = False
            self.save_record()
        self.record.manifest_sha256 = [digest.hexdigest()]
        self.record.complete = True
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
