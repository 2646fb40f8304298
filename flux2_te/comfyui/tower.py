"""A copy of ComfyUI's vision tower, which runs while the rest of its encoder stays off the card.

ComfyUI's ops copy each weight to the card for that one use, so nothing stays there afterwards.
The copy is made at load, before any node can patch the weights that all clones share.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.tensors import Stored
from flux2_te.comfyui.host import ComfyUI
from flux2_te.engine.weights.pinning import PinnedLayers
from flux2_te.errors import Flux2TEError, naming_read_errors


def _with_same_parameters(tower: nn.Module) -> nn.Module:
    return copy.deepcopy(tower, {id(parameter): parameter for parameter in tower.parameters()})


def _plain_shapes(tower: nn.Module) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields the weights and biases that ComfyUI has not quantised, or has not loaded at all."""
    for path, module in tower.named_modules():
        weight = getattr(module, "weight", None)
        if weight is None and hasattr(module, "out_features"):  # on Windows, until it is loaded
            yield f"{path}.weight", (module.out_features, module.in_features)
            if getattr(module, "comfy_need_lazy_init_bias", False):
                yield f"{path}.bias", (module.out_features,)
        elif type(weight) is nn.Parameter:
            for name, parameter in module.named_parameters(path, recurse=False):
                yield name, tuple(parameter.shape)


class _Blocks:
    """The tower's tensors as `PinnedLayers` takes them, with one block for each."""

    def __init__(self, tensors: list[Stored]) -> None:
        self._tensors = tensors

    def _dtype(self, index: int) -> torch.dtype:
        kind = self._tensors[index].kind
        return getattr(torch, kind) if kind in ("float16", "float32") else torch.bfloat16

    def size(self, index: int) -> int:
        return torch.Size(self._tensors[index].shape).numel() * self._dtype(index).itemsize

    def view(self, block: Tensor, index: int) -> Tensor:
        return block.view(self._dtype(index)).view(self._tensors[index].shape)

    def reads(self, block: Tensor, index: int) -> list[Callable[[], object]]:
        return [partial(self._tensors[index].read_into, self.view(block, index))]


def _pinned_if_allowed(tensors: list[Stored], device: torch.device) -> list[Tensor]:
    """Without pinning, the copies to the card make the tower take half as long again."""
    host = ComfyUI()
    blocks = _Blocks(tensors)
    indices = range(len(tensors))
    pinned = PinnedLayers(host.count_pinned)
    if device.type == "cuda" and sum(map(blocks.size, indices)) <= host.pinnable_bytes():
        pinned.pin(blocks, indices, device)
    if not pinned.blocks:
        return [tensor.read() for tensor in tensors]
    return [blocks.view(pinned.blocks[index], index) for index in indices]


class Tower:
    def __init__(self, theirs: nn.Module, checkpoint: Checkpoint) -> None:
        self._as_loaded = _with_same_parameters(theirs)
        self._checkpoint = checkpoint
        self._ready: nn.Module | None = None

    def _stored(self, name: str, shape: tuple[int, ...]) -> Stored:
        stored = self._checkpoint.outside_trunk(f"visual.{name}", shape)
        if stored is None:
            raise Flux2TEError(
                f"the prompt has an image, and {self._checkpoint.name} has no vision tower. Use "
                "the encoder's .safetensors file"
            )
        return stored

    def _read(self, device: torch.device) -> nn.Module:
        tower = _with_same_parameters(self._as_loaded)
        with naming_read_errors():
            stored = {name: self._stored(name, shape) for name, shape in _plain_shapes(tower)}
            tensors = _pinned_if_allowed(list(stored.values()), device)
        for name, tensor in zip(stored, tensors, strict=True):
            path, _, field = name.rpartition(".")
            setattr(tower.get_submodule(path), field, nn.Parameter(tensor, requires_grad=False))
        return tower

    def ready(self, device: torch.device) -> nn.Module:
        """Returns the module. Its weights are read for the first image."""
        if self._ready is None:
            self._ready = self._read(device)
        if device.type == "cuda":
            ComfyUI().make_room_to_work(device)
        return self._ready

    def unload(self) -> None:
        self._ready = None


def towers_of(encoder: nn.Module, checkpoint: Checkpoint) -> dict[str, Tower]:
    """Returns a tower for each module that has one as its `visual`, by that module's path."""
    return {
        path.removesuffix(".visual"): Tower(module, checkpoint)
        for path, module in encoder.named_modules()
        if path.endswith(".visual")
    }
