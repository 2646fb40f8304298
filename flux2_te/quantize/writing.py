"""Writes ComfyUI's `int8_tensorwise` with `convrot`, a few rows at a time."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import torch
from torch import Tensor

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.tensor_names import EMBEDDING, layer_of
from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.shapes import rotation_group
from flux2_te.engine.weights.balancing import Balanced, Factors, balances
from flux2_te.errors import Flux2TEError
from flux2_te.model.int8 import quantize_rows

# In the file's order: wide types first and odd sizes last, so that every tensor is aligned.
_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int8: "I8", torch.uint8: "U8"}
Entry = tuple[torch.dtype, tuple[int, ...]]


def _marker(width: int) -> bytes:
    marker: dict[str, object] = {"format": "int8_tensorwise"}
    group = rotation_group(width)
    if group > 1:
        marker |= {"convrot": True, "convrot_groupsize": group}
    return json.dumps(marker).encode()


def _bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _pieces(stored: Stored) -> Iterator[Tensor]:
    """Yields a tensor, and a matrix a few rows at a time, since the embedding table is large."""
    if len(stored.shape) != 2:
        yield stored.read()
        return
    count, width = stored.shape
    step = max(2**22 // width, 1)
    for first in range(0, count, step):
        table = stored.table()
        rows = list(range(first, min(first + step, count)))
        chunk = torch.empty(len(rows), width, dtype=table.dtype, device="cpu")
        table.take(rows, chunk)
        yield chunk


class Int8File:
    """The file for a model. `others` are its tensors beside the trunk, by their names there."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Mapping[str, Stored],
        others: Mapping[str, Stored],
        tekken: bytes,
        metadata: Mapping[str, str],
    ) -> None:
        self._checkpoint = checkpoint
        self._tensors = tensors
        self._tekken = tekken
        outside = {f"model.{name}": t for name, t in tensors.items() if layer_of(name) is None}
        self._copied = {**outside, **others}
        entries: dict[str, Entry] = {n: (torch.bfloat16, t.shape) for n, t in self._copied.items()}
        for name, stored in tensors.items():
            if layer_of(name) is not None and len(stored.shape) == 1:
                entries[f"model.{name}"] = torch.bfloat16, stored.shape
            elif layer_of(name) is not None:
                count, width = stored.shape
                layer = f"model.{name.removesuffix('.weight')}"
                entries[f"{layer}.weight"] = torch.int8, stored.shape
                entries[f"{layer}.weight_scale"] = torch.float32, (count, 1)
                entries[f"{layer}.comfy_quant"] = torch.uint8, (len(_marker(width)),)
        if tekken:
            entries["tekken_model"] = torch.uint8, (len(tekken),)
        self._entries = entries
        self._header, self._starts, self.size = self._lay_out(metadata)

    def _lay_out(self, metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int], int]:
        header: dict[str, object] = {"__metadata__": metadata}
        starts = {}
        end = 0
        in_order = sorted(self._entries.items(), key=lambda item: list(_NAMES).index(item[1][0]))
        for name, (dtype, shape) in in_order:
            starts[name] = end
            end = end + math.prod(shape) * dtype.itemsize
            place = [starts[name], end]
            header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": place}
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % 512)
        return len(text).to_bytes(8, "little") + text, starts, 8 + len(text) + end

    def write(self, file: BinaryIO, layer_done: Callable[[], object]) -> None:
        places = {name: len(self._header) + start for name, start in self._starts.items()}

        def append(name: str, values: Tensor) -> None:
            values = values.to(self._entries[name][0]).contiguous()
            if values.is_floating_point() and not values.isfinite().all():
                raise Flux2TEError(f"{self._checkpoint.name} holds NaN or infinity, at {name}")
            file.seek(places[name])
            places[name] += file.write(values.view(-1).view(torch.uint8).numpy().data)

        file.write(self._header)
        for name, stored in self._copied.items():
            for piece in _pieces(stored):
                append(name, piece)
        tensors = self._tensors
        config = self._checkpoint.config
        cpu = torch.device("cpu")
        for balance in balances(tensors[EMBEDDING].table(), tensors, config, config.depth, cpu):
            for short_name, new in balance.items():
                name = f"model.{short_name}"
                if not isinstance(new, Factors):
                    append(name, new)
                    continue
                for _, chunk in Balanced(tensors[short_name], new).chunks(cpu):
                    codes, scales = quantize_rows(chunk)
                    append(name, codes)
                    append(f"{name}_scale", scales)
                marker = _bytes(_marker(len(new.columns)))
                append(f"{name.removesuffix('.weight')}.comfy_quant", marker)
            layer_done()
        if self._tekken:
            append("tekken_model", _bytes(self._tekken))
