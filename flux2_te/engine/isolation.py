"""Keeps a host program's current card, autocast and matmul precision out of the forward."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from flux2_te.torch_private import has_cpu_tf32


def _backends() -> dict[str, Any]:
    """The matmul settings of the GPU and the CPU, which each has of its own from torch 2.9."""
    cpu = getattr(torch.backends.mkldnn, "matmul", None)
    return {"cuda": torch.backends.cuda.matmul, "cpu": cpu} if cpu else {}


def _rounds_fp32(device: torch.device) -> bool:
    backend = _backends().get(device.type)
    if backend:
        if backend.fp32_precision == "tf32":
            return device.type == "cuda" or has_cpu_tf32()
        return backend.fp32_precision == "bf16"
    if device.type == "cuda":
        return torch.backends.cuda.matmul.allow_tf32
    return device.type == "cpu" and torch.get_float32_matmul_precision() == "medium"


def _sums_in_fp16() -> bool:
    """Whether a host has had fp16 products summed in fp16, as ComfyUI's --fast does (torch 2.7)."""
    return getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)


def _make_exact() -> Callable[[], None]:
    """Makes the process's matmuls sum in exact fp32, and returns the call that undoes that.

    torch has an older and a newer switch, and raises where they disagree, so both are set.
    """
    undo = ExitStack()
    for backend in _backends().values():
        undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    with suppress(RuntimeError):  # the host has used only the newer switch
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    if _sums_in_fp16():
        undo.callback(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    return undo.close


class _ExactMatmuls:
    """The switch is the whole process's, so the first forward sets it and the last sets it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo: Callable[[], None] | None = None

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._undo is None and (_rounds_fp32(device) or _sums_in_fp16()):
                self._undo = _make_exact()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._undo and not self._users:
                    self._undo()
                    self._undo = None


_exact: dict[int, _ExactMatmuls] = {}  # by process, since a forked child can inherit a held lock


@contextmanager
def isolated(device: torch.device, arithmetic: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # Triton launches on the current card
        if arithmetic == "fp32":
            stack.enter_context(_exact.setdefault(os.getpid(), _ExactMatmuls()).on(device))
        yield
