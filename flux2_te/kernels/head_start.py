"""The slow parts of a GPU's start that need no torch, done while torch is imported.

They run without the GIL. Whatever fails here fails again, and is reported, in its place.
"""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress


def open_card(index: int | None) -> Callable[[], object]:
    """Starts the driver, and that card's context. The call that it gives lets go of the context.

    By then torch holds the same context, if it has a use for it.
    """
    device, held = ctypes.c_int(), list[ctypes.CDLL]()

    def work() -> None:
        with suppress(OSError, AttributeError):
            driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            if driver.cuInit(0) or index is None or driver.cuDeviceGet(ctypes.byref(device), index):
                return
            if not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
                held.append(driver)

    def let_go() -> None:
        thread.join()
        while held:
            held.pop().cuDevicePrimaryCtxRelease_v2(device)

    (thread := threading.Thread(target=work)).start()
    return let_go


def hash_triton() -> None:
    with suppress(Exception):
        ctypes.CDLL("libcuda.so.1")  # without a driver Triton is not needed
        from triton.runtime.cache import triton_key  # hashes Triton's whole library

        threading.Thread(target=triton_key).start()
