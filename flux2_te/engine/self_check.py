"""Holds the kernels against the torch ops, on each card and Triton that they have not run on."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from flux2_te import kernels
from flux2_te.config.workload import Workload
from flux2_te.engine.engine import Backend, Engine
from flux2_te.engine.fallback import TritonFailed, trying_triton
from flux2_te.engine.isolation import isolated
from flux2_te.model.anchors import with_blank_anchors
from flux2_te.model.forward import forward
from flux2_te.model.rotary import layer_tables
from flux2_te.model.rows import KEY_BLOCK, Rows, Span
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import KVCache, Layer
from flux2_te.planning.hardware import Gpu
from flux2_te.planning.machine import triton_release

# The largest relative error of what a layer adds to a row. A faulty kernel's is near 1.
_TOLERANCES = {"fp32": 1e-3, "bf16": 3e-2, "fp8": 0.2, "int8": 6e-2}
# Each count of rows takes other tiles, or other ops.
_FEW_ROWS = 8
_SOME_ROWS = 96
_MANY_ROWS = KEY_BLOCK + 8

Case = tuple[Backend, list[Span]]  # ops, and the spans that they take in turn


def is_proven(gpu: Gpu) -> bool:
    """Whether the project's own tests have passed on such a card with this Triton."""
    release = triton_release() or ""
    return gpu.capability == 90 and release.startswith("triton 3.6.")


def _as_for_a_large_batch(ops: Any) -> Backend:
    """With one multiprocessor, a few rows fill the card, and so take a large batch's kernels."""
    changed = copy(ops)
    vars(changed)["card"] = replace(ops.card, multiprocessors=1)
    return changed


def _generating_cases(ops: Backend) -> Iterator[Case]:
    """Yields a prompt and then one more token, for each kernel that generating can use."""
    large = _as_for_a_large_batch(ops)
    for some_ops, rows in ((ops, _FEW_ROWS), (ops, _SOME_ROWS), (large, _MANY_ROWS)):
        prompt = Span(start=0, rows=rows, keys=rows)
        next_token = Span(start=0, rows=1, keys=1, shared=rows)
        yield some_ops, [prompt, next_token]


def _encoding_cases(ops: Backend, fewest_rows: int) -> Iterator[Case]:
    """Yields a prompt that is half padding, for each kernel that encoding can use."""
    for rows in (_FEW_ROWS, _SOME_ROWS, _MANY_ROWS):
        if rows >= min(fewest_rows, _MANY_ROWS):
            yield ops, [Span(start=0, rows=rows, keys=rows // 2 + 1)]
    yield _as_for_a_large_batch(ops), [Span(start=0, rows=_MANY_ROWS, keys=_MANY_ROWS // 2)]


def _layer_updates(
    engine: Engine, ops: Backend, layer: Layer, spans: list[Span], has_kv_cache: bool
) -> Tensor:
    """Returns what one layer adds to seeded rows."""
    config = engine.config
    device = engine.device
    if has_kv_cache:
        kv_cache = layer.mlp_norm.new_zeros(_MANY_ROWS + 1, 2 * config.kv_width)
        layer = replace(layer, past=KVCache(kv_cache))
    rotaries = layer_tables(config, _MANY_ROWS + 1, device)
    updates = []
    for span in spans:
        generator = torch.Generator().manual_seed(span.rows)
        x = torch.randn(span.rows, config.hidden, generator=generator, device="cpu") / 50
        x = x.to(layer.mlp_norm)
        out = x.new_empty(span.rows, 1, config.hidden)
        forward(ops, x.clone(), [layer], rotaries, None, Rows.on(device, [span]), [1], out)
        # The rows are gathered in reverse, so that the kernel which gathers them is checked too.
        backwards = torch.arange(span.rows - 1, -1, -1, dtype=torch.int32, device=device)
        gathered, _ = ops.gather_rows(out, backwards[None])
        updates.append(gathered[0].float() - x.flip(0))
    return torch.cat(updates)


def kernels_disagree(engine: Engine, workload: Workload) -> bool:
    """Whether the kernels and the torch ops differ on one layer, with text rows and pad rows."""
    layer = next(iter(engine.weights.layers), None)
    if layer is None:
        return False
    layer = with_blank_anchors(layer, engine.config)
    if workload.generates:
        cases = _generating_cases(engine.generating_ops)
    else:
        cases = _encoding_cases(engine.ops, workload.fewest_rows)
    torch_ops = TorchOps(engine.config)
    with isolated(engine.device, engine.plan.arithmetic):
        for ops, spans in cases:
            ours = _layer_updates(engine, ops, layer, spans, workload.generates)
            expected = _layer_updates(engine, torch_ops, layer, spans, workload.generates)
            if ours.isnan().any() and not expected.isnan().any():
                return True
            errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
            if errors.max() > _TOLERANCES[engine.plan.precision]:
                return True
    return False


@cache
def _kernels_hash() -> str:
    sources = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _triton_cache_folder() -> Path:
    chosen = os.environ.get("TRITON_CACHE_DIR")
    if chosen:
        return Path(chosen)
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111
    return Path(home, ".triton", "cache")


class PassMarker:
    """An empty file among Triton's compiled kernels, which says that such an engine has passed."""

    _of_this_process: ClassVar[set[Path]] = set()  # it serves where no file can be written

    def __init__(self, engine: Engine, workload: Workload, gpu: Gpu) -> None:
        machine = gpu.name, gpu.capability, triton_release(), torch.__version__, _kernels_hash()
        has_few_rows = workload.fewest_rows <= KEY_BLOCK
        use = engine.config, engine.plan.precision, workload.generates, has_few_rows
        name = hashlib.sha256(repr((machine, use)).encode()).hexdigest()
        self._path = _triton_cache_folder() / "flux2-te" / name

    def exists(self) -> bool:
        return self._path in self._of_this_process or os.path.exists(self._path)  # noqa: PTH110

    def create(self) -> None:
        self._of_this_process.add(self._path)
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()


def check_on_this_card(engine: Engine, workload: Workload, gpu: Gpu | None) -> None:
    """Raises `TritonFailed` if the workload's kernels are wrong. A pass is noted for later runs."""
    if engine.plan.backend != "triton" or gpu is None or is_proven(gpu):
        return
    marker = PassMarker(engine, workload, gpu)
    if marker.exists():
        return
    with trying_triton():
        is_wrong = kernels_disagree(engine, workload)
    if is_wrong:
        raise TritonFailed(
            f"its {engine.plan.precision} kernels give wrong values on the {gpu.name} with "
            f"{triton_release()} and torch {torch.__version__}. Please report this line as "
            "an issue of flux2-te"
        )
    marker.create()
    torch.cuda.empty_cache()
