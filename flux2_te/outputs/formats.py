"""The output formats. Each is a preamble, and then the embeddings' raw bytes in order.

The safetensors library writes only whole tensors from memory, so that header is built here.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from flux2_te.checkpoint.shard import MAX_HEADER_BYTES
from flux2_te.errors import Flux2TEError
from flux2_te.outputs.contents import Contents


def _safetensors_preamble(contents: Contents) -> Iterator[bytes]:
    count, length, _ = contents.shape
    mask_end = 8 * count * length
    header = {
        "__metadata__": contents.metadata(),
        "attention_mask": {"dtype": "I64", "shape": [count, length], "data_offsets": [0, mask_end]},
        "prompt_embeds": {
            "dtype": {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}[contents.dtype],
            "shape": contents.shape,
            "data_offsets": [mask_end, mask_end + count * contents.prompt_bytes],
        },
    }
    text = json.dumps(header, ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise Flux2TEError("the prompts overflow the 100 MB of a .safetensors header; use -o DIR/")
    yield len(text).to_bytes(8, "little") + text
    for tokens in contents.token_counts:
        yield contents.spec.recipe.mask([tokens], length).astype("<i8").tobytes()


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
                lead, size = file.read(128), file.seek(0, 2)
        except OSError:
            return None
        if found := self.signature.match(lead):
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
