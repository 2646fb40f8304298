"""Holds the kernels against the torch ops, on each card and Triton that they have not run on."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flux2_te import kernels
from flux2_te.model.forward import forward
from flux2_te.model.rotary import layer_tables
from flux2_te.model.rows import KEY_BLOCK, Rows, Span
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import Layer, Prefix
from flux2_te.planning.machine import triton_release
from flux2_te.planning.plan import Gpu
from flux2_te.runtime.engine import Backend, Engine
from flux2_te.runtime.isolation import isolated

# Of a row's change. A fault is of its full size.
_WORST = {"fp32": 1e-3, "bf16": 3e-2, "fp8": 0.2, "int8": 6e-2}
_ROWS = (8, 96, KEY_BLOCK + 8)  # each takes other tiles, or other ops


def is_proven(gpu: Gpu) -> bool:
    """Whether the project's own tests have passed on such a card with this Triton."""
    return gpu.capability == 90 and (triton_release() or "").startswith("triton 3.6.")


def _cases(engine: Engine) -> Iterator[tuple[Backend, list[Span]]]:
    """Yields ops and the spans that they take in turn, for each kernel that the engine can use."""
    fewest = min(1 + engine.spec.layout(1).pads, max(_ROWS))
    # With one multiprocessor, a few rows take the kernels of a large batch.
    ops: Any = engine.ops
    vars(crowded := copy(ops))["card"] = replace(ops.card, multiprocessors=1)
    if engine.spec.head is not None:  # a prompt, and then one more token
        for each, count in ((ops, _ROWS[1]), (crowded, _ROWS[2])):
            yield each, [Span(0, count, count), Span(0, 1, 1, count)]
        return
    yield from ((ops, [Span(0, count, count // 2 + 1)]) for count in _ROWS if count >= fewest)
    yield crowded, [Span(0, max(_ROWS), max(_ROWS) // 2)]


def _changes(engine: Engine, ops: Backend, layer: Layer, spans: list[Span]) -> Tensor:
    """Returns what one layer adds to seeded rows."""
    config, device, gain = engine.spec.config, engine.device, layer.mlp_gain
    if engine.spec.head is not None:
        cache = gain.new_zeros(1, max(_ROWS) + 1, 2 * config.kv_width)
        layer = replace(layer, prefix=Prefix(cache, None))
    rotaries, changes = layer_tables(config, max(_ROWS) + 1, device), []
    for span in spans:
        seeded = torch.Generator().manual_seed(span.rows)
        x = (torch.randn(span.rows, config.hidden, generator=seeded, device="cpu") / 50).to(gain)
        out = x.new_empty(span.rows, 1, config.hidden)
        forward(ops, x.clone(), [layer], rotaries, None, Rows.on(device, [span]), [1], out)
        backwards = torch.arange(span.rows - 1, -1, -1, dtype=torch.int32, device=device)
        changes.append(ops.land(out, backwards[None])[0][0].float() - x.flip(0))
    return torch.cat(changes)


def kernels_disagree(engine: Engine) -> bool:
    """Whether the kernels and the torch ops differ on one layer, with text rows and pad rows."""
    if (layer := next(engine.layers(), None)) is None:
        return False
    with isolated(engine.device, engine.plan.arithmetic):
        for ops, spans in _cases(engine):
            oracle = TorchOps(engine.spec.config)
            ours, truth = (_changes(engine, each, layer, spans) for each in (ops, oracle))
            errors = (ours - truth).norm(dim=1) / truth.norm(dim=1)
            has_new_nan = ours.isnan().any() > truth.isnan().any()
            if has_new_nan or errors.max() > _WORST[engine.plan.precision]:
                return True
    return False


@cache
def _kernels_hash() -> str:
    sources = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class Pass:
    """The note that such an engine has passed. It lies among Triton's compiled kernels."""

    _of_this_process: set[Path] = set()  # noqa: RUF012 (it serves where no note can be written)

    def __init__(self, engine: Engine, gpu: Gpu) -> None:
        spec, few_rows = engine.spec, 1 + engine.spec.layout(1).pads <= KEY_BLOCK
        machine = gpu.name, gpu.capability, triton_release(), torch.__version__, _kernels_hash()
        use = spec.config, engine.plan.precision, spec.head is None, few_rows
        home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111
        folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
        self._path = folder / "flux2-te" / hashlib.sha256(repr((machine, use)).encode()).hexdigest()

    def is_noted(self) -> bool:
        return self._path in self._of_this_process or os.path.exists(self._path)  # noqa: PTH110

    def note(self) -> None:
        self._of_this_process.add(self._path)
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
