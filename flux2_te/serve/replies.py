"""Embeddings' bytes as the body of a reply."""

import math
from functools import lru_cache
from typing import BinaryIO, cast

import numpy as np

from flux2_te.errors import Flux2TEError
from flux2_te.outputs.contents import Contents, Parts


def converted(data: memoryview, old: str, new: str) -> memoryview:
    import torch

    from flux2_te.model.weights import DTYPES

    values = torch.frombuffer(data, dtype=DTYPES[old]).to(DTYPES[new])
    if new == "fp16" and values.isinf().any():
        raise Flux2TEError("an embedding overflows fp16; use --dtype bf16 or fp32")
    return values.view(torch.uint8).numpy().data


class _Frame:
    """A file for torch.save that keeps what comes before the tensor's bytes, and what follows."""

    def __init__(self, address: int) -> None:
        self._address = address
        self.parts = [b""]

    def write(self, piece: memoryview) -> None:
        if np.frombuffer(piece, np.uint8).ctypes.data == self._address:
            self.parts.append(b"")
        else:
            self.parts[-1] += piece

    def flush(self) -> None:
        pass


@lru_cache(1024)
def _torch_frame(dtype: str, shape: tuple[int, ...]) -> list[bytes]:
    """Returns torch.save's bytes around a tensor's. torch.load does not check their checksums."""
    import torch

    from flux2_te.model.weights import DTYPES

    if hasattr(torch.serialization, "set_crc32_options"):  # torch 2.6; the tensor is then not read
        torch.serialization.set_crc32_options(False)
    zeros = np.zeros(math.prod(shape) * DTYPES[dtype].itemsize, np.uint8)  # no page is touched
    blank = torch.frombuffer(zeros, dtype=DTYPES[dtype]).view(shape)
    frame = _Frame(blank.data_ptr())
    torch.save(blank, cast(BinaryIO, frame))
    return frame.parts


def torch_bytes(contents: Contents, results: Parts) -> Parts:
    """What torch.save would write for them as one tensor. They are not copied."""
    before, after = _torch_frame(contents.dtype, contents.shape)
    return [before, *results, after]
