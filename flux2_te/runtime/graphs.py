"""CUDA graphs around the forward: one for each batch size that comes a second time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flux2_te.runtime.inputs import Batch

Compute = Callable[[Batch, Tensor], tuple[Tensor, ...]]

# Each keeps its input and output. Later sizes run without one: replacing graphs would have a
# service capture over and over. One prompt gains the most from a graph, so it always gets one.
MOST_GRAPHS = 4


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    packed: Tensor
    results: tuple[Tensor, ...]


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._seen: set[int] = set()
        self._captured: dict[int, _Captured] = {}

    def __len__(self) -> int:
        return len(self._captured)

    def clear(self) -> None:
        self._captured.clear()

    def run(self, compute: Compute, batch: Batch) -> tuple[Tensor, ...]:
        """`compute(batch, its bytes on the device)`, in tensors that nothing overwrites."""
        size = len(batch.spans)
        if size not in self._captured:
            if size not in self._seen or (len(self._captured) >= MOST_GRAPHS and size > 1):
                self._seen.add(size)
                return compute(batch, batch.packed.to(self._device, non_blocking=True))
            self._captured[size] = self._capture(compute, batch)
        captured = self._captured[size]
        captured.packed.copy_(batch.packed, non_blocking=True)
        captured.graph.replay()
        return tuple(result.clone() for result in captured.results)

    @torch.inference_mode(False)  # a later call outside that mode must be able to write the input
    def _capture(self, compute: Compute, batch: Batch) -> _Captured:
        # Graphs share their scratch memory: one runs at a time, and its results are copied at once.
        pool = next((other.graph.pool() for other in self._captured.values()), None)
        packed = torch.empty_like(batch.packed, device=self._device)
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self._device):
            torch.cuda.current_blas_handle()  # each thread's own, which a capture could not make
            with capturing:
                results = compute(batch, packed)
        return _Captured(graph, packed, results)
