"""Bytes to lines of text. A BOM wins over the given encoding, and nothing is guessed."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import webencodings

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import Columns
from flux2_te.prompts.kinds import refuse_by_start
from flux2_te.prompts.prompt import Collector

MAX_LINE_CHARACTERS = 2**24
MOST_EXPANSION, _ANY_EXPANSION_BYTES = 200, 2**26

# Undecodable bytes become NUL, which no caption holds, so that every bad line can be named.
codecs.register_error("flux2-te-nul", lambda error: ("\0", error.end))


@dataclass(frozen=True)
class Reading:
    """The flags that say how an input is read."""

    columns: Columns
    encoding: webencodings.Encoding
    caption_ending: str | None

    @property
    def ending(self) -> str:
        return self.caption_ending or ".txt"

    @property
    def has_records(self) -> bool:
        return self.ending.lower().endswith(".json")

    @property
    def record_columns(self) -> Columns:
        """A caption file's name is its id, unless a field is asked for."""
        return replace(self.columns, id=self.columns.id or "")


def caption_ending(given: str | None) -> str | None:
    if given is not None and not re.fullmatch(r"\.?[^./\\*\s][^/\\*\s]*", given):
        raise Flux2TEError(
            f"--caption-ext must be an ending such as txt or .caption, not {given!r}"
        )
    return given and "." + given.removeprefix(".")


class Gunzipped:
    """Captions shrink some tenfold, so a file that unfolds far more is refused at once."""

    def __init__(self, raw: BinaryIO, name: str) -> None:
        self._raw, self._file, self._name = raw, gzip.GzipFile(fileobj=raw), name

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        if self._file.tell() > max(_ANY_EXPANSION_BYTES, MOST_EXPANSION * self._raw.tell()):
            raise Flux2TEError(
                f"{self._name} unpacks to over {MOST_EXPANSION} times its size; "
                "if that is right, unpack it first"
            )
        return data


def find_encoding(name: str) -> webencodings.Encoding:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise Flux2TEError(f"--encoding {name!r} is not a text encoding") from None
    return webencodings.lookup(name) or webencodings.Encoding(name, codecs.lookup(name))


def read_lines(
    file: BinaryIO | Gunzipped,
    name: str,
    encoding: webencodings.Encoding,
    found: Collector,
    longest: int = MAX_LINE_CHARACTERS,
) -> Iterator[str]:
    """Each line with "\\n" as its end, whichever end it had."""
    decoder = webencodings.IncrementalDecoder(encoding, "flux2-te-nul")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, rest, ended = 0, "", False
    while not ended:
        chunk = file.read(max(2**16, len(rest)))
        if not (number or rest):
            refuse_by_start(name, chunk, encoding.codec_info.name)
        ended = not chunk
        *lines, rest = (rest + newlines.decode(decoder.decode(chunk, ended), ended)).split("\n")
        if len(rest) > longest or (ended and rest):
            lines.append(rest)
        for line in lines:
            number += 1
            if len(line) > longest:
                raise Flux2TEError(f"{name}, line {number}: over {longest:,} characters")
            if "\0" in line:
                found.problem(
                    f"{name}, line {number}: this is not {decoder.encoding.name} text, or holds a "
                    "NUL. Name the file's encoding with --encoding (cp1252, for example)"
                )
            yield line + "\n"
