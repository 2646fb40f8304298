"""CUDA graphs around the forward, for each shape of batch that comes a second time.

Large batches gain too, since a slow CPU can take longer to launch one than the card to run it.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flux2_te.engine.capture import Captured, allocates_late, capture
from flux2_te.engine.packing import Shape
from flux2_te.errors import log

Compute = Callable[[Tensor], Tensor]  # of a batch's packed input, on the device

# Each keeps its input and output, so together they may have the rows of two whole batches. Later
# shapes run without one: replacing graphs would have a service capture over and over. One prompt
# gains the most from a graph, so its rows do not count.
MOST_GRAPHS = 48


class Graphs:
    def __init__(
        self, device: torch.device, batch_rows: int, single_rows: float = math.inf
    ) -> None:
        """`single_rows` bounds the graphs of single prompts too, where room is short."""
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._room = 0 if allocates_late() else 2 * batch_rows  # there they share no scratch
        self._single_room = single_rows
        self._seen: set[Shape] = set()
        self._captured: dict[Shape, tuple[Tensor, Captured]] = {}
        self._failed = False

    def __len__(self) -> int:
        return len(self._captured)

    def inputs(self) -> list[Tensor]:
        return [packed for packed, _ in self._captured.values()]

    def clear(self) -> None:
        if self._captured and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # one may still be running
        self._captured.clear()

    def forget(self) -> None:
        """Drops the graphs, and also which shapes have come."""
        self.clear()
        self._seen.clear()

    def note(self, shape: Shape) -> None:
        """Counts a batch that has run without a graph."""
        self._seen.add(shape)

    def _has_room(self, shape: Shape) -> bool:
        is_single = shape.prompts == 1
        alike = [each for each in (*self._captured, shape) if (each.prompts == 1) == is_single]
        room = self._single_room if is_single else self._room
        return len(self) < MOST_GRAPHS and sum(each.rows for each in alike) <= room

    def run(self, compute: Compute, shape: Shape, packed: Tensor) -> Tensor:
        """Returns `compute` of the device's copy of `packed`. The next call may overwrite it."""
        is_due = shape in self._seen and shape not in self._captured
        if is_due and self._has_room(shape) and not self._failed:
            self._capture(compute, shape, packed)
        if shape not in self._captured:
            self.note(shape)
            return compute(packed.to(self._device, non_blocking=True))
        graph_input, captured = self._captured[shape]
        graph_input.copy_(packed, non_blocking=True)
        captured.graph.replay()
        return captured.result

    @torch.inference_mode(False)  # a later call outside that mode must be able to write the input
    def _capture(self, compute: Compute, shape: Shape, packed: Tensor) -> None:
        # Graphs share their scratch memory: one runs at a time, and its result is copied at once.
        pool = next((other.graph.pool() for _, other in self._captured.values()), None)
        graph_input = packed.to(self._device, copy=True)
        try:
            pool = pool or torch.cuda.graph_pool_handle()
            captured = capture(partial(compute, graph_input), self._stream, pool)
            self._captured[shape] = graph_input, captured
        except torch.OutOfMemoryError:
            raise  # smaller batches may still get theirs
        except RuntimeError as error:
            self._failed = True
            cause = str(error).partition("\n")[0]
            log.warning("a CUDA graph could not be captured, so no more are tried (%s)", cause)
