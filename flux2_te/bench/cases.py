"""Each kernel at a model's shape, beside its torch equivalent, with the work that it must do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from flux2_te.model import torch_ops
from flux2_te.model.forward import Ops, Quantized, Residual, attention_block, mlp_block
from flux2_te.model.fp8 import quantize_rows
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows, lay_out
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import DTYPES, Layer, Matrix
from flux2_te.runtime.engine import Engine

if TYPE_CHECKING:
    from flux2_te.kernels.ops import TritonOps

_GATES = {"silu": "SwiGLU", "gelu": "GeGLU", "gelu_tanh": "GeGLU", "relu": "ReGLU"}


def _plain(result: object) -> Tensor:
    if isinstance(result, tuple):
        codes, scales, *_ = result
        return codes.float() * scales[:, None]
    return cast(Tensor, result)


@dataclass(frozen=True)
class Case:
    """`ours` and `theirs` take an input, which they may overwrite, and a layer."""

    name: str
    input: Tensor
    ours: Callable[[Tensor, Layer], object]
    theirs: Callable[[Tensor, Layer], object]
    flops: float = 0.0
    moved_bytes: float = 0.0
    values: Callable[[object], Tensor] = _plain  # what to compare


def make_cases(engine: Engine, layer: Layer, key_counts: Sequence[int]) -> list[Case]:
    config, device = engine.spec.config, engine.device
    spans = lay_out(list(map(engine.spec.layout, key_counts)), [0] * len(key_counts))
    rows, count, keys = Rows.on(device, spans), sum(span.rows for span in spans), sum(key_counts)
    rotary, dtype = engine.rotaries[0], DTYPES[engine.plan.arithmetic]
    oracle, size, hidden = TorchOps(config), dtype.itemsize, config.hidden
    ours = engine.ops.for_rows(count)
    generator = torch.Generator(device).manual_seed(0)

    def random(width: int) -> Tensor:
        return torch.randn(count, width, generator=generator, device=device, dtype=dtype)

    def op(name: str, input: Tensor, call: Callable[..., object], **work: Any) -> Case:
        return Case(name, input, partial(call, ours), partial(call, oracle), **work)

    def add(name: str, field: str) -> Case:
        h = random(getattr(layer, field).weight.shape[1])

        def call(ops: Any, total: Tensor, layer: Layer) -> Tensor:
            x = Residual(total)
            ops.add_product(x, h, getattr(layer, field))
            return ops.read(x, None)

        return op(name, random(hidden), call, flops=2 * h.numel() * hidden)

    def without_pad_keys(qkv: object) -> Tensor:
        kept = cast(Tensor, qkv[0] if isinstance(qkv, tuple) else qkv).clone()
        for start, all_rows, some, *_ in spans:
            kept[start + some : start + all_rows, config.q_width :] = 0
        return kept

    def block(name: str, run: Callable[..., None], flops: float, *matrices: Matrix) -> Case:
        def call(ops: Ops, total: Tensor, layer: Layer) -> Tensor:
            run(ops, x := Residual(total), layer)
            ops.tap(x, None, out := torch.empty_like(total))
            return out

        moved = sum(piece.nbytes for matrix in matrices for piece in matrix.pieces())
        return op(name, random(hidden), call, flops=flops, moved_bytes=moved)

    if ours is not engine.ops:  # those for few rows, and for AMX, only run together
        attend = partial(attention_block, rotary=rotary, rows=rows)
        flops = 4 * hidden * (count * config.q_width + keys * config.kv_width)
        mlp_flops = 6 * hidden * count * config.mlp_width
        return [
            block("attention block", attend, flops, layer.qkv, layer.attention_out),
            block("MLP block", mlp_block, mlp_flops, layer.gate_up, layer.down),
        ]

    def with_anchor(result: object) -> Tensor:
        if isinstance(result, Quantized) and result.shares is not None and layer.down.anchor:
            return _plain(result) + result.shares[:, None] * layer.down.anchor.row
        return _plain(result)

    qkv = random(config.q_width + 2 * config.kv_width)
    pairs = sum(k * (k + 1) // 2 + (n - k) * k for _, n, k, *_ in spans)
    cases = [
        op(
            "RMSNorm",
            random(hidden),
            lambda o, x, w: o.read(Residual(x), w.mlp_gain),
            moved_bytes=2 * count * hidden * size,
        ),
        op(
            "norm, QKV, K rotary",
            random(hidden),
            lambda o, x, w: o.qkv(Residual(x), w, rotary, rows),
            flops=2 * hidden * (count * config.q_width + keys * 2 * config.kv_width),
            values=without_pad_keys,
        ),
        op(
            "Q rotary, attention",
            qkv,
            lambda o, x, w: o.attend(x, w, rotary, rows),
            flops=4 * pairs * config.q_width,
            moved_bytes=2 * (count * config.q_width + keys * config.kv_width) * size,
        ),
        add("output matmul, add", "attention_out"),
        op(
            f"norm, gate/up, {_GATES[config.activation]}",
            random(hidden),
            lambda o, x, w: o.gate(Residual(x), w),
            flops=4 * count * hidden * config.mlp_width,
            values=with_anchor,
        ),
        add("down matmul, add", "down"),
    ]
    if engine.plan.backend == "triton":
        ops = cast("TritonOps", engine.ops)
        cases += _parts(ops, oracle, rotary, rows, qkv, random, layer.qkv.scales is not None)
    return cases


def _parts(
    ops: "TritonOps",
    oracle: TorchOps,
    rotary: Rotary,
    rows: Rows,
    qkv: Tensor,
    random: Callable[[int], Tensor],
    fp8: bool,
) -> list[Case]:
    """The small kernels that run inside the ops, alone."""
    from flux2_te.kernels.activation import gated_activation
    from flux2_te.kernels.norm import quantize
    from flux2_te.kernels.rotary import rotate_keys

    config, size = ops.config, qkv.element_size()

    def our_rotary(x: Tensor, layer: Layer) -> Tensor:
        rotate_keys(x, layer.k_gain, rotary, rows, config)
        return x

    def their_rotary(x: Tensor, layer: Layer) -> Tensor:
        oracle.rotate_keys(x, layer.k_gain, rotary, rows)
        return x

    keys, wide = sum(span.keys for span in rows.spans), len(qkv) * config.mlp_width
    cases = [
        Case("K norm, rotary", qkv, our_rotary, their_rotary, 0, 2 * keys * config.kv_width * size),
        Case(
            _GATES[config.activation],
            random(2 * config.mlp_width),
            lambda x, _: gated_activation(x, config.activation),
            lambda x, _: torch_ops.gated_activation(x, config.activation),
            moved_bytes=3 * wide * size,
        ),
    ]
    if fp8:
        cases.append(
            Case(
                "FP8 quantisation",
                random(config.mlp_width),
                lambda x, _: quantize(Residual(x), None, 0.0),
                lambda x, _: quantize_rows(x),
                moved_bytes=wide * (size + 1),
            )
        )
    return cases
