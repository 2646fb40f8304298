"""A launch that is made again and again with other tensors, outside any CUDA graph.

Triton works out anew for each launch which compiled variant fits the arguments, and that takes the
host longer than a small kernel takes the card. With the rest fixed, only the tensors can matter.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flux2_te.planning.machine import old_triton

# For every launch. Left unsaid, Triton 3.9 warns, and 3.10 no longer fuses a multiply with an add.
FUSING = {"enable_fp_fusion": True}


class Launch:
    def __init__(self, kernel: Any, grid: tuple[int, int], *rest: Any, **options: int) -> None:
        """`rest` is the kernel's arguments after its tensors, constants included, in order."""
        self._kernel, self._grid, self._rest = kernel, (*grid, 1), rest
        self._options = FUSING | options
        self._variants: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Tensor | None) -> None:
        """The first tensor's card must be the current one."""
        key = tuple(
            [t if t is None else (t.dtype, t.get_device(), t.data_ptr() % 16) for t in tensors]
        )
        if variant := self._variants.get(key):
            variant(*tensors, *self._rest)
            return
        compiled = self._kernel[self._grid](*tensors, *self._rest, **self._options)
        if compiled and not old_triton():  # an old Triton's takes other arguments
            self._variants[key] = compiled[self._grid]
