"""Layers for a card that cannot hold them all: each is copied while the one before it computes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from flux2_te.engine.weights.loading import READERS, Form, run_all
from flux2_te.engine.weights.pinning import PinnedLayers
from flux2_te.model.weights import Layer


def _with_own_epilogue(layer: Layer) -> Layer:
    """A pending addition reads these in the next layer, when their place is being refilled."""
    down = layer.down
    if down.bias is None and down.scales is None:
        return layer
    bias, scales = (t if t is None else t.clone() for t in (down.bias, down.scales))
    return replace(layer, down=replace(down, bias=bias, scales=scales))


class StreamedLayers:
    """An iterable of layers. Those that are not on the card are copied into two buffers in turn."""

    def __init__(
        self,
        resident: Sequence[Layer | Tensor | None],
        buffers: list[Tensor],
        form: Form,
        device: torch.device,
        pinned: PinnedLayers,
    ) -> None:
        """`resident` has what the card holds of each layer: itself, its block, or nothing."""
        self.form = form
        self._resident = resident
        self._buffers = buffers
        self._pinned = pinned
        self._streamed = [index for index, held in enumerate(resident) if held is None]
        self._stream = torch.cuda.Stream(device)
        for buffer in buffers:  # or a late copy could land in memory that has been handed on
            buffer.record_stream(self._stream)
        self._fetcher = ThreadPoolExecutor(1)
        self._readers = ThreadPoolExecutor(READERS)

    def _are_all_pinned(self) -> bool:
        return all(index in self._pinned.blocks for index in self._streamed)

    def prepare_for_graph(self) -> bool:
        """Returns whether a CUDA graph may hold a pass, and orders it after all earlier copies."""
        if self._streamed:
            torch.cuda.current_stream(self._stream.device).wait_event(self._stream.record_event())
        return self._are_all_pinned()

    def _fetch(self, buffer: Tensor, index: int, free: torch.cuda.Event) -> torch.cuda.Event:
        """Fills the buffer once it is free, and returns the event of that."""
        block = self._pinned.blocks.get(index)
        if block is not None:
            self._stream.wait_event(free)
            self._on_stream(partial(buffer[: len(block)].copy_, block, non_blocking=True))
        else:
            free.synchronize()  # on the host, so that reads cannot run ahead and fill its memory
            reads = self.form.reads(buffer, index)
            run_all(self._readers, [partial(self._on_stream, read) for read in reads])
        return self._stream.record_event()

    def _on_stream(self, read: Callable[[], object]) -> None:
        with torch.cuda.stream(self._stream):
            read()

    def __iter__(self) -> Iterator[Layer]:
        return self.layers(self.form.layer)

    def layers(self, layer_in: Callable[[Tensor, int], Layer]) -> Iterator[Layer]:
        """Yields the layers, as `layer_in` makes them from a block and an index."""
        compute = torch.cuda.current_stream(self._stream.device)
        waiting = iter(self._streamed)
        coming: dict[int, tuple[Tensor, Callable[[], torch.cuda.Event]]] = {}
        are_pinned = self._are_all_pinned()

        def fetch_next(buffer: Tensor) -> None:
            index = next(waiting, None)
            if index is None:
                return
            fetch = partial(self._fetch, buffer, index, compute.record_event())
            if are_pinned:  # a hop to another thread would take longer than a packed layer's copy
                copied = fetch()
                coming[index] = buffer, lambda: copied
            else:
                coming[index] = buffer, self._fetcher.submit(fetch).result

        # The fetcher and its stream work in order, so what an abandoned pass began ends first.
        for buffer in self._buffers:
            fetch_next(buffer)
        for index, held in enumerate(self._resident):
            if isinstance(held, Layer):
                yield held
            elif held is not None:
                yield _with_own_epilogue(layer_in(held, index))
            else:
                buffer, filled = coming.pop(index)
                compute.wait_event(filled())
                yield _with_own_epilogue(layer_in(buffer, index))
                fetch_next(buffer)
