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


def limit_allocator(device: torch.device, limit: int) -> None:
    """Holds all of torch's memory on a card to the limit, its cache included."""
    if device.type != "cuda":
        return
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0), device)


def _allocated() -> int:
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return sum(map(torch.cuda.memory_allocated, cards))


@contextmanager
def leaving_nothing(is_thorough: bool = True) -> Iterator[None]:
    """Frees what a block that keeps no tensor leaves on the card. Pinned memory stays.

    Beside a host's tensors, a cuBLAS workspace goes only if `is_thorough`: the search for graphs
    that use it takes as long as a prompt. That of the host's own thread is shared with the host.
    """
    before = _allocated()
    try:
        yield
    finally:
        torch.cuda.empty_cache()  # ComfyUI's allocator counts what is freed only after this
        was_empty = before < _LEAST_WORKSPACE
        if (was_empty or is_thorough) and _allocated() - before >= _LEAST_WORKSPACE:
            _drop_workspaces(not was_empty)
            torch.cuda.empty_cache()
