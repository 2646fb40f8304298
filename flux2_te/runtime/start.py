"""The step from the checks, which need no torch, to the machine."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from flux2_te.config.options import Options
from flux2_te.kernels import head_start
from flux2_te.spec import Spec

if TYPE_CHECKING:
    from flux2_te.runtime.engine import Engine
    from flux2_te.runtime.weights.placement import HostCache

_importing: list[Future[None]] = []


def _before_torch(options: Options, card: int | None = None) -> None:
    may_use_triton = options.device not in ("cpu", "mps") and options.backend != "torch"
    if may_use_triton and "torch" not in sys.modules:
        head_start.begin(card)


def _import_torch(options: Options) -> None:
    gc.disable()  # it would go over torch's objects again and again, and they all stay
    try:
        _before_torch(options, int(options.device.partition(":")[2] or 0))
        import_module("torch")
    finally:
        gc.freeze()
        gc.enable()


def import_ahead(options: Options) -> None:
    """Imports torch in another thread, while tokenizers 1.x loads without the GIL."""
    if "torch" in sys.modules:  # then the process is not the command's own
        return
    # Threads that hash or read need the GIL after each chunk, and by default wait 5 ms for it.
    sys.setswitchinterval(0.0002)
    worker = ThreadPoolExecutor(1)
    _importing.append(worker.submit(_import_torch, options))
    worker.shutdown(wait=False)


def settle_precision(spec: Spec) -> str:
    """What `auto` means on this machine. The card is not opened, so it may be full."""
    if spec.options.precision != "auto":
        return spec.options.precision
    _before_torch(spec.options)
    from flux2_te.planning.machine import probe

    return spec.plan(probe(spec.options.device, idle=True)).precision


def start(spec: Spec, prompt_count: int | None = None, kept: HostCache | None = None) -> Engine:
    """Loads an engine. `prompt_count` is given where known, so that a short job prepares less."""
    while _importing:
        _importing.pop().result()
    _before_torch(spec.options)
    from flux2_te.runtime.build import build_engine
    from flux2_te.runtime.weights.placement import HostCache

    return build_engine(spec, prompt_count, kept or HostCache())


def start_job(spec: Spec, prompt_count: int | None = None) -> Engine:
    """Loads an engine in the job's own process, where torch's cache too obeys --max-memory."""
    engine = start(spec, prompt_count)
    cap = spec.options.max_memory
    if cap and engine.device.type == "cuda":
        import torch

        total = torch.cuda.get_device_properties(engine.device).total_memory
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(cap / total, 1.0), engine.device)
    return engine


def start_pipeline(spec: Spec, prompt_count: int | None) -> tuple[Spec, Callable[..., None]]:
    """The spec with its precision settled, and `Pipeline.encode` or a service's equal of it."""
    if spec.service:
        return spec, partial(spec.service.encode, str(spec.options.dtype))
    engine = start_job(spec, prompt_count)
    from flux2_te.runtime.pipeline import Pipeline

    return engine.spec, Pipeline(engine).encode
