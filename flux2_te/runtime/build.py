"""Builds an engine: settles the plan, and readies the ops while the weights load."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from flux2_te.errors import log
from flux2_te.model.forward import Ops
from flux2_te.model.rotary import layer_tables
from flux2_te.model.torch_ops import TorchOps
from flux2_te.planning.machine import old_triton, probe
from flux2_te.planning.plan import Plan
from flux2_te.runtime.engine import Engine
from flux2_te.runtime.loop import explaining_gpu_errors
from flux2_te.runtime.placement import loading_weights
from flux2_te.runtime.self_check import kernels_disagree
from flux2_te.runtime.streaming import Pinned
from flux2_te.spec import Spec

_checked: set[object] = set()


class _TritonFailed(Exception):
    """Holds the cause."""


@contextmanager
def _trying_triton() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a broken Triton, compiler or cache folder raises
        cause = str(error).strip().rpartition("\n")[2][:200] or type(error).__name__
        raise _TritonFailed(cause) from None


def _follow(spec: Spec, plan: Plan, pinned: Pinned) -> Engine:
    with (
        torch.inference_mode(False),  # the reader threads could not write to inference tensors
        explaining_gpu_errors("lower --max-memory, or use --device cpu"),
        loading_weights(spec.config, spec.tensors, max(spec.taps), plan, pinned) as weights,
    ):
        rotaries = layer_tables(spec.config, spec.tokenize.limit, plan.device)
        ops: Ops = TorchOps(spec.config)
        if plan.backend == "triton":
            with _trying_triton():
                from flux2_te.kernels.warmup import ready_ops

                ops = ready_ops(spec.config, rotaries[0], weights.example)
        return Engine(spec, plan, weights, ops, rotaries)


def _checked_engine(engine: Engine) -> Engine:
    case = (engine.spec.config, engine.device, engine.plan.precision)
    if engine.plan.backend == "triton" and (version := old_triton()) and case not in _checked:
        with explaining_gpu_errors("lower --max-memory, or use --device cpu"), _trying_triton():
            if kernels_disagree(engine):
                raise ValueError(f"the kernels give wrong values on Triton {version}")
        _checked.add(case)
        log.info("Triton %s is older than 3.6, so every matmul is left to cuBLAS", version)
    return engine


def build_engine(spec: Spec, prompt_count: int | None, pinned: Pinned) -> Engine:
    machine, engine, again = probe(spec.options.device), None, bool(pinned)
    try:
        engine = _checked_engine(_follow(spec, spec.plan(machine, prompt_count), pinned))
    except _TritonFailed as cause:
        machine = replace(machine, triton_problem=f"Triton failed to start ({cause})")
    if engine is None:  # torch's ops take more memory, so the weights too are placed anew
        gc.collect()
        torch.cuda.empty_cache()
        engine = _follow(spec, spec.plan(machine, prompt_count), pinned)
    if again:  # around layers that an earlier engine pinned, which has said all this
        return engine
    plan = engine.plan
    unexpected = plan.fallback and plan.device.startswith("cuda")
    log.log(logging.WARNING if unexpected else logging.INFO, "%s", plan.describe())
    if plan.streamed_layers and plan.device != "cpu":
        log.info("%s", plan.reasons["weights"])
    return engine
