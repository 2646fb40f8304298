"""Each of the trunk's ops at a model's shape, with its torch equivalent and its amount of work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from flux2_te.model.forward import Ops, Quantized, Residual, attention_block, mlp_block
from flux2_te.model.rows import Rows, lay_out
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import DTYPES, Layer, Matrix
from flux2_te.text.local import LocalEmbedder

_GATES = {"silu": "SwiGLU", "gelu": "GeGLU", "gelu_tanh": "GeGLU", "relu": "ReGLU"}


def _plain(result: object) -> Tensor:
    if isinstance(result, tuple):
        codes, scales, *_ = result
        return codes.float() * scales[:, None]
    return cast(Tensor, result)


@dataclass(frozen=True)
class Case:
    """One op to time. `ours` and `theirs` take an input, which they may overwrite, and a layer."""

    name: str
    input: Tensor
    ours: Callable[[Tensor, Layer], object]
    theirs: Callable[[Tensor, Layer], object]
    flops: float = 0.0
    moved_bytes: float = 0.0
    values: Callable[[object], Tensor] = _plain  # what to compare


def make_cases(embedder: LocalEmbedder, layer: Layer, key_counts: Sequence[int]) -> list[Case]:
    engine = embedder.engine()
    config = engine.config
    device = engine.device
    spans = lay_out(list(map(embedder.spec.layout, key_counts)), [0] * len(key_counts))
    rows = Rows.on(device, spans)
    count = sum(span.rows for span in spans)
    keys = sum(key_counts)
    rotary = engine.rotaries[0]
    dtype = DTYPES[engine.plan.arithmetic]
    oracle = TorchOps(config)
    size = dtype.itemsize
    hidden = config.hidden
    ours = engine.ops.for_rows(count)
    generator = torch.Generator(device).manual_seed(0)

    def random(width: int) -> Tensor:
        return torch.randn(count, width, generator=generator, device=device, dtype=dtype)

    def stream() -> Tensor:
        return random(hidden).float() if layer.qkv.is_int8 else random(hidden)

    def op(name: str, input: Tensor, call: Callable[..., object], **work: Any) -> Case:
        return Case(name, input, partial(call, ours), partial(call, oracle), **work)

    def add(name: str, field: str) -> Case:
        h = random(getattr(layer, field).weight.shape[1])

        def call(ops: Any, total: Tensor, layer: Layer) -> Tensor:
            x = Residual(total)
            ops.add_product(x, h, getattr(layer, field))
            return ops.read(x, None)

        return op(name, stream(), call, flops=2 * h.numel() * hidden)

    def without_pad_keys(qkv: object) -> Tensor:
        kept = cast(Tensor, qkv[0] if isinstance(qkv, tuple) else qkv).clone()
        for start, all_rows, some, *_ in spans:
            kept[start + some : start + all_rows, config.q_width :] = 0
        return kept

    def block(name: str, run: Callable[..., None], flops: float, *matrices: Matrix) -> Case:
        def call(ops: Ops, total: Tensor, layer: Layer) -> Tensor:
            x = Residual(total)
            run(ops, x, layer)
            out = torch.empty_like(total)
            ops.tap(x, None, out)
            return out

        moved = sum(piece.nbytes for matrix in matrices for piece in matrix.pieces())
        return op(name, stream(), call, flops=flops, moved_bytes=moved)

    if ours is not engine.ops:  # those for few rows, and for a CPU, only run together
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
    return [
        op(
            "RMSNorm",
            stream(),
            lambda o, x, w: o.read(Residual(x), w.mlp_norm),
            moved_bytes=2 * count * hidden * size,
        ),
        op(
            "norm, QKV, K rotary",
            stream(),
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
            stream(),
            lambda o, x, w: o.gate(Residual(x), w),
            flops=4 * count * hidden * config.mlp_width,
            values=with_anchor,
        ),
        add("down matmul, add", "down"),
    ]
