"""A tensor of a checkpoint, wherever its values come from. torch is imported on the first read."""

from __future__ import annotations

import hashlib
import math
import mmap
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from flux2_te.errors import Flux2TEError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

FLOATS = ("BF16", "F16", "F32")
_TYPES = {  # torch's name, and the size
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("uint8", 1),  # an exponent alone, for which torch 2.5 has no type
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
}
SAMPLE_BYTES = 1024
CHUNK_BYTES = 8 * 2**20


Stamp = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changed(path: Path) -> Flux2TEError:
    return Flux2TEError(f"{path} changed while it was in use")


def check_mapped_file(path: Path, when_mapped: Stamp) -> None:
    """Raises if the file was rewritten. A mapping outlives one that is deleted or replaced."""
    try:
        stamp = stamp_of(path.stat())
    except OSError:
        return
    if stamp[0] == when_mapped[0] and stamp != when_mapped:
        raise _changed(path)


@dataclass(frozen=True)
class Table:
    """A matrix on the host, of which a few rows are needed at a time."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    take: Callable[[list[int], Tensor], None]  # fills a host tensor with those rows

    @classmethod
    def of(cls, matrix: Tensor, check: Callable[[], None] = lambda: None) -> Table:
        import torch

        rows = matrix.view(torch.uint8).numpy()

        def take(ids: list[int], out: Tensor) -> None:
            check()
            # The tokenizer has checked the ids. "clip" only spares numpy a copy of the result.
            rows.take(ids, 0, out.view(torch.uint8).numpy(), "clip")

        return cls(tuple(matrix.shape), matrix.dtype, take)


class Readable(Protocol):
    """What loading needs of a `Stored`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def read_into(self) -> Callable[[Tensor], object]: ...


@dataclass(frozen=True)
class Lazy:
    """A `Readable` whose values are made when they are read."""

    shape: tuple[int, ...]
    read_into: Callable[[Tensor], object]


class Stored(Protocol):
    @property
    def kind(self) -> str:
        """The stored type, or the quantisation."""

    @property
    def size(self) -> int:
        """Stored bytes."""

    def table(self) -> Table: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> Tensor:
        """The values on the host, in their stored type; mapped where they lie in a file."""

    def read_into(self, target: Tensor) -> None:
        """Fill the contiguous `target`, of any type and device, on the current stream."""

    def sample(self) -> bytes:
        """A few bytes that tell these values from another model's."""

    def digest(self) -> str:
        """A hash of all the values."""

    def files(self) -> dict[Path, Stamp]:
        """The files that hold them, as they were when they were opened."""


