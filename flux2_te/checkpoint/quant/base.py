"""What every quantised weight does: it is decoded a few rows at a time, on any device.

Decoders compute in fp32 and round once. They never wait for a card that holds their parts.
"""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, TypeGuard

from flux2_te.checkpoint.tensor_names import Shape, layer_of
from flux2_te.checkpoint.tensors import FLOATS, FileTensor, Stamp, Stored, Table
from flux2_te.planning.needs import DECODED_WHILE_LOADING, DECODING_BYTES

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Rows: TypeAlias = "slice | Tensor"  # of a matrix. A tensor of their numbers lies beside its parts.


@dataclass(frozen=True)
class Decoded(ABC):
    kind: str  # part of a cache's identity, so it must never change
    shape: tuple[int, ...]
    parts: tuple[FileTensor, ...]  # the codes, then their scales
    interleaved_head: int = 0  # the head size, where rows are stored for interleaved rotary

    @property
    def is_quantized(self) -> bool:
        """False for plain floats that only need reading, as a GGUF file may hold."""
        return True

    @property
    def has_kernel(self) -> bool:
        """Whether Triton can decode it, more quickly than `_decode` does."""
        return False

    def working_bytes(self, device: torch.device) -> int:
        """Returns about the most that `_decode` holds on a card for each value."""
        return DECODING_BYTES

    @abstractmethod
    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        """Writes those rows to `out`. The parts lie on the host, or on `out`'s device."""

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def read(self) -> Tensor:
        import torch

        values = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        self.read_into(values)
        return values

    def read_into(self, target: Tensor) -> None:
        self.decode_into([part.read() for part in self.parts], target)

    def decode_into(
        self,
        parts: Sequence[Tensor],
        target: Tensor,
        first_row: int = 0,
        elements_at_once: int | None = None,
    ) -> None:
        """Fills the contiguous `target` with the rows from `first_row` on."""
        import torch

        width = self.shape[-1]
        rows_at_once = max((elements_at_once or DECODED_WHILE_LOADING) // width, 1)
        for out in target.view(-1, width).split(rows_at_once):
            rows = slice(first_row, first_row + len(out))
            if out.is_cpu or out.is_cuda:
                self._decode(parts, rows, out)
            else:  # Apple's GPUs have no float8
                on_host = torch.empty(out.shape, dtype=out.dtype, device="cpu")
                self._decode(parts, rows, on_host)
                out.copy_(on_host)
            first_row += len(out)

    def table(self) -> Table:
        import torch

        parts = [part.read() for part in self.parts]

        def take(ids: list[int], out: Tensor) -> None:
            for part in self.parts:
                part.check_mapping()
            self._decode(parts, torch.tensor(ids, device="cpu"), out)

        return Table(self.shape, torch.float32, take)

    def sample(self) -> bytes:
        return b"".join(part.sample() for part in self.parts)

    def digest(self) -> str:
        digests = [self.kind, *(part.digest() for part in self.parts)]
        return hashlib.sha256(repr(digests).encode()).hexdigest()

    def files(self) -> dict[Path, Stamp]:
        return {part.path: part.stamp for part in self.parts}


class Tensors(Protocol):
    """A model's tensors, as `TensorSet` offers them to a format. Names here lack the prefix."""

    prefix: str
    names: Collection[str]  # with the prefix
    marked_in_header: Mapping[str, object]
    quantization: Mapping[str, Any]  # the quantization_config beside the weights, if any

    def has(self, name: str) -> bool: ...
    def get(self, name: str) -> FileTensor: ...
    def length(self, name: str) -> int: ...
    def checked(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> FileTensor: ...
    def scalar(self, name: str) -> FileTensor: ...
    def refusal(self, name: str, method: str) -> Exception: ...


class Format(Decoded):
    """A way to store a matrix in a safetensors file. Each subclass detects and decodes one."""

    title: ClassVar[str]  # for messages

    @classmethod
    @abstractmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        """The checked matrix `name`, or None if it is not stored in this format."""

    @staticmethod
    def is_configured(config: dict[str, Any]) -> bool:
        """Whether a config.json's quantization_config names this format."""
        return False

    @staticmethod
    def hidden_rows(tensors: Tensors, name: str) -> int | None:
        """A matrix's count of rows, where this format's stored shape does not show it."""
        return None


def is_packed(stored: object) -> TypeGuard[Decoded]:
    """Whether it is a matrix that can reach a card as it is stored, and be decoded there."""
    return isinstance(stored, Decoded) and len(stored.shape) == 2 and stored.is_quantized


def packed_pieces(stored: Stored, value_bytes: int) -> list[tuple[int, int]]:
    """Returns the size of each piece of a packed tensor, and the aligned room that it takes."""
    sizes = [math.prod(stored.shape) * value_bytes]
    if is_packed(stored):
        sizes = [part.size for part in stored.parts]
    return [(size, size + -size % 512) for size in sizes]


def packed_sizes(tensors: Mapping[str, Stored], value_bytes: int) -> list[int]:
    """Returns each layer's size when packed, or an empty list if no matrix is quantised."""
    sizes = Counter[int | None]()
    if any(map(is_packed, tensors.values())):
        for name, stored in tensors.items():
            sizes[layer_of(name)] += sum(room for _, room in packed_pieces(stored, value_bytes))
    return [sizes[index] for index in range(len(sizes) - 1)]


def all_have_kernels(tensors: Mapping[str, Stored]) -> bool:
    """Whether Triton can decode every quantised matrix of the layers."""
    in_layers = (stored for name, stored in tensors.items() if layer_of(name) is not None)
    return all(stored.has_kernel for stored in in_layers if is_packed(stored))


def sixteen_bit_type(tensors: Mapping[str, Stored]) -> str | None:
    """The one plain 16-bit type that all layers are stored in, if there is one."""
    kinds = {stored.kind for name, stored in tensors.items() if layer_of(name) is not None}
    return "bf16" if kinds <= {"bfloat16"} else "fp16" if kinds == {"float16"} else None


def row_numbers(rows: Rows, part: Tensor) -> Tensor:
    """Returns the rows' numbers, on the device of `part`."""
    import torch

    if isinstance(rows, slice):
        return torch.arange(rows.start, rows.stop, device=part.device)
    return rows


@cache
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a small table. It is kept, since each copy to a card would wait for that card."""
    import torch

    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def fp8_rows(codes: Tensor, rows: Rows, device: torch.device) -> Tensor:
    """Returns some rows in fp32. They are taken as bytes, since FP8 cannot be indexed."""
    import torch

    return codes.view(torch.uint8)[rows].to(device).view(codes.dtype).float()


def looked_up(table: Tensor, codes: Tensor) -> Tensor:
    """Returns `table[codes]`, without the int64 copy of the codes that indexing makes."""
    return table.index_select(0, codes.int().flatten()).unflatten(0, codes.shape)


def nibble_values(pairs: Tensor, packed: Tensor) -> Tensor:
    """Returns both values of each byte, from a table of 256 pairs, each looked up as one number."""
    import torch

    as_one = pairs.view(torch.int64 if pairs.dtype == torch.float32 else torch.int32)
    return looked_up(as_one.flatten(), packed).view(pairs.dtype)


def scale_into(out: Tensor, values: Tensor, scales: Tensor) -> None:
    """Writes `values * scales` to `out`. Values are [rows, ...], and may have spare columns."""
    import torch

    scales = scales.to(out.device, torch.float32)
    if scales.ndim == 0:  # torch would then compute in the values' own type
        scales = scales[None]
    if values.numel() == out.numel():
        torch.mul(values, scales, out=out.view(values.shape))
    else:
        out.copy_((values * scales).flatten(1)[:, : out.shape[1]])
