"""For cards without bf16 arithmetic: layers stay in their files' 16 bits, and compute in fp32."""

from collections.abc import Callable, Mapping

from torch import Tensor

from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.shapes import Config
from flux2_te.model.weights import Layer
from flux2_te.runtime.weights.loading import GAINS, MATRICES, Plain


def _tensors_of(layer: Layer) -> list[Tensor]:
    matrices = [getattr(layer, field) for field in MATRICES]
    found = [getattr(layer, field) for field in GAINS]
    found += [tensor for matrix in matrices for tensor in (matrix.weight, matrix.bias)]
    return [tensor for tensor in found if tensor is not None]


class Widened:
    """A form of layer, which is widened into `scratch` for each use. That changes no value."""

    def __init__(
        self, config: Config, tensors: Mapping[str, Stored], stored_as: str, scratch: Layer
    ) -> None:
        self._narrow, self._scratch = Plain(config, stored_as, tensors), scratch

    def size(self, index: int) -> int:
        return self._narrow.size(index)

    def reads(self, block: Tensor, index: int) -> list[Callable[[], object]]:
        return self._narrow.reads(block, index)

    def layer(self, block: Tensor, index: int) -> Layer:
        narrow = _tensors_of(self._narrow.layer(block, index))
        for target, source in zip(_tensors_of(self._scratch), narrow, strict=True):
            target.copy_(source)
        return self._scratch
