"""The output formats. Each is a preamble, and then the embeddings' raw bytes in order.

The safetensors library writes only whole tensors from memory, so that header is built here.
"""

import io
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flux2_te.checkpoint.containers.safetensors_header import MAX_HEADER_BYTES
from flux2_te.config.run_settings import DTYPE_BYTES
from flux2_te.errors import Flux2TEError
from flux2_te.outputs.contents import Contents


def _header(metadata: dict[str, str], tensors: dict[str, tuple[str, Sequence[int]]]) -> bytes:
    """Builds a safetensors header for tensors (type, shape) whose bytes follow in this order."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start = end
        end = end + math.prod(shape) * {**DTYPE_BYTES, "i64": 8}[dtype]
        kind = dtype.upper().replace("FP", "F")
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise Flux2TEError("the prompts overflow the 100 MB of a .safetensors header; use -o DIR/")
    return len(text).to_bytes(8, "little") + text


def _safetensors_preamble(contents: Contents) -> Iterator[bytes]:
    tensors = {
        "attention_mask": ("i64", contents.shape[:2]),
        "prompt_embeds": (contents.dtype, contents.shape),
    }
    yield _header(contents.metadata(), dict(tensors))
    for tokens in contents.token_counts:
        mask = contents.spec.mask([tokens]).astype("<i8").tobytes()
        yield mask.ljust(8 * contents.shape[1], b"\0")


def lone_tensor_header(
    contents: Contents, name: str, shape: Sequence[int], theirs: Mapping[str, str] | None = None
) -> bytes:
    """Builds the header of a tool's file, which has one tensor. `theirs` is the tool's metadata."""
    metadata = contents.metadata()
    metadata["flux2_te_format_version"] = metadata.pop("format_version")
    return _header({**metadata, **(theirs or {})}, {name: (contents.dtype, shape)})


def _npy_preamble(contents: Contents) -> Iterator[bytes]:
    header = io.BytesIO()
    kind = {"fp16": "<f2", "fp32": "<f4"}[contents.dtype]
    np.lib.format.write_array_header_1_0(
        header, {"descr": kind, "fortran_order": False, "shape": contents.shape}
    )
    yield header.getvalue()


@dataclass(frozen=True)
class Format:
    suffix: str
    dtypes: tuple[str, ...]  # the default first
    preamble: Callable[[Contents], Iterator[bytes]]
    signature: re.Pattern[bytes]  # how our files begin; its group is the header's length
    mask_bytes: int  # for each row

    def data_bytes(self, contents: Contents) -> int:
        """How much follows the header."""
        count, length, _ = contents.shape
        return count * (contents.prompt_bytes + length * self.mask_bytes)

    def data_size(self, path: str) -> int | None:
        """How much follows a stored file's header; None if the file is not one of ours."""
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path doubles the time)
                lead = file.read(128)
                size = file.seek(0, 2)
        except OSError:
            return None
        found = self.signature.match(lead)
        if found:
            return size - found.end(1) - int.from_bytes(found[1], "little")
        return None if size else 0

    def choose_dtype(self, asked: str | None) -> str:
        if asked is not None and asked not in self.dtypes:
            raise Flux2TEError(
                f"--dtype {asked}: a {self.suffix} file holds {' or '.join(self.dtypes)}"
            )
        return asked or self.dtypes[0]


FORMATS = {
    "safetensors": Format(
        ".safetensors",
        ("bf16", "fp16", "fp32"),
        _safetensors_preamble,
        re.compile(
            rb'(.{8})\{"__metadata__": \{"format_version": "\d+", "producer": "flux2-te ', re.S
        ),
        mask_bytes=8,
    ),
    "npy": Format(
        ".npy",
        ("fp32", "fp16"),
        _npy_preamble,
        re.compile(rb"\x93NUMPY\x01\x00(..)\{'descr': '<f[24]', .* 'shape': \(1, \d+, \d+\)", re.S),
        mask_bytes=0,
    ),
}
CONDITIONING = replace(  # ComfyUI's
    FORMATS["safetensors"],
    preamble=lambda contents: iter([lone_tensor_header(contents, "conditioning", contents.shape)]),
    mask_bytes=0,
)
