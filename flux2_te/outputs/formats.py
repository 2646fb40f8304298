"""The output formats. Each is a preamble, and then the embeddings' raw bytes in order.

The safetensors library writes only whole tensors from memory, so that header is built here.
"""

import io
import json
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
        raise Flux2TEError(
            "the prompts do not fit in the 100 MB of a .safetensors header; use several files"
        )
    yield len(text).to_bytes(8, "little") + text
    for tokens in contents.token_counts:
        yield (np.arange(length) < tokens).astype("<i8").tobytes()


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

    def choose_dtype(self, asked: str | None) -> str:
        if asked is not None and asked not in self.dtypes:
            raise Flux2TEError(
                f"--dtype {asked}: a {self.suffix} file holds {' or '.join(self.dtypes)}"
            )
        return asked or self.dtypes[0]


FORMATS = {
    "safetensors": Format(".safetensors", ("bf16", "fp16", "fp32"), _safetensors_preamble),
    "npy": Format(".npy", ("fp32", "fp16"), _npy_preamble),
}
