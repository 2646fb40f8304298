"""Bytes to lines of text. A BOM wins over the given encoding, and nothing is guessed."""

import codecs
import gzip
import io
from collections.abc import Iterator
from typing import BinaryIO

import webencodings

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.allowance import Allowance
from flux2_te.prompts.kinds import refuse_by_start
from flux2_te.prompts.prompt import Collector

MAX_LINE_CHARACTERS = 2**24
_LINES_FOR_A_ROW = 8  # as in indented JSON

# Undecodable bytes become NUL, which no caption holds, so that every bad line can be named.
codecs.register_error("flux2-te-nul", lambda error: ("\0", error.end))


class Gunzipped:
    """A gzip file that is refused as soon as it unpacks to more than its allowance so far."""

    def __init__(self, raw: BinaryIO, name: str) -> None:
        self._raw = raw
        self._file = gzip.GzipFile(fileobj=raw)
        self._name = name
        self._lines = 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._lines += max(data.count(b"\n"), data.count(b"\r"))
        rows = self._lines // _LINES_FOR_A_ROW
        Allowance(self._raw.tell()).check(self._name, rows, self._file.tell())
        return data


def read_lines(
    file: BinaryIO | Gunzipped,
    name: str,
    encoding: webencodings.Encoding,
    found: Collector,
    longest: int = MAX_LINE_CHARACTERS,
) -> Iterator[str]:
    """Yields each line with "\\n" as its end, whichever end it had."""
    decoder = webencodings.IncrementalDecoder(encoding, "flux2-te-nul")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number = 0
    rest = ""
    ended = False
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
            yield line.removeprefix("\ufeff") + "\n"  # files that were joined keep their BOMs
