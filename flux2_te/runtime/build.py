"""Builds an engine: settles the plan, and readies the ops while the weights load."""

import gc
import logging
from dataclasses import replace

import torch

from flux2_te.errors import log
from flux2_te.model.forward import Ops
from flux2_te.model.rotary import layer_tables
from flux2_te.model.torch_ops import TorchOps
from flux2_te.planning.machine import probe
from flux2_te.planning.plan import Plan
from flux2_te.runtime.engine import Engine
from flux2_te.runtime.loop import explaining_gpu_errors
from flux2_te.runtime.placement import loading_weights
from flux2_te.spec import Spec


class _TritonFailed(Exception):
    """Holds the cause."""


def _follow(spec: Spec, plan: Plan) -> Engine:
    with (
        torch.inference_mode(False),  # the reader threads could not write to inference tensors
        explaining_gpu_errors("lower --max-memory, or use --device cpu"),
        loading_weights(spec.config, spec.tensors, max(spec.taps), plan) as weights,
    ):
        rotaries = layer_tables(spec.config, spec.tokenize.limit, plan.device)
        ops: Ops = TorchOps(spec.config)
        if plan.backend == "triton":
            try:
                from flux2_te.kernels.warmup import ready_ops

                ops = ready_ops(spec.config, rotaries[0], weights.example)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # whatever a broken Triton, compiler or cache folder raises
                cause = str(error).strip().rpartition("\n")[2][:200] or type(error).__name__
                raise _TritonFailed(cause) from None
        return Engine(spec, plan, weights, ops, rotaries)


def build_engine(spec: Spec, prompt_count: int | None) -> Engine:
    machine, engine = probe(spec.options.device), None
    try:
        engine = _follow(spec, spec.plan(machine, prompt_count))
    except _TritonFailed as cause:
        machine = replace(machine, triton_problem=f"Triton failed to start ({cause})")
    if engine is None:  # torch's ops take more memory, so the weights too are placed anew
        gc.collect()
        torch.cuda.empty_cache()
        engine = _follow(spec, spec.plan(machine, prompt_count))
    plan = engine.plan
    unexpected = plan.fallback and plan.device.startswith("cuda")
    log.log(logging.WARNING if unexpected else logging.INFO, "%s", plan.describe())
    if plan.streamed_layers and plan.device != "cpu":
        log.info("%s", plan.reasons["weights"])
    return engine
