"""Tells a stored file from a damaged one. XXH3 is many times faster than any disk."""

import zipfile
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import xxhash

from flux2_te.checkpoint.containers.safetensors_header import read_shard
from flux2_te.errors import Flux2TEError, log, shortened, warn
from flux2_te.outputs.stored import StoredEmbeddings, open_embeddings

READER_THREADS = 8
_TAIL_BYTES = 4096


def checksum(parts: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def checksum_of(path: Path) -> str | None:
    """Returns a file's checksum, or None if it cannot be read."""
    try:
        with path.open("rb", buffering=0) as file:
            return checksum(iter(partial(file.read, 2**20), b""))
    except OSError:
        return None


def of_embeddings(each: Iterable[str]) -> str:
    """Joins the checksums of a stacked file's prompts, which are written in any order."""
    return checksum(one.encode() for one in each)


def is_damaged(stored: StoredEmbeddings) -> bool:
    if stored.tensor is None or "checksum" not in stored.metadata:
        return False
    with stored.path.open("rb") as file:
        file.seek(stored.tensor.start)
        size = stored.tensor.size // stored.shape[0]
        each = [checksum([file.read(size)]) for _ in stored.prompts]
    return of_embeddings(each) != stored.metadata["checksum"]


def opens(path: Path) -> bool:
    try:
        if path.suffix == ".pt":
            return zipfile.is_zipfile(path)
        return bool(open_embeddings(path) if path.suffix == ".npy" else read_shard(path))
    except (OSError, Flux2TEError):
        return False


def is_whole_archive(path: Path) -> bool:
    """Whether a file from torch.save matches the checksums that it holds itself."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
        return False


def _looks_whole(path: Path) -> bool:
    """Whether a file with no checksum opens, is not cut, and does not end in zeros."""
    if not opens(path):
        return False
    with path.open("rb") as file:
        file.seek(max(file.seek(0, 2) - _TAIL_BYTES, 0))
        return any(file.read())


@dataclass
class Findings:
    read: int = 0
    damaged: list[Path] = field(default_factory=list)
    unknown: int = 0

    def check(self, sums: Mapping[Path, Collection[str]]) -> set[Path]:
        """Reads each file, given the checksums that were stored with it, and gives the damaged."""

        def sound(path: Path) -> bool:
            if sums[path]:
                return checksum_of(path) in sums[path]
            return _looks_whole(path)

        with ThreadPoolExecutor(READER_THREADS) as pool:
            bad = {path for path, ok in zip(sums, pool.map(sound, sums), strict=True) if not ok}
        self.read += len(sums)
        self.damaged += sorted(bad)
        self.unknown += sum(not known and path not in bad for path, known in sums.items())
        return bad

    def report(self) -> None:
        if self.read:
            log.info(f"checked {self.read:,} files: {len(self.damaged):,} damaged")
        if self.damaged:
            warn(f"damaged, and to be encoded again: {shortened(self.damaged, 20)}")
        if self.unknown:
            warn(
                f"{self.unknown:,} files were stored with no checksum. They open and are not cut, "
                "but a wrong value in them cannot be seen; delete them to have them encoded again"
            )
