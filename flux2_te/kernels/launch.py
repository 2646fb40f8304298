"""Every kernel is launched through here."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from flux2_te.planning.machine import old_triton

# A variant's first launch loads it. Triton 3.6 gives all its launchers one module name, so two
# threads that load at once can get each other's, and crash.
_loading = threading.Lock()
compiles_ahead = ContextVar("compiles_ahead", default=False)  # outside that lock, beside others


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Any:
    options.setdefault("enable_fp_fusion", True)  # unsaid, Triton 3.9 warns, and 3.10 does not fuse
    if compiles_ahead.get():
        kernel.run(*arguments, grid=grid, warmup=True, **options)
    with _loading:
        return kernel[grid](*arguments, **options)


class Launch:
    """A launch that is repeated with other tensors, outside any CUDA graph.

    Triton works out anew for each launch which compiled variant fits the arguments, and that takes
    the host longer than a small kernel takes the card. With the rest fixed, only tensors matter.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int], *rest: Any, **options: int) -> None:
        """Fixes all but the tensors. `rest` is the arguments after them, constants included."""
        self._kernel = kernel
        self._grid = (*grid, 1)
        self._rest = rest
        self._options = options
        self._variants: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Tensor | None) -> None:
        """Launches the kernel. The first tensor's card must be the current one."""
        key = tuple(
            [t if t is None else (t.dtype, t.get_device(), t.data_ptr() % 16) for t in tensors]
        )
        variant = self._variants.get(key)
        if variant:
            variant(*tensors, *self._rest)
            return
        compiled = launch(self._kernel, self._grid, *tensors, *self._rest, **self._options)
        if compiled and not old_triton():  # an old Triton's takes other arguments
            self._variants[key] = compiled[self._grid]
