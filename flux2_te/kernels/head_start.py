"""The slow parts of a GPU's start that need no torch, done while torch is imported.

They run without the GIL. Whatever fails here fails again, and is reported, in its place.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_workers: list[ThreadPoolExecutor] = []
_opened: list[Callable[[], object]] = []  # the calls that close them


def _start_driver(driver: ctypes.CDLL, card: int | None) -> None:
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    if driver.cuInit(0) or card is None or driver.cuDeviceGet(ctypes.byref(device), card):
        return
    if not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        _opened.append(lambda: driver.cuDevicePrimaryCtxRelease_v2(device))


def begin(card: int | None = None) -> None:
    """Starts the driver, opens `card` if there is one, and has Triton hash its whole library."""
    with suppress(Exception):
        driver = ctypes.CDLL("libcuda.so.1")
        pool = ThreadPoolExecutor(2)
        _workers.append(pool)
        pool.submit(_start_driver, driver, card)
        from triton.runtime.cache import triton_key

        pool.submit(triton_key)


def end() -> None:
    """Waits for `begin`'s work, or Triton would do it again. torch keeps the card open."""
    while _workers:
        _workers.pop().shutdown()
    while _opened:
        _opened.pop()()
