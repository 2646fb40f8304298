"""Bytes to lines of text. A BOM wins over the given encoding, and nothing is guessed."""

import codecs
import io
from collections.abc import Iterator
from typing import BinaryIO

import webencodings

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.prompt import Collector

MAX_LINE_CHARACTERS = 2**24

# Undecodable bytes become NUL, which no caption holds, so that every bad line can be named.
codecs.register_error("flux2-te-nul", lambda error: ("\0", error.end))


def find_encoding(name: str) -> webencodings.Encoding:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise Flux2TEError(f"--encoding {name!r} is not a text encoding") from None
    return webencodings.lookup(name) or webencodings.Encoding(name, codecs.lookup(name))


def read_lines(
    file: BinaryIO,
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
