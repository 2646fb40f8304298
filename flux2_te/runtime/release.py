"""Returns to the system what torch keeps after an engine has gone."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from flux2_te.torch_private import drop_cublas_workspaces, free_pinned_memory

_LEAST_WORKSPACE = 2**17  # bytes, with the smallest setting of CUBLAS_WORKSPACE_CONFIG


def _drop_workspaces(maybe_in_use: bool) -> None:
    """Frees cuBLAS's workspaces, unless a live graph may point into them."""
    if not (maybe_in_use and any(type(one) is torch.cuda.CUDAGraph for one in gc.get_objects())):
        drop_cublas_workspaces()


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        _drop_workspaces(True)
        torch.cuda.empty_cache()
        free_pinned_memory()


def _allocated() -> int:
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return sum(map(torch.cuda.memory_allocated, cards))


@contextmanager
def leaving_nothing() -> Iterator[None]:
    """Frees what a block that keeps no tensor leaves on the card. Pinned memory stays."""
    before = _allocated()
    try:
        yield
    finally:
        # Looking for graphs takes as long as a prompt, and a host may keep a small mask there.
        if _allocated() - before >= _LEAST_WORKSPACE:
            _drop_workspaces(before >= _LEAST_WORKSPACE)
        torch.cuda.empty_cache()
