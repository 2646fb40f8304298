"""What every quantised weight does: it is decoded to fp32 a few rows at a time, on any device."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from flux2_te.checkpoint.tensor_names import Shape, layer_of
from flux2_te.checkpoint.tensors import FLOATS, FileTensor, Stamp, Stored, Table

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_ELEMENTS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Decoded(ABC):
    kind: str  # part of a cache's identity, so it must never change
    shape: tuple[int, ...]
    parts: tuple[FileTensor, ...]  # the codes, then their scales
    interleaved_head: int = 0  # the head size, where rows are stored for interleaved rotary
    has_kernel: ClassVar[bool] = False  # in `kernels/unpack.py`

    @property
    def packing(self) -> str | None:
        """The name of the kernel that decodes it on a card, if there is one."""
        return self.kind if self.has_kernel else None

    @abstractmethod
    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        """Decodes the given rows to fp32, from the mapped parts."""

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def read(self) -> Tensor:
        import torch

        values = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        self.read_into(values)
        return values

    def read_into(self, target: Tensor) -> None:
        import torch

        parts, matrix = [part.read() for part in self.parts], target.view(-1, self.shape[-1])
        step = max(_ELEMENTS_AT_ONCE // self.shape[-1], 1)
        device = target.device if target.is_cuda else torch.device("cpu")  # Apple's has no float8
        for first in range(0, len(matrix), step):
            rows = torch.arange(first, min(first + step, len(matrix)), device="cpu")
            matrix[first : first + step] = self._decode(parts, rows, device)

    def table(self) -> Table:
        import torch

        parts = [part.read() for part in self.parts]

        def take(ids: list[int], out: Tensor) -> None:
            for part in self.parts:
                part.check_mapping()
            out.copy_(self._decode(parts, torch.tensor(ids, device="cpu"), out.device))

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


def packed_pieces(stored: Stored, value_bytes: int) -> list[tuple[int, int]]:
    """Returns the size of each piece of a packed tensor, and the aligned room that it takes."""
    sizes = [math.prod(stored.shape) * value_bytes]
    if isinstance(stored, Decoded) and stored.packing:
        sizes = [part.size for part in stored.parts]
    return [(size, size + -size % 512) for size in sizes]


def packed_sizes(tensors: Mapping[str, Stored], value_bytes: int) -> list[int]:
    """Returns each layer's size when packed, or an empty list if no tensor has a kernel."""
    sizes = Counter[int | None]()
    if any(isinstance(stored, Decoded) and stored.packing for stored in tensors.values()):
        for name, stored in tensors.items():
            sizes[layer_of(name)] += sum(room for _, room in packed_pieces(stored, value_bytes))
    return [sizes[index] for index in range(len(sizes) - 1)]


def sixteen_bit_type(tensors: Mapping[str, Stored]) -> str | None:
    """The one plain 16-bit type that all layers are stored in, if there is one."""
    kinds = {stored.kind for name, stored in tensors.items() if layer_of(name) is not None}
    return "bf16" if kinds <= {"bfloat16"} else "fp16" if kinds == {"float16"} else None


def fp8_rows(codes: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    """Returns some rows in fp32. They are taken as bytes, since FP8 cannot be indexed."""
    import torch

    return codes.view(torch.uint8)[rows].to(device).view(codes.dtype).float()


def nibbles(packed: Tensor) -> Tensor:
    """Unpacks two codes from each byte, the high one first."""
    import torch

    return torch.stack([packed >> 4, packed & 15], -1).flatten(1).int()
