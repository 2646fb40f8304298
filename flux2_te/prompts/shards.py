"""WebDataset's tar shards, read in place. A sample's files share their name up to its first dot."""

import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.kinds import IMAGES
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.reading import Reading
from flux2_te.prompts.sidecars import add_captions, check_caption_size, no_captions, read_caption

_MAX_HEADER_BYTES = 2**15  # tarfile's time for one grows with the square of its size


class _Bounded:
    """A file that refuses a large read while tarfile is at a header, whose size it trusts."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self.at_header = True

    def read(self, size: int) -> bytes:
        if self.at_header and not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.TarError(
                f"a member's header may have at most {_MAX_HEADER_BYTES:,} bytes"
            )
        return self._file.read(size)


def _members(file: BinaryIO) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    bounded = _Bounded(file)
    with tarfile.open(fileobj=cast(BinaryIO, bounded), mode="r:") as shard:
        while member := shard.next():
            shard.members.clear()  # type: ignore[attr-defined]
            bounded.at_header = False
            yield shard, member
            bounded.at_header = True
        file.seek(shard.offset)  # tarfile takes a cut or damaged header for the end
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short or damaged")


def read_shard(path: Path, reading: Reading, found: Collector) -> None:
    endings = Counter[str]()
    bare = dict[str, bool]()

    def captions(file: BinaryIO) -> Iterator[tuple[str, Any, str]]:
        for shard, member in _members(file):
            folder, slash, name = member.name.removeprefix("./").rpartition("/")
            if member.isdir() or name.startswith("."):
                continue
            stem, dot, rest = name.partition(".")
            key = folder + slash + stem
            ending = dot + rest.lower()
            where = f"{path}, {member.name}"
            endings[ending] += 1
            if ending in IMAGES:
                bare.setdefault(key, True)
            elif ending == reading.ending.lower():
                bare[key] = False
                try:
                    check_caption_size(where, member.size, member.isfile())
                    inside = cast(BinaryIO, shard.extractfile(member))
                    yield where, read_caption(inside, where, reading, found), key
                except Flux2TEError as error:
                    found.problem(str(error))
            elif ending.endswith(reading.ending.lower()):
                found.doubt(
                    where, f"an ending begins at the first dot, so this is no {reading.ending}"
                )

    found.chose(f"the samples' files that end in {reading.ending}")
    try:
        with path.open("rb") as file:
            add_captions(captions(file), str(path), reading, found)
    except (tarfile.TarError, RecursionError, ValueError, OverflowError) as error:
        raise Flux2TEError(f"{path} cannot be read as a tar file: {error}") from None
    if not endings[reading.ending.lower()]:
        raise no_captions(path, reading.ending, endings.elements())
    for key in (key for key, lacking in bare.items() if lacking):
        found.doubt(f"{path}, {key}", "an image has no caption")