@dataclass(frozen=True)
class FileTensor:
    path: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    start: int
    size: int
    stamp: Stamp

    @contextmanager
    def _open(self) -> Iterator[BufferedReader]:
        """The file at this tensor's start, if it is still the file whose header was read."""
        try:
            with self.path.open("rb") as file:
                if stamp_of(os.fstat(file.fileno())) != self.stamp:
                    raise _changed(self.path)
                file.seek(self.start)
                yield file
        except OSError as error:
            raise Flux2TEError(f"cannot read {self.path}: {error.strerror}") from None

    def _chunks(self) -> Iterator[bytes]:
        with self._open() as file:
            for done in range(0, self.size, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, self.size - done))

    @property
    def kind(self) -> str:
        return _TYPES[self.dtype][0]

    def raw(self) -> bytes:
        return b"".join(self._chunks())

    def table(self) -> Table:
        return Table.of(self.read(), self.check_mapping)

    def check_mapping(self) -> None:
        check_mapped_file(self.path, self.stamp)

    def read(self) -> Tensor:
        import torch

        lead = self.start % mmap.ALLOCATIONGRANULARITY
        with self._open() as file:
            view = mmap.mmap(
                file.fileno(), lead + self.size, access=mmap.ACCESS_COPY, offset=self.start - lead
            )
        name, width = _TYPES[self.dtype]
        raw = torch.frombuffer(view, dtype=torch.uint8, offset=lead)
        aligned = raw.clone() if lead % width else raw
        return aligned.view(getattr(torch, name)).view(self.shape)

    def read_into(self, target: Tensor) -> None:
        import torch

        name, width = _TYPES[self.dtype]
        if target.is_cpu and target.dtype == getattr(torch, name):
            self._read_bytes_into(target)
            return
        if not target.is_cuda:
            target.copy_(self.read())
            return
        # Reading into pinned chunks takes no page faults, and several threads can do it at once.
        with self._open() as file:
            for part in target.view(-1).split(CHUNK_BYTES // width):
                chunk = torch.empty(
                    len(part) * width, dtype=torch.uint8, device="cpu", pin_memory=True
                )
                if file.readinto(chunk.numpy().data) != len(chunk):
                    raise _changed(self.path)
                part.copy_(chunk.view(getattr(torch, name)), non_blocking=True)

    def _read_bytes_into(self, target: Tensor) -> None:
        """Reads with no mapping, whose pages would each fault, and count as this process's."""
        import torch

        place = target.detach().view(-1).view(torch.uint8).numpy()
        with self._open() as file:
            if len(place) != self.size or file.readinto(place.data) != self.size:
                raise _changed(self.path)

    def sample(self) -> bytes:
        size = min(SAMPLE_BYTES, self.size)
        parts = []
        with self._open() as file:
            for step in range(3):
                file.seek(self.start + (self.size - size) * step // 2)
                parts.append(file.read(size))
        return b"".join(parts)

    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.dtype, self.shape)).encode())
        for chunk in self._chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def files(self) -> dict[Path, Stamp]:
        return {self.path: self.stamp}

    def refuse_zeros(self, name: str) -> None:
        """Raises if the tensor is zeros, as in a download that was allocated and never finished."""
        sample = self.sample()
        how = None
        if not any(sample) and not any(chunk.strip(b"\0") for chunk in self._chunks()):
            how = "is all zeros"
        elif not any(sample[-SAMPLE_BYTES:]) and "emb" not in name:  # spare tokens may be zero
            with self._open() as file:
                file.seek(max(self.stamp[1] - SAMPLE_BYTES, 0))
                how = None if any(file.read()) else "ends in zeros, and so does the file"
        if how:
            raise Flux2TEError(
                f"{self.path}: the tensor {name} {how}, as in a broken download; fetch it again"
            )

    def check(
        self,
        name: str,
        shape: tuple[int, ...],
        dtypes: Collection[str] = FLOATS,
        may_be_zeros: bool = False,
    ) -> None:
        """Refuse this tensor unless it has that shape and one of those types."""
        what = f"{self.path}: the tensor {name}"
        if self.dtype not in dtypes:
            raise Flux2TEError(
                f"{what} is {self.dtype}, not {' or '.join(dtypes)}: "
                "this quantisation is not implemented, or its scales are missing"
            )
        if self.shape != shape:
            raise Flux2TEError(
                f"{what} has shape {list(self.shape)}, and the config needs {list(shape)}"
            )
        if self.size != math.prod(shape) * _TYPES[self.dtype][1]:
            raise Flux2TEError(f"{what} has {self.size} bytes, which do not match its shape")
        if len(shape) == 2 and not may_be_zeros:
            self.refuse_zeros(name)


def map_together(tensors: Sequence[FileTensor], access: int = mmap.ACCESS_READ) -> list[Tensor]:
    """Maps tensors with one mapping for each file, since each mapping holds a descriptor."""
    import torch

    files = {}
    for tensor in {tensor.path: tensor for tensor in tensors}.values():
        with tensor._open() as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            view = mmap.mmap(file.fileno(), 0, access=access)
            files[tensor.path] = torch.frombuffer(view, dtype=torch.uint8)
    return [
        files[t.path][t.start : t.start + t.size].view(getattr(torch, t.kind)).view(t.shape)
        for t in tensors
    ]
