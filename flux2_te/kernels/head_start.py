"""The slow parts of a GPU's start that need no torch, done while torch is imported."""

import ctypes
import threading
from contextlib import suppress


def begin() -> None:
    """Both run without the GIL. Whatever fails here fails again, and is reported, in its place."""
    with suppress(Exception):
        driver = ctypes.CDLL("libcuda.so.1")
        threading.Thread(target=driver.cuInit, args=(0,)).start()
        from triton.runtime.cache import triton_key  # hashes Triton's whole library

        threading.Thread(target=triton_key).start()
