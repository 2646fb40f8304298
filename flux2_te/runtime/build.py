"""Builds an engine: settles the plan, and readies the ops while the weights load."""

import gc
import logging
from dataclasses import replace

import torch

from flux2_te.errors import Flux2TEError, log
from flux2_te.kernels import head_start
from flux2_te.model.cpu_ops import CpuOps
from flux2_te.model.int8 import cpu_sums_are_exact
from flux2_te.model.known_rows import step
from flux2_te.model.rotary import layer_tables
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import DTYPES, Prefix
from flux2_te.planning.machine import probe, triton_release
from flux2_te.planning.plan import Gpu, Machine, Plan
from flux2_te.runtime.engine import Backend, Engine
from flux2_te.runtime.fallback import TritonFailed, trying_triton
from flux2_te.runtime.loop import explaining_gpu_errors
from flux2_te.runtime.self_check import PassMarker, is_proven, kernels_disagree
from flux2_te.runtime.weights.placement import HostCache, loading_weights
from flux2_te.spec import Spec


def _follow(spec: Spec, plan: Plan, kept: HostCache) -> Engine:
    with (
        torch.inference_mode(False),  # the reader threads could not write to inference tensors
        explaining_gpu_errors("lower --max-memory, or use --device cpu"),
    ):
        engine = _load(spec, plan, kept)
        engine.learn_early()
    return engine


def _load(spec: Spec, plan: Plan, kept: HostCache) -> Engine:
    if (plan.precision, plan.device) == ("int8", "cpu") and not cpu_sums_are_exact():
        raise Flux2TEError(
            "--precision int8: torch's INT8 matmul gives wrong sums on this CPU, as it does when "
            "ONEDNN_MAX_CPU_ISA keeps it from VNNI. Unset that variable, or leave out --precision"
        )
    with loading_weights(spec, plan, kept) as weights:
        rotaries = layer_tables(spec.config, spec.tokenize.limit, plan.device)
        ops: Backend = (CpuOps if plan.lean_cpu_ops else TorchOps)(spec.config, wide_stream=True)

        def use_torchs_kernels() -> None:
            """Runs torch's kernels once while the weights are read. CUDA loads each lazily."""
            if plan.device.startswith("cuda") and not kept.known:
                x = rotaries[0].cos.new_zeros(1 + len(spec.tokenize.prefix), spec.config.hidden)
                step(x, weights.example, rotaries[0], spec.config)

        if plan.backend == "triton":
            with trying_triton():
                from flux2_te.kernels.warmup import ready_ops

                layer = weights.example
                rows = 1 + spec.layout(1).pads
                dtype = DTYPES[plan.dtype]
                if spec.head is not None:
                    cache = layer.mlp_gain.new_empty(1, 1, 2 * spec.config.kv_width)
                    layer = replace(layer, prefix=Prefix(cache, None))
                ops = ready_ops(spec.config, rotaries[0], layer, rows, dtype, use_torchs_kernels)
        else:
            use_torchs_kernels()
        return Engine(spec, plan, weights, ops, rotaries)


def _checked_engine(engine: Engine, gpu: Gpu | None) -> Engine:
    if engine.plan.backend != "triton" or gpu is None or is_proven(gpu):
        return engine
    marker = PassMarker(engine, gpu)
    if not marker.exists():
        with explaining_gpu_errors("lower --max-memory, or use --device cpu"), trying_triton():
            is_wrong = kernels_disagree(engine)
        if is_wrong:
            raise TritonFailed(
                f"its {engine.plan.precision} kernels give wrong values on the {gpu.name} with "
                f"{triton_release()} and torch {torch.__version__}. Please report this line as "
                "an issue of flux2-te"
            )
        marker.create()
        torch.cuda.empty_cache()
    return engine


def with_kept(machine: Machine, kept: HostCache) -> Machine:
    """Returns the machine with what earlier engines have left, and what a host program allows."""
    machine = replace(
        machine,
        is_interactive=kept.is_interactive,
        has_plain_layers=bool(kept.resident),
        pinned_bytes=kept.pinned.size,
        hosts_pinnable=kept.pinnable,
    )
    # The plan is for all layers, so the room of those that are loaded is its own.
    loaded = sum(layer.storage.nbytes for layer in kept.resident)
    if machine.gpu:
        free = machine.gpu.free_bytes + loaded + kept.evictable
        return replace(machine, gpu=replace(machine.gpu, free_bytes=free))
    if machine.host_bytes:
        return replace(machine, host_bytes=machine.host_bytes + loaded)
    return machine


def build_engine(spec: Spec, prompt_count: int | None, kept: HostCache) -> Engine:
    machine = with_kept(probe(spec.options.device), kept)
    engine = None
    head_start.end()
    try:
        engine = _checked_engine(_follow(spec, spec.plan(machine, prompt_count), kept), machine.gpu)
    except TritonFailed as cause:
        machine = replace(machine, triton_problem=f"Triton failed to start ({cause})")
    if engine is None:  # torch's ops take more memory, so the weights too are placed anew
        gc.collect()
        torch.cuda.empty_cache()
        engine = _follow(spec, spec.plan(machine, prompt_count), kept)
    if engine.plan.slow_tokens:
        log.warning("%s", engine.plan.slow_tokens)
    if kept.has_spoken:
        return engine
    plan = engine.plan
    kept.has_spoken = True
    unexpected = plan.fallback and (plan.device.startswith("cuda") or machine.unseen_gpu)
    log.log(logging.WARNING if unexpected else logging.INFO, "%s", plan.describe())
    if plan.advice:
        log.info("%s", plan.advice)
    if (plan.streamed_layers or plan.packed) and plan.device != "cpu":
        log.info("%s", plan.reasons["weights"])
    return engine
