"""Layers for a card that cannot hold them all: each is copied while the one before it computes."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import torch
from torch import Tensor

from flux2_te.checkpoint.tensors import Stored
from flux2_te.model.weights import Layer, Matrix
from flux2_te.runtime.loading import READERS, layer_reads

_PIECE_BYTES = 2**26  # torch rounds each pinned block up to a power of two
Pinned = dict[int, list[Tensor]]  # layers on the host, in pieces; it may outlive an engine


def spread_evenly(some: int, count: int) -> list[int]:
    """Which of `count` layers to stream: resident layers between them hide more of each copy."""
    return [(n + 1) * count // some - 1 for n in range(some)]


class StreamedLayers:
    """Streamed layers take turns in two buffers, from pinned copies or else from their files."""

    def __init__(
        self,
        layers: list[Layer | None],
        buffers: list[Layer],
        tensors: Mapping[str, Stored],
        device: torch.device,
        pinned: Pinned,
    ) -> None:
        self._layers, self._buffers, self._tensors = layers, buffers, tensors
        self._streamed = [index for index, layer in enumerate(layers) if layer is None]
        self._pinned = pinned
        self._stream = torch.cuda.Stream(device)
        for buffer in buffers:  # or a late copy could land in memory that has been handed on
            buffer.storage.record_stream(self._stream)
        self._fetcher, self._readers = ThreadPoolExecutor(1), ThreadPoolExecutor(READERS)

    def pin(self) -> None:
        """Keep the streamed layers on the host as the card takes them: merged and decoded."""
        buffer = self._buffers[0]
        for index in (index for index in self._streamed if index not in self._pinned):
            self._fetch(buffer, index, self._stream.record_event())
            with torch.cuda.stream(self._stream):
                pieces = buffer.storage.split(_PIECE_BYTES)
                self._pinned[index] = [p.to("cpu", non_blocking=True, copy=True) for p in pieces]

    def _fetch(self, buffer: Layer, index: int, free: torch.cuda.Event) -> torch.cuda.Event:
        free.synchronize()  # on the host, so that reads cannot run ahead and fill its memory
        if index in self._pinned:
            with torch.cuda.stream(self._stream):
                pieces = zip(buffer.storage.split(_PIECE_BYTES), self._pinned[index], strict=True)
                for piece, copy in pieces:
                    piece.copy_(copy, non_blocking=True)
        else:
            reads = layer_reads(buffer, self._tensors, index)
            running = [self._readers.submit(self._on_stream, read) for read in reads]
            for read in wait(running).done:
                read.result()
        return self._stream.record_event()

    def _on_stream(self, read: Callable[[], None]) -> None:
        with torch.cuda.stream(self._stream):
            read()

    def __iter__(self) -> Iterator[Layer]:
        compute = torch.cuda.current_stream(self._stream.device)
        waiting = iter(self._streamed)
        coming: dict[int, tuple[Layer, Future[torch.cuda.Event]]] = {}

        def fetch_next(buffer: Layer) -> None:
            if (index := next(waiting, None)) is not None:
                fetch = self._fetcher.submit(self._fetch, buffer, index, compute.record_event())
                coming[index] = buffer, fetch

        # The fetcher and its stream work in order, so what an abandoned pass began ends first.
        for buffer in self._buffers:
            fetch_next(buffer)
        for index, layer in enumerate(self._layers):
            if layer is not None:
                yield layer
                continue
            buffer, fetch = coming.pop(index)
            compute.wait_event(fetch.result())
            # A pending addition reads these in the next layer, when the buffer is being refilled.
            bias, scales = (
                t if t is None else t.clone() for t in (buffer.down.bias, buffer.down.scales)
            )
            yield replace(buffer, down=Matrix(buffer.down.weight, bias, scales))
            fetch_next(buffer)
