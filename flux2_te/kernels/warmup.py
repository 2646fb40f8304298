"""Readies every kernel variant that a model can need, so that no later batch compiles one.

Triton keeps what it compiles on disk. The first run on a machine compiles the variants side by
side; later runs only load them.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from flux2_te.config.shapes import Config
from flux2_te.kernels import matmul
from flux2_te.kernels.activation import gated_activation, scaled
from flux2_te.kernels.attention import attention
from flux2_te.kernels.card import card_of
from flux2_te.kernels.ops import TritonOps
from flux2_te.kernels.rotary import rotate_keys
from flux2_te.kernels.thin_matmul import SIDE
from flux2_te.kernels.thin_ops import ThinOps
from flux2_te.model.forward import Residual, Unscaled
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows, Span
from flux2_te.model.weights import Layer

_readied: set[object] = set()


def every_launch(ops: TritonOps, rotary: Rotary, layer: Layer) -> list[Callable[[], object]]:
    """Calls that between them launch each variant, on one row whose values do not matter."""
    config, card, gain = ops.config, ops.card, layer.mlp_gain
    rows = Rows.on(gain.device, [Span(0, 1, 1)])
    fp8 = layer.qkv.scales is not None
    scales = gain.new_empty(1, dtype=torch.float32) if fp8 else None

    def row(width: int, like: torch.Tensor = gain) -> torch.Tensor:
        return like.new_empty(1, width)

    x, qkv = row(config.hidden), row(len(layer.qkv.weight))
    h = row(config.hidden, layer.qkv.weight)
    calls: list[Callable[[], object]] = [
        partial(ops.read, Residual(x), gain),
        partial(rotate_keys, qkv, layer.k_gain, rotary, rows, config, fp8),
    ]
    peaks = None if scales is None else scales[None]
    calls.append(partial(attention, qkv, layer.q_gain, rotary, rows, config, peaks=peaks))
    for matrix, gated in ((layer.qkv, False), (layer.gate_up, True)):
        if not matmul.suits(matrix, card):
            values = row(len(matrix.weight))
            product = values if scales is None else Unscaled(values, scales, matrix)
            gate = partial(gated_activation, product, config.activation)
            calls.append(gate if gated else partial(scaled, product))
        elif gated:
            out = row(config.mlp_width, h)
            fused = partial(matmul.gated_matmul, h, scales, matrix, out, config.activation, card)
            calls += [
                partial(fused, {tile: range(1)}) for tile in (matmul.GATED_WIDE, matmul.NARROW)
            ]
        else:
            q_width = config.q_width
            calls.append(partial(matmul.qkv_matmul, h, scales, matrix, qkv, q_width, rows, card))
    for matrix in (layer.attention_out, layer.down):
        width = matrix.weight.shape[1]
        if matmul.suits(matrix, card) and (fp8 or matrix.bias is not None):
            codes = row(width, matrix.weight)
            calls.append(partial(matmul.add_matmul, codes, scales, matrix, x, card))
        if scales is not None:
            pending = Unscaled(row(config.hidden), scales, matrix)
            calls += [
                partial(ops.operand, Residual(x), gain, matrix),
                partial(ops.operand, Residual(x, pending), gain, matrix),
                partial(ops.read, Residual(x, pending), gain),
                partial(ops.read, Residual(x, pending), None),
            ]
    return calls


def every_thin_launch(ops: ThinOps, rotary: Rotary, layer: Layer) -> list[Callable[[], object]]:
    config, gain = ops.config, layer.mlp_gain
    rows = Rows.on(gain.device, [Span(0, 1, 1)])

    def row(width: int = config.hidden) -> torch.Tensor:
        return gain.new_empty(1, width)

    def added(final_gain: torch.Tensor | None) -> None:
        ops.add_product(x := Residual(row()), gain.new_empty(SIDE, config.mlp_width), layer.down)
        ops.tap(x, final_gain, row())

    return [
        partial(ops.qkv, Residual(row()), layer, rotary, rows),
        partial(ops.attend, row(len(layer.qkv.weight)), layer, rotary, rows),
        partial(ops.gate, Residual(row()), layer),
        partial(added, gain),
        partial(added, None),
    ]


def ready_ops(config: Config, rotary: Rotary, layer: Layer, fewest_rows: int) -> TritonOps:
    device = rotary.cos.device
    ops = TritonOps(config, layer, card_of(device))
    thin = ops.for_rows(fewest_rows)
    variants = (config, device, ops.card, layer.qkv.weight.dtype, thin is ops)
    if device.type != "cuda" or variants in _readied:  # the interpreter compiles nothing
        return ops

    def launch(call: Callable[[], object]) -> None:
        with torch.cuda.device(device):
            torch.cuda.current_stream().synchronize()  # gives this thread the CUDA context
            call()

    calls = every_launch(ops, rotary, layer)
    calls += every_thin_launch(thin, rotary, layer) if isinstance(thin, ThinOps) else []
    torch.cuda.current_stream(device).synchronize()
    launch(calls[0])  # alone, since Triton sets itself up in its first launch
    with ThreadPoolExecutor(len(calls)) as pool:
        runs = {pool.submit(launch, call): call for call in calls}
        x = layer.mlp_gain.new_empty(16, config.hidden)
        torch.mm(x, x.T)  # cuBLAS sets itself up meanwhile
    for run, call in runs.items():
        # Some CPython 3.11 and 3.12 releases can fail to parse source in two threads at once.
        if isinstance(run.exception(), SystemError):
            launch(call)
        else:
            run.result()
    torch.cuda.synchronize(device)
    _readied.add(variants)
    return ops
