"""Layers for a card that cannot hold them all: each is copied while the one before it computes."""

import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from flux2_te.model.weights import Layer, Matrix
from flux2_te.runtime.weights.loading import READERS
from flux2_te.torch_private import free_pinned_memory

_LARGEST_PIECE = 2**26
Pinned = dict[int, list[Tensor]]  # layers on the host, in pieces; it may outlive an engine


class Form(Protocol):
    """How a layer lies in one block of bytes."""

    def size(self, index: int) -> int: ...

    def reads(self, block: Tensor, index: int) -> list[Callable[[], object]]:
        """Calls that fill the block from the files, in any order and from any threads."""

    def layer(self, block: Tensor, index: int) -> Layer:
        """Returns the layer, ready on the current stream until the next is asked for."""


def _split(block: Tensor) -> tuple[Tensor, ...]:
    """Splits a layer into powers of two and a rest, since torch rounds pinned blocks up."""
    whole, rest = divmod(len(block), _LARGEST_PIECE)
    sizes = [_LARGEST_PIECE] * whole + [2**n for n in range(25, 21, -1) if rest & 2**n]
    return block.split([*sizes, rest % 2**22])


class PinningFailed(Exception):
    """The system pins too little memory. The layers then come from their files."""


def _pinned_copy(piece: Tensor) -> Tensor:
    return piece.to("cpu", non_blocking=True, copy=True)


def copy_pinned(pieces: list[Tensor], block: Tensor) -> None:
    for place, piece in zip(_split(block), pieces, strict=True):
        place.copy_(piece, non_blocking=True)


def pin_from_files(form: Form, layers: list[int], pinned: Pinned, device: torch.device) -> None:
    """Pins layers without using the card's memory. Their form must need no kernel to fill.

    The memory is filled first and pinned then, so that the driver keeps other threads waiting less.
    """
    runtime: Any = torch.cuda.cudart()
    with torch.cuda.device(device):
        for index in layers:
            block = torch.from_numpy(memory := np.empty(form.size(index), np.uint8))
            for read in form.reads(block, index):
                read()
            try:
                torch.cuda.check_error(runtime.cudaHostRegister(block.data_ptr(), len(block), 0))
            except RuntimeError as error:
                raise PinningFailed(error) from None
            weakref.finalize(memory, runtime.cudaHostUnregister, block.data_ptr()).atexit = False
            pinned[index] = list(_split(block))


class StreamedLayers:
    """An iterable of layers. Those with no block are copied into two buffers in turn."""

    def __init__(
        self,
        blocks: list[Tensor | None],
        buffers: list[Tensor],
        form: Form,
        device: torch.device,
        pinned: Pinned,
    ) -> None:
        self._blocks, self._buffers, self._form, self._pinned = blocks, buffers, form, pinned
        self._streamed = [index for index, block in enumerate(blocks) if block is None]
        self._stream = torch.cuda.Stream(device)
        for buffer in buffers:  # or a late copy could land in memory that has been handed on
            buffer.record_stream(self._stream)
        self._fetcher, self._readers = ThreadPoolExecutor(1), ThreadPoolExecutor(READERS)

    def _pieces(self, buffer: Tensor, index: int) -> tuple[Tensor, ...]:
        return _split(buffer[: self._form.size(index)])

    def pin(self) -> None:
        """Keeps the streamed layers on the host as the card takes them, if the system lets it."""
        for index in (index for index in self._streamed if index not in self._pinned):
            self._read(self._buffers[0], index, self._stream.record_event())
            try:
                with torch.cuda.stream(self._stream):
                    self._pinned[index] = list(
                        map(_pinned_copy, self._pieces(self._buffers[0], index))
                    )
            except RuntimeError as error:  # WSL2 may allow under 1 GiB
                cause = str(error).partition("\n")[0]
                break
        else:
            return
        self._stream.record_event().synchronize()
        self._pinned.clear()
        free_pinned_memory()  # reading the files needs a little
        raise PinningFailed(cause)

    def _copy(self, buffer: Tensor, index: int, free: torch.cuda.Event) -> torch.cuda.Event:
        self._stream.wait_event(free)
        with torch.cuda.stream(self._stream):
            copy_pinned(self._pinned[index], buffer[: self._form.size(index)])
        return self._stream.record_event()

    def _read(self, buffer: Tensor, index: int, free: torch.cuda.Event) -> torch.cuda.Event:
        free.synchronize()  # on the host, so that reads cannot run ahead and fill its memory
        reads = self._form.reads(buffer, index)
        for read in wait([self._readers.submit(self._on_stream, read) for read in reads]).done:
            read.result()
        return self._stream.record_event()

    def _on_stream(self, read: Callable[[], object]) -> None:
        with torch.cuda.stream(self._stream):
            read()

    def __iter__(self) -> Iterator[Layer]:
        compute = torch.cuda.current_stream(self._stream.device)
        waiting = iter(self._streamed)
        coming: dict[int, tuple[Tensor, Callable[[], torch.cuda.Event]]] = {}
        pinned = all(index in self._pinned for index in self._streamed)

        def fetch_next(buffer: Tensor) -> None:
            if (index := next(waiting, None)) is None:
                return
            if pinned:  # a hop to another thread would take longer than a packed layer's copy
                copied = self._copy(buffer, index, compute.record_event())
                coming[index] = buffer, lambda: copied
            else:
                fetch = self._fetcher.submit(self._read, buffer, index, compute.record_event())
                coming[index] = buffer, fetch.result

        # The fetcher and its stream work in order, so what an abandoned pass began ends first.
        for buffer in self._buffers:
            fetch_next(buffer)
        for index, kept in enumerate(self._blocks):
            block, fetch = coming.pop(index) if kept is None else (kept, None)
            if fetch:
                compute.wait_event(fetch())
            layer = self._form.layer(block, index)
            # A pending addition reads these in the next layer, when their place is being refilled.
            bias, scales = (
                t if t is None else t.clone() for t in (layer.down.bias, layer.down.scales)
            )
            yield replace(layer, down=Matrix(layer.down.weight, bias, scales))
            if fetch:
                fetch_next(block)
