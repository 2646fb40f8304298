"""Quantised weights, decoded to fp32 a few rows at a time, on the host or on a CUDA card."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flux2_te.checkpoint.layout import layer_of
from flux2_te.checkpoint.tensors import FileTensor, Stamp, Stored, Table

if TYPE_CHECKING:
    import torch
    from torch import Tensor

FP8_BLOCK = 128
_ELEMENTS_AT_ONCE = 2**21
_HAVE_KERNELS = {"float8_e4m3fn", "float8_e5m2", "block fp8", "nvfp4"}
_HAVE_KERNELS |= {f"gguf {kind}" for kind in ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0")}


@dataclass(frozen=True)
class Decoded(ABC):
    kind: str
    shape: tuple[int, ...]
    parts: tuple[FileTensor, ...]  # the codes, then their scales
    interleaved_head: int = 0  # the head size, where rows are stored for interleaved rotary

    @property
    def packing(self) -> str | None:
        """The name of the kernel that decodes it, if there is one."""
        kind = self.kind.removesuffix(" interleaved")
        return kind if kind in _HAVE_KERNELS and len(self.shape) == 2 else None

    @abstractmethod
    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        """Those rows in fp32, from the mapped parts."""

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


def packed_pieces(stored: Stored, value_bytes: int) -> list[tuple[int, int]]:
    """The size of each of its pieces in a packed layer, and the aligned room that it takes."""
    sizes = [math.prod(stored.shape) * value_bytes]
    if isinstance(stored, Decoded) and stored.packing:
        sizes = [part.size for part in stored.parts]
    return [(size, size + -size % 512) for size in sizes]


def packed_sizes(tensors: Mapping[str, Stored], value_bytes: int) -> list[int]:
    """Of each layer, or nothing if no tensor has a kernel."""
    sizes = Counter[int | None]()
    if any(isinstance(stored, Decoded) and stored.packing for stored in tensors.values()):
        for name, stored in tensors.items():
            sizes[layer_of(name)] += sum(room for _, room in packed_pieces(stored, value_bytes))
    return [sizes[index] for index in range(len(sizes) - 1)]


def sixteen_bit_type(tensors: Mapping[str, Stored]) -> str | None:
    """The one plain 16-bit type that all layers are stored in, if there is one."""
    kinds = {stored.kind for name, stored in tensors.items() if layer_of(name) is not None}
    return "bf16" if kinds <= {"bfloat16"} else "fp16" if kinds == {"float16"} else None


def _fp8_rows(codes: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    import torch

    return codes.view(torch.uint8)[rows].to(device).view(codes.dtype).float()


def nibbles(packed: Tensor) -> Tensor:
    """Two codes from each byte, the high one first."""
    import torch

    return torch.stack([packed >> 4, packed & 15], -1).flatten(1).int()


def _tiled_rows(tiled: Tensor, rows: Tensor) -> Tensor:
    """cuBLAS keeps scales in tiles of 128 rows by 4 blocks, where rows 32 apart are neighbours."""
    import torch

    tiles = tiled.view(torch.uint8).view(len(tiled) // 128, -1, 32, 4, 4)
    return tiles[rows // 128, :, rows % 32, rows % 128 // 32].flatten(1)


class TensorScaledFp8(Decoded):
    """ComfyUI's: W = code * scale."""

    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        codes, scale = parts
        return _fp8_rows(codes, rows, device) * scale.item()


class BlockScaledFp8(Decoded):
    """Qwen's: W[i, j] = code[i, j] * scale[i // 128, j // 128], though it is named an inverse."""

    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        codes, scales = parts
        spread = scales[rows // FP8_BLOCK].to(device).float().repeat_interleave(FP8_BLOCK, 1)
        return _fp8_rows(codes, rows, device) * spread[:, : self.shape[1]]


class Nvfp4(Decoded):
    """W = value * block scale * tensor scale, with two codes a byte and a scale for 16 columns."""

    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        import torch

        packed, tiled, scale = parts
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=device)
        values = torch.cat([sizes, -sizes])[nibbles(packed[rows].to(device))]
        scales = _tiled_rows(tiled, rows).to(device)
        blocks = scales.view(torch.float8_e4m3fn).float()[:, : values.shape[1] // 16] * scale.item()
        return (values.unflatten(1, (-1, 16)) * blocks[..., None]).flatten(1)[:, : self.shape[1]]


class Mxfp8(Decoded):
    """W = code * 2^(e - 127), with an e for 32 columns. An e of 0 stands for a block of zeros."""

    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        import torch

        codes, tiled = parts
        values = _fp8_rows(codes, rows, device).unflatten(1, (-1, 32))
        exponents = _tiled_rows(tiled, rows)[:, : values.shape[1], None].to(device)
        return (values * (exponents.int() << 23).view(torch.float32)).flatten(1)[:, : self.shape[1]]


@dataclass(frozen=True)
class Int8(Decoded):
    """W = code * scale, for a row or the matrix. ConvRot then turns each group of columns.

    Its rotation is a Kronecker power of (J - 2R) / 2, where J is 4 x 4 ones and R reverses. On the
    codes those sums are exact, so every device gives the same bits.
    """

    group: int = 1  # a power of 4

    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        codes, scales = parts
        values, stride = codes[rows].to(device).float(), 1
        while stride < self.group:
            fours = values.view(len(rows), -1, 4, stride)
            values, stride = fours.sum(2, keepdim=True) / 2 - fours.flip(2), 4 * stride
        scale = scales[rows] if scales.numel() > 1 else scales.view(1, 1)
        return values.flatten(1) * scale.to(device).float()
