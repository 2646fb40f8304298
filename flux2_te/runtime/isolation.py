"""Keeps a host program's current card, autocast and matmul precision out of the forward."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

_CPU_TURN = threading.Lock()


class _BiasApart(torch.overrides.TorchFunctionMode):
    """torch's fused bias goes through cuBLASLt, which does not look at the guard."""

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and len(args) == 3 and args[2] is not None:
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


@contextmanager
def isolated(device: torch.device, arithmetic: str) -> Iterator[None]:
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # Triton launches on the current card
            if arithmetic == "fp32" and torch.backends.cuda.matmul.fp32_precision == "tf32":
                stack.enter_context(without_tf32())
        elif device.type == "cpu" and arithmetic == "fp32" and matmul.fp32_precision != "none":
            # oneDNN has no switch for one thread. Its own is set only where it would round, and
            # encoders take turns, or one would set it back under another.
            stack.enter_context(_CPU_TURN)
            asked = matmul.fp32_precision
            if asked == "bf16" or (asked == "tf32" and torch.cpu._is_amx_fp16_supported()):
                stack.callback(setattr, matmul, "fp32_precision", asked)
                matmul.fp32_precision = "ieee"
        yield
