"""CUDA graphs around the forward: one for each shape of batch that comes a second time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flux2_te.errors import log
from flux2_te.runtime.inputs import Batch

Results = tuple[Tensor, ...]
Compute = Callable[[Batch, Tensor], Results]

# Each keeps its input and output. Later shapes run without one: replacing graphs would have a
# service capture over and over. One prompt gains the most from a graph, so it always gets one.
MOST_GRAPHS = 4


class _Captured(NamedTuple):
    packed: Tensor
    graph: torch.cuda.CUDAGraph
    results: Results


def _allocated_before(work: Callable[[], Results], stream: torch.cuda.Stream) -> Any:
    """ComfyUI's allocator, cudaMallocAsync, cannot hand on what was allocated during a capture.

    One plain run on the capture's stream makes the results and cuBLAS's workspace beforehand.
    """
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        kept = work()
    return lambda: tuple(map(Tensor.copy_, kept, work()))


def capture(
    work: Callable[[], Results], stream: torch.cuda.Stream, pool: Any
) -> tuple[torch.cuda.CUDAGraph, Results]:
    """A capture fails if, say, another thread waits for the whole card meanwhile."""
    graph, device = torch.cuda.CUDAGraph(), stream.device
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream(device)):
        torch.cuda.current_blas_handle()  # each thread's own, which a capture could not make
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            work = _allocated_before(work, stream)
        try:
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                return graph, work()
        except RuntimeError:
            # torch then leaves its allocator and its random generator in capture mode.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(device.index, pool)
                torch._C._cuda_releasePool(device.index, pool)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, "thread_local"):
                torch.zeros(1, device=device)
            raise


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._seen: set[tuple[int, ...]] = set()
        self._captured: dict[tuple[int, ...], _Captured] = {}
        self._failed = False

    def __len__(self) -> int:
        return len(self._captured)

    def inputs(self) -> list[Tensor]:
        return [captured.packed for captured in self._captured.values()]

    def clear(self) -> None:
        self._captured.clear()

    def run(self, compute: Compute, batch: Batch) -> Results:
        """`compute(batch, its bytes on the device)`, in tensors that nothing overwrites."""
        shape = batch.shape
        if shape not in self._captured:
            if shape in self._seen and (len(self) < MOST_GRAPHS or batch.prompts == 1):
                self._capture(compute, batch)
            self._seen.add(shape)
        if (captured := self._captured.get(shape)) is None:
            return compute(batch, batch.packed.to(self._device, non_blocking=True))
        captured.packed.copy_(batch.packed, non_blocking=True)
        captured.graph.replay()
        return tuple(result.clone() for result in captured.results)

    @torch.inference_mode(False)  # a later call outside that mode must be able to write the input
    def _capture(self, compute: Compute, batch: Batch) -> None:
        if self._failed:
            return
        # Graphs share their scratch memory: one runs at a time, and its results are copied at once.
        pool = next((other.graph.pool() for other in self._captured.values()), None)
        packed = batch.packed.to(self._device, copy=True)
        try:
            pool = pool or torch.cuda.graph_pool_handle()
            made = capture(lambda: compute(batch, packed), self._stream, pool)
            self._captured[batch.shape] = _Captured(packed, *made)
        except torch.OutOfMemoryError:
            raise  # smaller batches may still get theirs
        except RuntimeError as error:
            self._failed = True
            cause = str(error).partition("\n")[0]
            log.warning("a CUDA graph could not be captured, so no more are tried (%s)", cause)
