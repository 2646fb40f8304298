"""Turns a forward into a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.torch_private import end_failed_capture, scaled_mm


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out)


# The calls with which the Triton ops allocate, each as one that is given its place.
_INTO: dict[Any, Callable[..., Tensor]] = {
    Tensor.new_empty: lambda *_, out, **__: out,
    torch.empty_like: lambda *_, out, **__: out,
    Tensor.clone: lambda source, out: out.copy_(source),
    Tensor.index_select: torch.index_select,
    F.linear: _linear,
    scaled_mm: scaled_mm,
}


class Rehearsed(torch.overrides.TorchFunctionMode):
    """Lets a second run allocate nothing, by giving it places that a first run chose.

    It is for cudaMallocAsync, ComfyUI's allocator. What that hands out during a capture is not
    yet mapped, and Triton refuses it. Tensors that had one address cannot have lived at once.
    """

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[object, Tensor] = {}
        self._order: list[Tensor] = []
        self._coming: Iterator[Tensor] | None = None

    def again(self) -> "Rehearsed":
        self._coming = iter(self._order)
        return self

    def __torch_function__(self, call: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if self._coming and call in _INTO:
            return _INTO[call](*args, **kwargs or {}, out=next(self._coming))
        result = call(*args, **kwargs or {})
        if call in _INTO:
            key = (result.data_ptr(), result.shape, result.dtype)
            if key not in self.places:
                self.places[key] = torch.empty_like(result)
            self._order.append(self.places[key])
        return result


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: Tensor
    scratch: object = None  # memory that the graph uses and does not own


def allocates_late() -> bool:
    return torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def capture(work: Callable[[], Tensor], stream: torch.cuda.Stream, pool: Any) -> Captured:
    """Captures `work`. That fails if, say, another thread waits for the whole card meanwhile."""
    device = stream.device
    graph = torch.cuda.CUDAGraph()
    rehearsed = Rehearsed()
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.cuda.stream(torch.cuda.current_stream(device)))
        torch.cuda.current_blas_handle()  # each thread's own, which a capture could not make
        if allocates_late():
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream), rehearsed:  # which makes cuBLAS's workspace too
                work()
            stack.enter_context(rehearsed.again())
        try:
            with torch.cuda.graph(graph, pool, stream, "thread_local"):
                return Captured(graph, work(), rehearsed.places)
        except RuntimeError:
            # torch then leaves its allocator and its random generator in capture mode.
            with suppress(RuntimeError):
                end_failed_capture(device.index, pool)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, "thread_local"):
                torch.zeros(1, device=device)
            raise
