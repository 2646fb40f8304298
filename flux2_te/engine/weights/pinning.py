"""Keeps streamed layers in pinned main memory, from which a card copies them at the bus's rate."""

import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flux2_te.engine.weights.loading import Blocks, readers, run_all
from flux2_te.errors import log
from flux2_te.planning.memory import spread_evenly

Pages = NDArray[np.uint8]


def _new_pages(size: int) -> Pages:
    """Returns main memory that shares no page with anything else."""
    if sys.platform == "linux":
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):  # a fork would copy pinned pages
            with suppress(OSError):
                memory.madvise(advice)
        return np.frombuffer(memory, np.uint8)
    wider = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)
    start = -wider.ctypes.data % mmap.PAGESIZE
    return wider[start : start + size]


def _register(pages: Pages, device: torch.device) -> None:
    """Pins the pages for as long as they live, or raises `RuntimeError`."""
    runtime: Any = torch.cuda.cudart()
    address = pages.ctypes.data
    process = os.getpid()

    def unregister() -> None:
        if os.getpid() == process:
            torch.cuda.synchronize(device)  # a copy may still be reading them
            runtime.cudaHostUnregister(address)

    with torch.cuda.device(device):
        torch.cuda.check_error(runtime.cudaHostRegister(address, len(pages), 0))
    weakref.finalize(pages, unregister).atexit = False


class PinnedLayers:
    """Blocks of one form, by their layer's index. They may outlive an engine.

    torch's own pinned memory is not used: it is made by one thread, and in powers of two.
    """

    def __init__(self, report: Callable[[int], None] = lambda _: None) -> None:
        """`report` is told of each change in the count of pinned bytes."""
        self.blocks: dict[int, Tensor] = {}
        self.are_packed = False
        self._report = report
        self._failure: str | None = None
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks.values()))

    def keep_only(self, are_packed: bool) -> None:
        if are_packed != self.are_packed:
            self.blocks = {}
            self.are_packed = are_packed

    def make_room(self, streamed: Sequence[int], count: int, most: int) -> list[int]:
        """Returns which layers to pin so that `count` streamed ones are, spread among the rest.

        It frees layers that are not streamed, as far as there would be more than `most` in all.
        """
        missing = [index for index in streamed if index not in self.blocks]
        added = max(count - (len(streamed) - len(missing)), 0)
        others = [index for index in self.blocks if index not in streamed]
        while added and others and len(self.blocks) + added > most:
            del self.blocks[others.pop()]
        return [missing[n] for n in spread_evenly(added, len(missing))]

    def pin(
        self,
        form: Blocks,
        missing: Sequence[int],
        device: torch.device,
        buffer: Tensor | None = None,
    ) -> None:
        """Pins those layers. If the system refuses one, all are freed, and none is tried again.

        A layer that needs the card to be made is made in `buffer`.
        """
        if self._failure or not missing:
            return
        # A refusal stays the last CUDA error of its thread, so these threads end here.
        with readers(device) as pool:
            if buffer is None:
                run_all(pool, [partial(self._from_files, form, n, device) for n in missing])
            else:
                for index in missing:
                    self._from_card(form, index, buffer[: form.size(index)], pool)
        if self._failure:  # WSL2 may allow under 1 GiB, and reading the files needs a little
            self.blocks = {}
            log.warning("pinning failed (%s), so layers are read from their files", self._failure)

    def _from_files(self, form: Blocks, index: int, device: torch.device) -> None:
        """Fills the pages first, so that the driver keeps other threads waiting less."""
        if not self._failure:
            pages = _new_pages(form.size(index))
            for read in form.reads(torch.from_numpy(pages), index):
                read()
            self._keep(index, pages, device)

    def _from_card(
        self, form: Blocks, index: int, buffer: Tensor, pool: ThreadPoolExecutor
    ) -> None:
        if not self._failure:
            pages = _new_pages(len(buffer))
            run_all(pool, [partial(pages.fill, 0), *form.reads(buffer, index)])
            torch.from_numpy(pages).copy_(buffer)
            pool.submit(self._keep, index, pages, buffer.device).result()

    def _keep(self, index: int, pages: Pages, device: torch.device) -> None:
        with self._lock:
            try:
                _register(pages, device)
            except RuntimeError as error:
                self._failure = str(error).partition("\n")[0]
                return
            self._report(len(pages))
            weakref.finalize(pages, self._report, -len(pages)).atexit = False
            self.blocks[index] = torch.from_numpy(pages)
