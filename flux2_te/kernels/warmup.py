"""Readies every kernel variant that a model can need, so that no later batch compiles one.

Triton keeps what it compiles on disk. The first run on a machine compiles the variants side by
side; later runs only load them.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from flux2_te.config.shapes import Config
from flux2_te.kernels.activation import blank_codes, gated_activation, scaled
from flux2_te.kernels.attention import LONG_ROWS
from flux2_te.kernels.card import Card, card_of
from flux2_te.kernels.fused_ops import FusedOps, Kernel
from flux2_te.kernels.hopper import matmul
from flux2_te.kernels.hopper.overlap import can_overlap
from flux2_te.kernels.hopper.thin_matmul import SIDE
from flux2_te.kernels.hopper.thin_ops import ThinOps
from flux2_te.kernels.launch import compiles_ahead
from flux2_te.kernels.ops import Bounded, TritonOps
from flux2_te.kernels.rotary import rotate_keys
from flux2_te.kernels.token_attention import token_attention
from flux2_te.model.anchors import with_blank_anchors
from flux2_te.model.forward import Quantized, Residual, Unscaled
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows, Span
from flux2_te.model.weights import Layer, Matrix

_readied: set[object] = set()


def _each_length(rows: Rows) -> list[Rows]:
    """Returns the rows as attention takes them for short prompts, and for long ones."""
    return [replace(rows, longest=longest) for longest in (2, LONG_ROWS)]


def every_launch(
    ops: TritonOps, rotary: Rotary, layer: Layer, result: torch.dtype
) -> list[Callable[[], object]]:
    """Calls that between them launch each variant, on one row whose values do not matter."""
    config = ops.config
    card = ops.card
    norm_weight = layer.mlp_norm
    rows = Rows.on(norm_weight.device, [Span(0, 1, 1)])
    layer = with_blank_anchors(layer, config)
    fp8 = layer.qkv.scales is not None
    activation = config.activation

    row = partial(norm_weight.new_empty, 1)

    def operand(matrix: Matrix) -> torch.Tensor | Quantized:
        width = matrix.weight.shape[1]
        return blank_codes(x, width, matrix.anchor) if fp8 else row(width)

    def product(matrix: Matrix) -> torch.Tensor | Unscaled:
        h = operand(matrix)
        values = row(len(matrix.weight))
        return Unscaled(values, h.scales, matrix, h.shares) if isinstance(h, Quantized) else values

    x = row(config.hidden)
    qkv = row(len(layer.qkv.weight))
    peaks = norm_weight.new_empty(1, 1, dtype=torch.float32) if fp8 else None
    calls: list[Callable[[], object]] = [
        partial(ops.read, Residual(x), norm_weight),
        partial(ops.tap, Residual(x), None, row(config.hidden)),
        partial(rotate_keys, qkv, layer.k_norm, rotary, rows, config, fp8),
        partial(ops.gather_rows, row(1, config.hidden, dtype=result), rows.table.new_zeros(1, 1)),
    ]
    projected = qkv if peaks is None else Bounded(qkv, peaks)
    calls += [partial(ops.attend, projected, layer, rotary, each) for each in _each_length(rows)]
    matrix = layer.qkv
    if matmul.suits(matrix, card):
        h = operand(matrix)
        calls.append(partial(matmul.qkv_matmul, h, matrix, qkv, config.q_width, rows, card))
    else:
        calls.append(partial(scaled, product(matrix)))
    matrix = layer.gate_up
    if matmul.suits(matrix, card):
        out = row(config.mlp_width)
        fused = partial(matmul.gated_matmul, operand(matrix), matrix, out, activation, card)
        calls += [partial(fused, {tile: range(1)}) for tile in (matmul.GATED_WIDE, matmul.NARROW)]
        calls.append(partial(ops.operand, Residual(out), None, layer.down))
    else:
        calls.append(partial(gated_activation, product(matrix), activation, layer.down.anchor))
    for matrix in (layer.attention_out, layer.down):
        if matmul.suits(matrix, card) and (fp8 or matrix.bias is not None):
            calls.append(partial(matmul.add_matmul, operand(matrix), matrix, x, card))
        pending = product(matrix)
        if isinstance(pending, Unscaled):
            calls.append(partial(ops.operand, Residual(x, pending), norm_weight, layer.qkv))
    pending = product(layer.down)
    if isinstance(pending, Unscaled):
        calls += [
            partial(ops.operand, Residual(x), norm_weight, layer.qkv),
            partial(ops.read, Residual(x, pending), norm_weight),
            partial(ops.read, Residual(x, pending), None),
            partial(ops.tap, Residual(x, pending), None, row(config.hidden)),
        ]
    return calls


def every_thin_launch(ops: ThinOps, rotary: Rotary, layer: Layer) -> list[Callable[[], object]]:
    config = ops.config
    norm_weight = layer.mlp_norm
    rows = Rows.on(norm_weight.device, [Span(0, 1, 1)])
    row = partial(norm_weight.new_empty, 1, config.hidden)

    def added(final_norm: torch.Tensor | None) -> None:
        x = Residual(row())
        ops.add_product(x, norm_weight.new_empty(SIDE, config.mlp_width), layer.down)
        ops.tap(x, final_norm, row())

    return [
        partial(ops.qkv, Residual(row()), layer, rotary, rows),
        partial(ops.attend, norm_weight.new_empty(1, len(layer.qkv.weight)), layer, rotary, rows),
        partial(ops.gate, Residual(row()), layer),
        partial(ops.tap, Residual(row()), None, row()),
        partial(added, norm_weight),
        partial(added, None),
    ]


def every_fused_launch(
    ops: FusedOps, rotary: Rotary, layer: Layer, result: torch.dtype
) -> list[Callable[[], object]]:
    config = ops.config
    norm_weight = layer.mlp_norm
    rows = Rows.on(norm_weight.device, [Span(0, 1, 1)])
    row = partial(norm_weight.new_empty, 1)
    x = Residual(row(config.hidden, dtype=torch.float32))
    qkv = row(len(layer.qkv.weight))
    calls: list[Callable[[], object]] = [
        partial(ops.read, x, norm_weight),
        partial(ops.tap, x, norm_weight, row(config.hidden, dtype=result)),
        partial(ops.tap, x, None, row(config.hidden, dtype=result)),
        partial(ops.gather_rows, row(1, config.hidden, dtype=result), rows.table.new_zeros(1, 1)),
    ]
    calls += [partial(ops.attend, qkv, layer, rotary, each) for each in _each_length(rows)]
    kernels = [Kernel.FEW, Kernel.SMALL, Kernel.LARGE]
    if ops.may_use_hopper(layer.qkv) and ops.may_use_hopper(layer.down):
        kernels.append(Kernel.HOPPER)
    if layer.kv_cache is not None:
        kernels.append(Kernel.MATVEC)
        attend = partial(token_attention, qkv, layer, rotary, rows, config, overlaps=ops.overlaps)
        calls += [partial(attend, parts) for parts in (1, 2)]
    for fixed in (replace(ops, forced=kernel) for kernel in kernels):
        calls += [
            partial(fixed.qkv, x, layer, rotary, replace(rows, longest=2)),
            partial(fixed.gate, x, layer),
            partial(fixed.add_product, x, row(config.q_width), layer.attention_out),
            partial(fixed.add_product, x, row(config.mlp_width), layer.down),
        ]
    return calls


def ops_and_launches(
    config: Config,
    rotary: Rotary,
    layer: Layer,
    card: Card,
    fewest_rows: int,
    result: torch.dtype,
    weights_stay: bool = True,
) -> tuple[TritonOps | FusedOps, list[Callable[[], object]]]:
    """Returns the ops for such a layer, and calls that launch each of their kernels' variants.

    A layer that is for writing text comes with a KV cache. Unless the `weights_stay`, they are
    copied or decoded during each pass.
    """
    if layer.qkv.is_int8 or layer.kv_cache is not None:
        writes_text = layer.kv_cache is not None  # a prompt's larger kernels gain nothing
        fused = FusedOps(config, card, overlaps=writes_text and weights_stay and can_overlap(card))
        return fused, every_fused_launch(fused, rotary, layer, result)
    ops = TritonOps(config, layer, card)
    calls = every_launch(ops, rotary, layer, result)
    thin = ops.for_rows(fewest_rows)
    return ops, calls + (
        every_thin_launch(thin, rotary, layer) if isinstance(thin, ThinOps) else []
    )


def choose_and_compile_ops(
    config: Config,
    rotary: Rotary,
    layer: Layer,
    fewest_rows: int,
    result: torch.dtype,
    weights_stay: bool,
    meanwhile: Callable[[], object],
) -> TritonOps | FusedOps:
    """Readies each kernel variant in threads. If there are any, this one runs `meanwhile`."""
    device = rotary.cos.device
    ops, calls = ops_and_launches(
        config, rotary, layer, card_of(device), fewest_rows, result, weights_stay
    )
    variants = (
        config,
        device,
        ops.card,
        layer.qkv.weight.dtype,
        result,
        weights_stay,
        len(calls),
        layer.kv_cache is None,
    )
    if device.type != "cuda" or variants in _readied:  # the interpreter compiles nothing
        return ops

    def launch(call: Callable[[], object]) -> None:
        with torch.cuda.device(device):
            torch.cuda.current_stream().synchronize()  # gives this thread the CUDA context
            call()

    torch.cuda.current_stream(device).synchronize()
    launch(calls[0])  # alone, since Triton sets itself up in its first launch
    with ThreadPoolExecutor(len(calls), initializer=partial(compiles_ahead.set, True)) as pool:
        runs = {pool.submit(launch, call): call for call in calls}
        x = layer.mlp_norm.new_empty(16, config.hidden)
        torch.mm(x, x.T)  # cuBLAS sets itself up
        meanwhile()
    for run, call in runs.items():
        # Some CPython 3.11 and 3.12 releases can fail to parse source in two threads at once.
        if isinstance(run.exception(), SystemError):
            launch(call)
        else:
            run.result()
    torch.cuda.synchronize(device)
    _readied.add(variants)
    return ops
