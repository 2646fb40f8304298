"""A safetensors file's header.

The safetensors library gives no byte offsets, which the pinned reads need, and its errors name
neither the file nor what is wrong with it.
"""

import json
import os
from pathlib import Path

from flux2_te.checkpoint.tensors import FileTensor, Stamp, stamp_of
from flux2_te.errors import Flux2TEError, refuse_lfs_pointer

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_shard(path: Path) -> dict[str, FileTensor]:
    return read_shard_and_metadata(path)[0]


def read_shard_and_metadata(path: Path) -> tuple[dict[str, FileTensor], dict[str, str]]:
    with path.open("rb") as file:
        lead = file.read(32)
        refuse_lfs_pointer(path, lead)
        size = file.seek(0, 2)
        header_size = int.from_bytes(lead[:8], "little")
        if size > 8 and (header_size > MAX_HEADER_BYTES or lead[8:9] != b"{"):
            raise Flux2TEError(f"{path} is not a safetensors file")
        if size <= 8 or size < 8 + header_size:
            raise Flux2TEError(f"{path} is cut short, at {size} bytes; fetch it again")
        file.seek(8)
        stamp = stamp_of(os.fstat(file.fileno()))
        try:
            header = json.loads(file.read(header_size))
            metadata = dict(header.pop("__metadata__", None) or {})
            tensors = _parse(path, stamp, header, 8 + header_size)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Flux2TEError(f"{path} has a damaged safetensors header ({error})") from None
    end = max((tensor.start + tensor.size for tensor in tensors.values()), default=0)
    if size < end:
        raise Flux2TEError(f"{path} is cut short, at {size:,} of {end:,} bytes; fetch it again")
    return tensors, metadata


def _parse(path: Path, stamp: Stamp, header: dict, data_start: int) -> dict[str, FileTensor]:
    tensors = {}
    expected = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        if any(type(n) is not int for n in (begin, end, *shape)) or not expected == begin <= end:
            raise ValueError(f"bad offsets or shape for {name!r}")
        tensors[name] = FileTensor(
            path, str(entry["dtype"]), shape, data_start + begin, end - begin, stamp
        )
        expected = end
    return tensors
