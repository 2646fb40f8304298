"""CUDA graphs around the forward, for each shape of batch that comes a second time.

Large batches gain too, since a slow CPU can take longer to launch one than the card to run it.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flux2_te.errors import log
from flux2_te.runtime.capture import Captured, allocates_late, capture
from flux2_te.runtime.inputs import Batch

Compute = Callable[[Batch, Tensor], Tensor]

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
        self._seen: set[tuple[int, ...]] = set()
        self._captured: dict[tuple[int, ...], tuple[Tensor, Captured]] = {}
        self._failed = False

    def __len__(self) -> int:
        return len(self._captured)

    def inputs(self) -> list[Tensor]:
        return [packed for packed, _ in self._captured.values()]

    def clear(self) -> None:
        self._captured.clear()

    def _has_room(self, shape: tuple[int, ...]) -> bool:
        is_single = shape[0] == 1
        shapes = (*self._captured, shape)
        held = sum(rows for prompts, rows, _ in shapes if (prompts == 1) == is_single)
        return len(self) < MOST_GRAPHS and held <= (self._single_room if is_single else self._room)

    def run(self, compute: Compute, batch: Batch, may_capture: bool) -> Tensor:
        """Returns `compute(batch, its bytes on the device)`, which the next call may overwrite."""
        shape = batch.shape
        if shape not in self._captured:
            if may_capture and shape in self._seen and self._has_room(shape) and not self._failed:
                self._capture(compute, batch)
            self._seen.add(shape)
            if shape not in self._captured:
                return compute(batch, batch.packed.to(self._device, non_blocking=True))
        packed, captured = self._captured[shape]
        packed.copy_(batch.packed, non_blocking=True)
        captured.graph.replay()
        return captured.result

    @torch.inference_mode(False)  # a later call outside that mode must be able to write the input
    def _capture(self, compute: Compute, batch: Batch) -> None:
        # Graphs share their scratch memory: one runs at a time, and its result is copied at once.
        pool = next((other.graph.pool() for _, other in self._captured.values()), None)
        packed = batch.packed.to(self._device, copy=True)
        try:
            pool = pool or torch.cuda.graph_pool_handle()
            made = capture(partial(compute, batch, packed), self._stream, pool)
            self._captured[batch.shape] = packed, made
        except torch.OutOfMemoryError:
            raise  # smaller batches may still get theirs
        except RuntimeError as error:
            self._failed = True
            cause = str(error).partition("\n")[0]
            log.warning("a CUDA graph could not be captured, so no more are tried (%s)", cause)
