"""Layers for a CPU, which stay in their files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.checkpoint.mapping import matrices_in_place
from flux2_te.checkpoint.quant.comfy_int8 import Int8, runs_as_stored
from flux2_te.checkpoint.tensor_names import MATRICES, NORMS, layer_of
from flux2_te.checkpoint.tensors import FileTensor, Readable, Stored, map_together
from flux2_te.engine.weights.loading import fill_layer
from flux2_te.model.weights import Layer, Matrix, Stacked


@dataclass(frozen=True)
class CopiedLayers:
    """The first layers are kept. Each pass decodes the others, one at a time, into one buffer."""

    kept: list[Layer]
    buffer: Layer
    tensors: Mapping[str, Readable]
    count: int

    def __iter__(self) -> Iterator[Layer]:
        yield from self.kept
        for index in range(len(self.kept), self.count):
            yield fill_layer(self.buffer, self.tensors, index)


def _scales(stored: Int8) -> Tensor:
    return stored.parts[1].read().float().flatten().expand(stored.shape[0])


def _joined(vectors: list[Tensor]) -> Tensor | None:
    return torch.cat(vectors) if vectors else None


class MappedLayers:
    """Layers that matmuls read from the files' own pages, in the type that they have there."""

    def __init__(self, example: Layer, tensors: Mapping[str, Stored]) -> None:
        matrices = matrices_in_place(tensors)
        in_files = {name: t for name, t in matrices.items() if isinstance(t, FileTensor)}
        loaded = {name: t for name, t in matrices.items() if isinstance(t, HostTensor)}
        mapped = dict(zip(in_files, map_together(list(in_files.values())), strict=True))
        mapped |= {name: tensor.values for name, tensor in loaded.items()}
        one_for_each_file = {tensor.path: tensor for tensor in in_files.values()}.values()
        self._checks = {tensor.check_mapping for tensor in one_for_each_file}
        self._checks |= {tensor.check_mapping for tensor in loaded.values()}

        def vector(name: str) -> Tensor:
            return tensors[name].read().to(example.mlp_norm.dtype, copy=True)

        def matrix(projections: list[str]) -> Matrix:
            weights = [f"{name}.weight" for name in projections]
            biases = [vector(f"{name}.bias") for name in projections if f"{name}.bias" in tensors]
            stored = [tensors[name] for name in weights]
            scales = [_scales(each) for each in stored if runs_as_stored(each)]
            return Stacked.of([mapped[name] for name in weights], _joined(biases), _joined(scales))

        def layer(index: int) -> Layer:
            fields: dict = {
                field: matrix([f"layers.{index}.{name}" for name in names])
                for field, names in MATRICES.items()
            }
            for field, name in NORMS.items():
                if f"layers.{index}.{name}.weight" in tensors:
                    fields[field] = vector(f"layers.{index}.{name}.weight")
            return replace(example, **fields)

        self._layers = list(map(layer, range(len(set(map(layer_of, matrices))))))

    def __iter__(self) -> Iterator[Layer]:
        for layer in self._layers:
            for check_mapping in self._checks:
                check_mapping()
            yield layer
