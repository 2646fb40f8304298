"""What a session keeps when it drops an engine, so that the next one loads sooner."""

from dataclasses import dataclass, field

from flux2_te.engine.weights.balancing import Balance
from flux2_te.engine.weights.pinning import PinnedLayers
from flux2_te.model.prefix import PrefixCache
from flux2_te.model.weights import Layer


@dataclass
class Retained:
    """It is good for one model, device and precision."""

    pinned: PinnedLayers = field(default_factory=PinnedLayers)
    prefixes: dict[object, PrefixCache] = field(default_factory=dict)  # in main memory
    balances: list[Balance] = field(default_factory=list)  # for INT8, of the first layers
    layers: list[Layer] = field(default_factory=list)  # on the device, while an engine grows

    @property
    def device_bytes(self) -> int:
        return sum(layer.storage.nbytes for layer in self.layers)
