"""bitsandbytes' 4-bit matrices, NF4 and FP4, with or without quantised scales."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from flux2_te.checkpoint.quant.base import (
    Format,
    Rows,
    Tensors,
    nibble_values,
    row_numbers,
    scale_into,
)
from flux2_te.checkpoint.tensor_names import Shape
from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.errors import Flux2TEError

if TYPE_CHECKING:
    from torch import Tensor

_STATES = {kind: f".quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")}


@dataclass(frozen=True)
class FourBit(Format):
    """W = table[code] * scale. A scale serves a run of the flat matrix, which may cross rows."""

    run: int = 0
    nested_run: int = 0  # scales are then codes too: table[code] * its run's scale + offset
    offset: float = 0
    title = "bitsandbytes in 4 bits"

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        kind = _kind(tensors, name)
        if kind:
            return _four_bit(name, kind, shape, tensors.get)
        if tensors.has(f"{name}.absmax"):
            raise tensors.refusal(name, "bitsandbytes with no quant_state")
        return None

    @staticmethod
    def is_configured(config: dict[str, Any]) -> bool:
        is_own = config.get("quant_method") in ("bitsandbytes", None)
        return is_own and bool(config.get("load_in_4bit"))

    @staticmethod
    def hidden_rows(tensors: Tensors, name: str) -> int | None:
        kind = _kind(tensors, name)
        return _read_state(name, tensors.get(name + _STATES[kind]))["shape"][0] if kind else None

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        import torch

        packed, _, table, scales, *nested = parts
        width = self.shape[1]
        step = math.gcd(width, self.run)
        columns = torch.arange(0, width, step, device=scales.device)
        runs = (row_numbers(rows, scales)[:, None] * width + columns) // self.run
        scales = scales[runs]
        if nested:
            scales = nested[0][scales.int()] * nested[1][runs // self.nested_run] + self.offset
        pairs = torch.cartesian_prod(table, table).to(out.device)  # the high four bits come first
        values = nibble_values(pairs, packed[rows].to(out.device))
        scale_into(out, values.unflatten(1, (-1, step)), scales[..., None])


def _kind(tensors: Tensors, name: str) -> str | None:
    return next((kind for kind, ending in _STATES.items() if tensors.has(name + ending)), None)


def _read_state(name: str, tensor: FileTensor) -> dict[str, Any]:
    try:
        state = json.loads(tensor.raw())
        sizes = (*state["shape"], state["blocksize"], state.get("nested_blocksize", 1))
        if len(sizes) != 4 or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"its sizes are {sizes}")
        nested = "nested_blocksize" in state
        return state | {"nested_offset": float(state["nested_offset"]) if nested else 0.0}
    except (ValueError, KeyError, TypeError) as error:
        raise Flux2TEError(f"{tensor.path}: {name}'s quant_state is damaged ({error!r})") from None


def _four_bit(name: str, kind: str, shape: Shape, get: Callable[[str], FileTensor]) -> FourBit:
    def part(ending: str, length: int, dtype: str = "F32") -> FileTensor:
        tensor = get(name + ending)
        tensor.check(name + ending, (length,), [dtype])
        tensor.refuse_zeros(name + ending)
        return tensor

    described = get(name + _STATES[kind])
    state = _read_state(name, described)
    if tuple(state["shape"]) != shape or shape[1] % 2:
        raise Flux2TEError(
            f"{described.path}: the tensor {name} has shape {state['shape']}, "
            f"and the config needs {list(shape)}, of even width"
        )
    # The bytes are stored as one column, of whichever type suited the trainer's sharding.
    codes = replace(get(name), dtype="U8", shape=(shape[0], shape[1] // 2))
    codes.check(name, codes.shape, ["U8"])
    run = state["blocksize"]
    nested_run = state.get("nested_blocksize", 0)
    runs = -(-math.prod(shape) // run)
    parts = [codes, replace(described, dtype="U8", shape=(described.size,)), part(".quant_map", 16)]
    parts.append(part(".absmax", runs, "U8" if nested_run else "F32"))
    if nested_run:
        parts += [part(".nested_quant_map", 256), part(".nested_absmax", -(-runs // nested_run))]
    return FourBit(kind, shape, tuple(parts), 0, run, nested_run, state["nested_offset"])
