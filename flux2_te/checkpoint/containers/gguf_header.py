"""A GGUF file's header. The `gguf` package makes an array of each string, which takes 10 s."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from flux2_te.checkpoint.containers.safetensors_header import refuse_lfs_pointer
from flux2_te.checkpoint.tensors import FileTensor, stamp_of
from flux2_te.errors import Flux2TEError

_STRING = 8
_ARRAY = 9
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_DAMAGE = (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError, struct.error)
_LENGTH = struct.Struct("<Q").unpack_from


class GgufEntry(NamedTuple):
    kind: Any  # gguf's name for the quantisation
    shape: tuple[int, ...]
    raw: FileTensor  # [rows, bytes]


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.at = 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{codes}", self.data, self.at)
        self.at += struct.calcsize(f"<{codes}")
        return found

    def values(self, kind: int, count: int) -> list[Any]:
        if count > len(self.data):
            raise ValueError("a list is longer than the file")
        if kind == _ARRAY:
            return [self.values(*self.numbers("IQ")) for _ in range(count)]
        if kind != _STRING:
            return list(self.numbers(f"{count}{_NUMBERS[kind]}"))
        data = self.data
        at = self.at
        texts = []
        for _ in range(count):
            end = at + 8 + _LENGTH(data, at)[0]
            if end > len(data):
                raise ValueError("a text is longer than the file")
            texts.append(data[at + 8 : end].decode(errors="surrogateescape"))
            at = end
        self.at = at
        return texts

    def text(self) -> str:
        return self.values(_STRING, 1)[0]


def _parse(path: Path, cursor: _Cursor) -> tuple[dict[str, Any], dict[str, GgufEntry]]:
    import gguf

    magic, version, tensor_count, field_count = cursor.numbers("4sIQQ")
    if magic == b"GGUF" and version and not version & 0xFFFF:
        raise Flux2TEError(f"{path}: GGUF files of the other byte order are not implemented")
    if magic != b"GGUF" or version not in (2, 3):
        raise ValueError("it does not begin as versions 2 and 3 do")
    fields = {
        cursor.text(): cursor.values(cursor.numbers("I")[0], 1)[0] for _ in range(field_count)
    }
    listed: list[Any] = [
        (cursor.text(), cursor.numbers("{}Q".format(*cursor.numbers("I"))), *cursor.numbers("IQ"))
        for _ in range(tensor_count)
    ]
    alignment = fields.get("general.alignment", 32)
    first = cursor.at + -cursor.at % alignment
    stamp = stamp_of(path.stat())
    entries = {}
    for name, sides, number, offset in listed:
        kind = gguf.GGMLQuantizationType(number)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        shape = math.prod(sides[1:]), math.prod(sides[:1]) // block * block_bytes
        if math.prod(sides[:1]) % block or first + offset + math.prod(shape) > len(cursor.data):
            raise ValueError(f"{name} is not whole")
        raw = FileTensor(path, "U8", shape, first + offset, math.prod(shape), stamp)
        entries[name] = GgufEntry(kind, sides[::-1], raw)
    if (len(fields), len(entries)) != (field_count, tensor_count):
        raise ValueError("a name comes twice")
    return fields, entries


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, GgufEntry]]:
    """Returns the file's settings and its tensors."""
    with path.open("rb") as file:
        refuse_lfs_pointer(path, file.read(64))
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(path, _Cursor(data))
        except _DAMAGE as error:
            raise Flux2TEError(
                f"{path} is cut short, or is not a GGUF file that can be read ({error})"
            ) from None
