"""Keeps a host program's current card, autocast and matmul precision out of the forward."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

_BY_BACKEND = hasattr(torch._C, "_get_fp32_precision_getter")  # from torch 2.9
_cpu_turns: dict[int, threading.Lock] = {}  # by process, since a fork can inherit a held one


class _BiasApart(torch.overrides.TorchFunctionMode):
    """torch's fused bias goes through cuBLASLt, which does not look at the guard."""

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            function is F.linear
            and len(args) == 3
            and args[2] is not None
            and args[0].dtype == torch.float32
        ):
            return F.linear(*args[:2]).add_(args[2])
        return function(*args, **kwargs or {})


@contextmanager
def without_tf32() -> Iterator[None]:
    """For this thread alone: Python has only the process's switch, and C++ has at::NoTF32Guard."""
    library, names = torch._C.__file__, ("_ZN2at11NoTF32GuardC1Ev", "_ZN2at11NoTF32GuardD1Ev")
    if sys.platform == "win32":
        library = str(Path(library).with_name("lib") / "torch_cpu.dll")
        names = ("??0NoTF32Guard@at@@QEAA@XZ", "??1NoTF32Guard@at@@QEAA@XZ")
    (make, end), guard = map(ctypes.CDLL(library).__getitem__, names), ctypes.c_int64()
    make(ctypes.byref(guard))
    try:
        with _BiasApart():
            yield
    finally:
        end(ctypes.byref(guard))


def _has_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if _BY_BACKEND else matmul.allow_tf32


@contextmanager
def _exact_on_cpu() -> Iterator[None]:
    """oneDNN has no switch for one thread, so the process's is set, only where it would round.

    Encoders then take turns, or one would set it back under another.
    """
    get: Callable[[], str] = torch.get_float32_matmul_precision
    put: Callable[[str], None] = torch.set_float32_matmul_precision
    exact, rounding = "high", ["medium"]
    if _BY_BACKEND:
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        get = partial(getattr, matmul, "fp32_precision")
        put = partial(setattr, matmul, "fp32_precision")
        exact, rounding = "ieee", ["bf16", *["tf32"] * torch.cpu._is_amx_fp16_supported()]
    with ExitStack() as stack:
        if get() in (exact, *rounding):
            stack.enter_context(_cpu_turns.setdefault(os.getpid(), threading.Lock()))
        if get() in rounding:
            stack.callback(put, get())
            put(exact)
        yield


@contextmanager
def isolated(device: torch.device, arithmetic: str) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # Triton launches on the current card
            if arithmetic == "fp32" and _has_tf32():
                stack.enter_context(without_tf32())
        elif device.type == "cpu" and arithmetic == "fp32":
            stack.enter_context(_exact_on_cpu())
        yield
