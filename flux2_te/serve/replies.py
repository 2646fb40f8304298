"""Embeddings' bytes as the body of a reply."""

from typing import BinaryIO, cast

from flux2_te.errors import Flux2TEError
from flux2_te.outputs.contents import Contents

Pieces = list[bytes | memoryview]

CHUNK_BYTES = 2**20  # a reply goes out in pieces, which the event loop need not copy


def converted(data: memoryview, old: str, new: str) -> memoryview:
    import torch

    from flux2_te.model.weights import DTYPES

    values = torch.frombuffer(data, dtype=DTYPES[old]).to(DTYPES[new])
    if new == "fp16" and values.isinf().any():
        raise Flux2TEError("an embedding overflows fp16; use --dtype bf16 or fp32")
    return values.view(torch.uint8).numpy().data


class _Pieces(list[bytes | memoryview]):
    """A file for torch.save that keeps a reference to the embeddings, where BytesIO would copy."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def write(self, piece: memoryview) -> None:
        is_data = len(piece) == len(self._data) > CHUNK_BYTES  # nothing else in it is that large
        self.append(self._data if is_data else bytes(piece))

    def flush(self) -> None:
        pass


def torch_bytes(contents: Contents, results: Pieces) -> Pieces:
    """From these bytes alone: saving a view of the batch would hand over the other clients' too."""
    import torch

    from flux2_te.model.weights import DTYPES

    data = memoryview(results[0] if len(results) == 1 else bytearray().join(results))
    pieces = _Pieces(data)
    if hasattr(torch.serialization, "set_crc32_options"):  # torch 2.6
        torch.serialization.set_crc32_options(False)  # torch.load does not check it
    embeds = torch.frombuffer(data, dtype=DTYPES[contents.dtype]).view(contents.shape)
    torch.save(embeds, cast(BinaryIO, pieces))
    return list(pieces)
