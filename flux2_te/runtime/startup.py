"""The step from the checks, which need no torch, to the machine."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from flux2_te.config.options import Options
from flux2_te.kernels import head_start
from flux2_te.planning.plan import make_plan
from flux2_te.spec import Spec

if TYPE_CHECKING:
    from flux2_te.runtime.engine import Engine


def _before_torch(options: Options) -> None:
    may_use_triton = options.device not in ("cpu", "mps") and options.backend != "torch"
    if may_use_triton and "torch" not in sys.modules:
        head_start.begin()


def settle_precision(spec: Spec, options: Options) -> str:
    """What `auto` means on this machine, without loading the model."""
    if options.precision != "auto":
        return options.precision
    _before_torch(options)
    from flux2_te.planning.machine import probe

    return make_plan(options, probe(options.device), spec.config, spec.taps).precision


def load_engine(spec: Spec, options: Options) -> Engine:
    _before_torch(options)
    from flux2_te.runtime.engine import start

    return start(spec, options)


def load_for_job(spec: Spec, options: Options, prompt_count: int | None) -> Engine:
    """The process is the job's own, so torch's cache too is held within --max-memory."""
    engine = load_engine(spec, replace(options, prompt_count=prompt_count))
    if options.max_memory and engine.trunk.device.type == "cuda":
        import torch

        total = torch.cuda.get_device_properties(engine.trunk.device).total_memory
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            min(options.max_memory / total, 1.0), engine.trunk.device
        )
    return engine
