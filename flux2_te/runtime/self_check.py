"""Holds the kernels against the torch ops, where Triton is older than any that they ran on."""

import torch

from flux2_te.model.forward import forward
from flux2_te.model.rows import Rows, Span
from flux2_te.model.torch_ops import TorchOps
from flux2_te.runtime.engine import Engine
from flux2_te.runtime.isolation import isolated

_WORST = {
    "fp32": 1e-3,
    "bf16": 3e-2,
    "fp8": 0.2,
    "int8": 6e-2,
}  # of a row's change; a fault is of its full size


def kernels_disagree(engine: Engine) -> bool:
    """Whether the kernels and the torch ops differ on one layer, with text rows and pad rows."""
    config, device, count = engine.spec.config, engine.device, min(engine.spec.tokenize.limit, 96)
    if (layer := next(engine.layers(), None)) is None:
        return False
    x = torch.randn(count, config.hidden, generator=torch.Generator().manual_seed(0), device="cpu")
    x, changes = (x / 50).to(layer.mlp_gain), []
    rows = Rows.on(device, [Span(0, count, count // 2 + 1)])
    backwards = torch.arange(count - 1, -1, -1, dtype=torch.int32, device=device)[None]
    with isolated(device, engine.plan.arithmetic):
        for ops in (engine.ops, TorchOps(config)):
            out = x.new_empty(count, 1, config.hidden, dtype=torch.float32)
            forward(ops, x.clone(), [layer], engine.rotaries, None, rows, [1], out)
            changes.append(ops.land(out, backwards)[0][0] - x.flip(0))
    errors = (changes[0] - changes[1]).norm(dim=1) / changes[1].norm(dim=1)
    has_new_nan = changes[0].isnan().any() > changes[1].isnan().any()
    return bool(has_new_nan or errors.max() > _WORST[engine.plan.precision])
