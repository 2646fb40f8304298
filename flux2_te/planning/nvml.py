"""A card's free memory as NVIDIA's management library counts it.

Under Windows' display driver, CUDA's own figure can leave out what other programs hold. Windows
then pages GPU memory out, and raises nothing.
"""

import ctypes
import platform
import sys


class _Memory(ctypes.Structure):
    _fields_ = [(name, ctypes.c_ulonglong) for name in ("total", "free", "used")]


def _library_name() -> str | None:
    """Returns the library's name where that driver is in use: on Windows, and in WSL2."""
    if sys.platform == "win32":
        return "nvml.dll"
    return "libnvidia-ml.so.1" if "microsoft" in platform.release().lower() else None


def free_bytes(uuid: str) -> int | None:
    """Returns None where CUDA's figure is to be trusted, or the library has none."""
    name = _library_name()
    if name is None:
        return None
    try:
        nvml = ctypes.CDLL(name)
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    card = ctypes.c_void_p()
    memory = _Memory()
    failed = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.pointer(card))
    failed = failed or nvml.nvmlDeviceGetMemoryInfo(card, ctypes.pointer(memory))
    nvml.nvmlShutdown()
    return None if failed else memory.free
