"""Layers for a CPU, which stay in their files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from flux2_te.checkpoint.tensor_names import layer_of
from flux2_te.checkpoint.tensors import FileTensor, Stored, map_together
from flux2_te.model.weights import Layer, Stacked
from flux2_te.runtime.weights.loading import GAINS, MATRICES, Readable, fill_layer


@dataclass(frozen=True)
class CopiedLayers:
    """Layers that each pass widens or decodes, one at a time, into one buffer."""

    buffer: Layer
    tensors: Mapping[str, Readable]
    count: int

    def __iter__(self) -> Iterator[Layer]:
        return (fill_layer(self.buffer, self.tensors, index) for index in range(self.count))


class MappedLayers:
    """Layers that matmuls read from the files' own pages, where the types agree."""

    def __init__(self, example: Layer, tensors: Mapping[str, FileTensor], count: int) -> None:
        self._files = list({tensor.path: tensor for tensor in tensors.values()}.values())
        mapped = dict(zip(tensors, map_together(list(tensors.values())), strict=True))
        gains = [field for field in GAINS if getattr(example, field) is not None]

        def layer(index: int) -> Layer:
            def weight(name: str) -> Tensor:
                return mapped[f"layers.{index}.{name}.weight"]

            fields: dict = {f: weight(n) for f, n in GAINS.items() if f in gains}
            fields |= {f: Stacked.of(list(map(weight, names))) for f, names in MATRICES.items()}
            return replace(example, **fields)

        self._layers = list(map(layer, range(count)))

    @classmethod
    def of(cls, example: Layer, tensors: Mapping[str, Stored], count: int) -> "MappedLayers | None":
        kind, found = str(example.qkv.weight.dtype).removeprefix("torch."), {}
        for name, stored in tensors.items():
            if layer_of(name) is None:
                continue
            if not isinstance(stored, FileTensor) or name.endswith(".bias"):
                return None
            if stored.kind != kind or stored.start % example.qkv.weight.element_size():
                return None
            found[name] = stored
        return cls(example, found, count)

    def __iter__(self) -> Iterator[Layer]:
        for layer in self._layers:
            for tensor in self._files:
                tensor.check_mapping()
            yield layer
