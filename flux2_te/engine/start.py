"""Imports torch beside other slow work. A command's checks need no torch, and come first."""

import gc
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module

from flux2_te.config.run_settings import RunSettings
from flux2_te.kernels import head_start

_importing: list[Future[None]] = []


def _start_driver(settings: RunSettings, card: int | None = None) -> None:
    may_use_triton = settings.device not in ("cpu", "mps") and settings.backend != "torch"
    if may_use_triton and "torch" not in sys.modules:
        head_start.begin(card)


def _import_torch(settings: RunSettings) -> None:
    gc.disable()  # it would go over torch's objects again and again, and they all stay
    try:
        _, _, card = settings.device.partition(":")
        _start_driver(settings, int(card or 0))
        import_module("torch")
    finally:
        gc.freeze()
        gc.enable()


def import_ahead(settings: RunSettings) -> None:
    """Imports torch in another thread, while tokenizers 1.x loads without the GIL."""
    if "torch" in sys.modules:  # then the process is not the command's own
        return
    # Threads that hash or read need the GIL after each chunk, and by default wait 5 ms for it.
    sys.setswitchinterval(0.0002)
    worker = ThreadPoolExecutor(1)
    _importing.append(worker.submit(_import_torch, settings))
    worker.shutdown(wait=False)


def prepare_to_import_torch(settings: RunSettings) -> None:
    """Waits for `import_ahead`. Without that, it starts the GPU's driver beside the import."""
    while _importing:
        _importing.pop().result()
    _start_driver(settings)
