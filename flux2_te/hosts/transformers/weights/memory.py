"""What stays on the card for one model: our engine, or copies for transformers' own layers."""

import weakref

import torch
from torch import Tensor

from flux2_te.checkpoint.tensor_names import EMBEDDING, FINAL_NORM, layer_of
from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.run_settings import GpuMemory
from flux2_te.hosts.transformers.put_off import PutOffQuantizer
from flux2_te.hosts.transformers.weights.streamed_ops import LARGEST_PIECE_BYTES
from flux2_te.hosts.transformers.weights.weight import Weight, Written
from flux2_te.hosts.trunk.trunk import Trunk
from flux2_te.planning.machine import probe

_FOR_ACTIVATIONS = 2**30  # of a card that copies would otherwise fill
_FOR_STREAMING = 3 * 2**30  # beside a vision tower. The largest model's layers stream in 2.5 GB.


class ModelMemory:
    """The `Owner` of a model's weights."""

    def __init__(
        self, trunk: Trunk, gpu_memory: str | int, put_off: PutOffQuantizer, head: Stored | None
    ) -> None:
        self.trunk = trunk
        self.put_off = put_off
        self.changes = 0
        self.is_shrunk = False  # the program has asked for a quantiser or an offloader
        self._head = head
        self._is_auto = gpu_memory == "auto"
        self._asked = GpuMemory() if self._is_auto else GpuMemory.parse(gpu_memory, "gpu_memory")
        self._kept = weakref.WeakSet[Weight]()  # those with a copy, but for the small ones

    @property
    def has_cap(self) -> bool:
        return self._asked.is_limited

    @property
    def is_limited(self) -> bool:
        return self.is_shrunk or self.has_cap

    def for_engine(self, is_offloaded: bool) -> GpuMemory:
        """Returns what the engine may hold. An offloaded model leaves the card after each use."""
        if self._is_auto and (self.is_shrunk or is_offloaded):
            return GpuMemory(offloads=True)
        return self._asked

    def resident(self, weight: Weight) -> Tensor | None:
        values = weight.existing_values()
        if values is not None:
            return values
        if len(weight.stored.shape) > 1:
            shared = self.trunk.resident_matrix(weight.name)
            if (
                shared is not None
                and shared.device == weight.device
                and shared.dtype == weight.dtype
            ):
                return shared
            if not self._may_keep(weight):
                return None
            self._kept.add(weight)
        weight.kept = weight.values()
        return weight.kept

    def _is_too_large_to_keep(self, weight: Weight) -> bool:
        """Whether copies like it would take more than the program meant to keep.

        A vision tower takes far less than the quantised layers would have, and it runs for every
        prompt, even one whose result is remembered.
        """
        if not self.is_shrunk:
            return False
        may_be_head = weight.stored is self._head or isinstance(weight.stored, Written)
        return self.put_off.is_offloaded or bool(weight.name) or may_be_head

    def _may_keep(self, weight: Weight) -> bool:
        if self._is_too_large_to_keep(weight):
            return False
        if weight.device.type == "cpu":
            return True
        if self._asked.offloads:
            return False
        if self._asked.limit is not None:
            kept_bytes = sum(other.size for other in self._kept)
            is_too_much = kept_bytes + weight.size + 2 * LARGEST_PIECE_BYTES > self._asked.limit
            if is_too_much or self.trunk.session.is_on_device:
                return False
        self.make_room_for(weight)
        gpu = probe(str(weight.device)).gpu if weight.device.type == "cuda" else None
        spare = _FOR_STREAMING if self.is_shrunk else _FOR_ACTIVATIONS
        return gpu is None or gpu.free_bytes > weight.size + spare

    def make_room_for(self, weight: Weight) -> None:
        """Takes the engine off the card, if the card would hold this weight twice."""
        layer = layer_of(weight.name)
        if layer is not None and weight.device.type != "cpu" and layer < self.trunk.depth:
            self.trunk.session.offload()

    def make_room_for_engine(self, depth: int | None) -> None:
        """Drops the copies of what the engine is about to load, or all for None."""
        for weight in list(self._kept):
            layer = layer_of(weight.name)
            is_loaded = weight.name == EMBEDDING or (layer is not None and layer < (depth or 0))
            if depth is None or self.has_cap or is_loaded:
                weight.kept = None
                self._kept.remove(weight)

    def before_change(self, weight: Weight) -> None:
        self.changes += 1
        if weight.name not in ("", FINAL_NORM):
            self.trunk.unload()

    def before_their_layers(self) -> None:
        if self.put_off.is_due(may_stream=self.has_cap):
            self.quantize_after_all("the program trains it, or keeps using transformers' layers")

    def quantize_after_all(self, reason: str) -> None:
        if self.put_off.is_waiting:
            self.trunk.unload()
            self.put_off.run(reason)

    def shrink(self) -> None:
        self.is_shrunk = True
        self.make_room_for_engine(None)
        self.trunk.session.offload()

    def after_move(self, device: torch.device | None) -> None:
        self.make_room_for_engine(None)
        if device is None or device.type == "meta":
            self.trunk.unload()
        else:
            self.trunk.session.offload()
