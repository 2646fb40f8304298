"""The flags that say how an input is read."""

import codecs
import re
from dataclasses import dataclass, fields

import webencodings

from flux2_te.config.options import check_choice
from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import Columns

FILE_FORMATS = ("lines", "whole", "csv", "tsv", "jsonl", "json", "json-ids", "parquet", "tar")
FOLDER_FORMATS = ("captions", "metadata", "tar", "parquet")
INPUT_FORMATS = tuple(dict.fromkeys(FILE_FORMATS + FOLDER_FORMATS))


def caption_ending(given: str | None, flag: str = "--caption-ext") -> str | None:
    if given is not None and not re.fullmatch(r"\.?[^./\\*\s][^/\\*\s]*", given):
        raise Flux2TEError(f"{flag} must be an ending such as txt or .caption, not {given!r}")
    return given and "." + given.removeprefix(".")


@dataclass(frozen=True)
class Reading:
    """How to read an input. Each field is the flag of that name, or None if it was not given."""

    input_format: str | None = None
    column: str | None = None
    id_column: str | None = None
    header_line: int | None = None
    delimiter: str | None = None
    encoding: str | None = None
    caption_ext: str | None = None

    def __post_init__(self) -> None:
        if self.input_format is not None:
            check_choice("--input-format", self.input_format, INPUT_FORMATS)
        if self.delimiter is not None:
            check_choice("--delimiter", self.delimiter, (",", ";", "|", "tab"))
        if self.header_line is not None and not 1 <= self.header_line <= 10_000:
            raise Flux2TEError(f"--header-line must be from 1 to 10000, not {self.header_line}")
        caption_ending(self.caption_ext)
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise Flux2TEError(f"--encoding {self.encoding!r} is not a text encoding") from None

    def refuse_all_but(self, *obeyed: str, what: str) -> None:
        """Raises if a flag was given that the reader of `what` would not obey."""
        for name in (field.name for field in fields(self) if field.name not in obeyed):
            is_usual = name == "encoding" and self.text_encoding.name == "utf-8"
            if getattr(self, name) is not None and not is_usual:
                raise Flux2TEError(f"--{name.replace('_', '-')} does not apply to {what}")

    @property
    def columns(self) -> Columns:
        return Columns(self.column, self.id_column)

    @property
    def text_encoding(self) -> webencodings.Encoding:
        name = self.encoding or "utf-8"
        return webencodings.lookup(name) or webencodings.Encoding(name, codecs.lookup(name))

    @property
    def ending(self) -> str:
        """The ending of caption files."""
        return caption_ending(self.caption_ext) or ".txt"

    @property
    def has_records(self) -> bool:
        return self.ending.lower().endswith(".json")
