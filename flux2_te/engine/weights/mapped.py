"""Layers for a CPU, which stay in their files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.checkpoint.quant.comfy_int8 import Int8, runs_as_stored
from flux2_te.checkpoint.tensor_names import MATRICES, NORMS, layer_of
from flux2_te.checkpoint.tensors import FileTensor, Readable, Stored, map_together
from flux2_te.engine.weights.loading import fill_layer
from flux2_te.model.weights import Layer, Matrix, Stacked


@dataclass(frozen=True)
class CopiedLayers:
    """Layers that each pass widens or decodes, one at a time, into one buffer."""

    buffer: Layer
    tensors: Mapping[str, Readable]
    count: int

    def __iter__(self) -> Iterator[Layer]:
        return (fill_layer(self.buffer, self.tensors, index) for index in range(self.count))


def _scales(stored: Int8) -> Tensor:
    return stored.parts[1].read().float().flatten().expand(stored.shape[0])


class MappedLayers:
    """Layers that matmuls read from the files' own pages, where the types agree."""

    def __init__(
        self,
        example: Layer,
        tensors: Mapping[str, Stored],
        matrices: Mapping[str, FileTensor | HostTensor],
    ) -> None:
        in_files = {name: t for name, t in matrices.items() if isinstance(t, FileTensor)}
        loaded = {name: t for name, t in matrices.items() if isinstance(t, HostTensor)}
        mapped = dict(zip(in_files, map_together(list(in_files.values())), strict=True))
        mapped |= {name: tensor.values for name, tensor in loaded.items()}
        one_for_each_file = {tensor.path: tensor for tensor in in_files.values()}.values()
        self._checks = {tensor.check_mapping for tensor in one_for_each_file}
        self._checks |= {tensor.check_mapping for tensor in loaded.values()}

        def matrix(names: list[str]) -> Matrix:
            scales = [_scales(t) for name in names if runs_as_stored(t := tensors[name])]
            return Stacked.of([mapped[n] for n in names], torch.cat(scales) if scales else None)

        def layer(index: int) -> Layer:
            fields: dict = {
                field: matrix([f"layers.{index}.{name}.weight" for name in names])
                for field, names in MATRICES.items()
            }
            for field, name in NORMS.items():
                stored = tensors.get(f"layers.{index}.{name}.weight")
                if stored:
                    fields[field] = stored.read().to(example.mlp_norm.dtype, copy=True)
            return replace(example, **fields)

        self._layers = list(map(layer, range(len(set(map(layer_of, matrices))))))

    @classmethod
    def of(cls, example: Layer, tensors: Mapping[str, Stored]) -> "MappedLayers | None":
        weight = example.qkv.weight
        matrices = {}
        for name, stored in tensors.items():
            if name.endswith(".bias"):
                return None
            if layer_of(name) is None or len(stored.shape) == 1:
                continue
            values = stored.parts[0] if runs_as_stored(stored) else stored
            if not isinstance(values, FileTensor | HostTensor):
                return None
            if isinstance(values, FileTensor) and values.start % weight.element_size():
                return None
            if getattr(torch, values.kind) != weight.dtype:
                return None
            matrices[name] = values
        return cls(example, tensors, matrices)

    def __iter__(self) -> Iterator[Layer]:
        for layer in self._layers:
            for check_mapping in self._checks:
                check_mapping()
            yield layer
