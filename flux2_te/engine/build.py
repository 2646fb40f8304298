"""Builds an engine from a plan, and readies its ops while the weights load."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.config.workload import Workload
from flux2_te.engine.engine import Backend, Engine
from flux2_te.engine.fallback import trying_triton
from flux2_te.engine.gpu_errors import LOADING_ADVICE, explaining_gpu_errors
from flux2_te.engine.prefixes import Prefixes
from flux2_te.engine.retained import Retained
from flux2_te.engine.self_check import check_on_this_card
from flux2_te.engine.weights.placement import loading_weights
from flux2_te.model.exact_ops import ExactOps
from flux2_te.model.forward import Residual, run_layer
from flux2_te.model.rows import Rows, Span
from flux2_te.model.weights import DTYPES, KVCache
from flux2_te.planning.hardware import Gpu
from flux2_te.planning.plan import Plan


def _load_torchs_kernels(engine: Engine) -> None:
    """Runs the prefix cache's ops once while the weights are read. CUDA loads each one lazily."""
    if engine.device.type != "cuda" or engine.prefixes.have_been_computed:
        return
    rotary = engine.rotaries[0]
    rows = Rows.on(engine.device, [Span(start=1, rows=3, keys=3)])
    x = Residual(rotary.cos.new_zeros(4, engine.config.hidden))
    run_layer(ExactOps(engine.config), x, engine.weights.example, rotary, rows)


def _triton_ops(engine: Engine, workload: Workload) -> Backend:
    """Compiles or loads every kernel that the workload can launch."""
    layer = engine.weights.example
    result = engine.plan.dtype
    if workload.generates:
        cache = layer.mlp_norm.new_empty(1, 2 * engine.config.kv_width)
        layer = replace(layer, past=KVCache(cache))
        result = engine.plan.arithmetic
    meanwhile = partial(_load_torchs_kernels, engine)
    with trying_triton():
        from flux2_te.kernels.warmup import choose_and_compile_ops

        rotary = engine.rotaries[0]
        rows = workload.fewest_rows
        return choose_and_compile_ops(
            engine.config, rotary, layer, rows, DTYPES[result], engine.plan.weights_stay, meanwhile
        )


def _ready_ops(engine: Engine, workload: Workload) -> None:
    if engine.plan.backend != "triton":
        _load_torchs_kernels(engine)
        engine.fewest_rows = 1
    elif workload.generates:
        engine.generating_ops = _triton_ops(engine, workload)
    else:
        engine.use_ops(_triton_ops(engine, workload), workload.fewest_rows)


@torch.inference_mode(False)  # the reader threads could not write to inference tensors
def build_engine(
    stored: TrunkWeights,
    plan: Plan,
    retained: Retained,
    gpu: Gpu | None,
    check_cancelled: Callable[[], None],
) -> Engine:
    """Raises `TritonFailed` if the plan's kernels cannot run, or give wrong values on `gpu`."""
    with explaining_gpu_errors(LOADING_ADVICE):
        with loading_weights(stored, plan, retained, check_cancelled) as weights:
            engine = Engine(plan, weights, Prefixes(plan, weights, retained.prefixes))
            _ready_ops(engine, plan.workload)
        check_on_this_card(engine, plan.workload, gpu)
    return engine


@torch.inference_mode(False)
def ready_to_encode(engine: Engine, workload: Workload, gpu: Gpu | None) -> None:
    """Readies the ops of an engine that was built for other work. It may raise `TritonFailed`."""
    with explaining_gpu_errors(LOADING_ADVICE):
        _ready_ops(engine, workload)
        check_on_this_card(engine, workload, gpu)
