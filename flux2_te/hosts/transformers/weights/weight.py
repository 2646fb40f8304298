"""One weight as the program sees it: stored values, said to be on some device in some dtype."""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.checkpoint.tensors import Stored

_PLAIN_KINDS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


class Written(HostTensor):
    """Values that the program has written, in the place of a file's."""


class Owner(Protocol):
    """What the weights of one model share."""

    changes: int  # counts all that happens to them, so that a look at the model can be reused

    @property
    def is_limited(self) -> bool:
        """Whether the card may not hold the whole model."""

    def resident(self, weight: "Weight") -> Tensor | None:
        """Returns values that may stay where they are, or None if there is no room for them."""

    def make_room_for(self, weight: "Weight") -> None:
        """Hears that a copy of this weight is about to stay on its device."""

    def before_their_layers(self) -> None:
        """Hears that transformers' own first layer is about to run."""

    def before_change(self, weight: "Weight") -> None:
        """Hears that the model is about to lose this weight's stored values."""


class Weight:
    """Its stored values are never written. A write gives its tensors other values."""

    def __init__(
        self, stored: Stored, device: torch.device, dtype: torch.dtype, owner: Owner, name: str
    ) -> None:
        self.stored = stored
        self.device = device
        self.dtype = dtype
        self.owner = owner
        self.name = name  # within the text model, or empty for a weight outside it
        self.tensors = weakref.WeakValueDictionary[int, Any]()  # all that show it, by id
        self.kept: Tensor | None = None  # a copy that stays, where there is room
        self._copy: weakref.ref[Tensor] | None = None  # any copy that is still in use
        # The stored tensor is the values, if neither a move nor a cast lies between the two.
        self.mapped: Tensor | None = None
        if isinstance(stored, HostTensor) and (device.type, dtype) == ("cpu", stored.values.dtype):
            self.mapped = stored.values

    @property
    def size(self) -> int:
        return torch.Size(self.stored.shape).numel() * self.dtype.itemsize

    @property
    def is_rounded(self) -> bool:
        """Whether its dtype cannot hold the stored values."""
        stored = _PLAIN_KINDS.get(self.stored.kind, torch.float32)
        return torch.promote_types(stored, self.dtype) != self.dtype

    def moved(self, device: torch.device, dtype: torch.dtype) -> "Weight":
        return Weight(self.stored, device, dtype, self.owner, self.name)

    def placeholder(self) -> Tensor:
        """Returns what lies under a tensor that has no values yet. Only C++ code can see it."""
        if isinstance(self.stored, HostTensor):
            return self.stored.values
        return torch.full((), torch.nan, device="cpu").expand(self.stored.shape)

    def new_copy(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            values = torch.empty(self.stored.shape, dtype=self.dtype, device=device)
            self.stored.read_into(values)
        return values

    def existing_values(self) -> Tensor | None:
        if self.mapped is not None:
            return self.mapped
        return self._copy() if self._copy else None

    def values(self) -> Tensor:
        """Returns the values on its device. A copy lives only as long as it is used."""
        values = self.existing_values()
        if values is None:
            values = self.new_copy(self.device)
            self._copy = weakref.ref(values)
        return values

    def offloaded(self, values: Tensor) -> "Weight":
        """Returns the weight that has these values in place of ours, stored in main memory."""
        with torch.inference_mode(False):
            stored = Written(values.to("cpu", copy=True))
        other = Weight(stored, self.device, self.dtype, self.owner, self.name)
        other._copy = weakref.ref(values)
        return other

    def give_away_values(self) -> Tensor:
        """Returns values that may be written. This weight forgets them."""
        values = self.values() if self.mapped is None else self.new_copy(self.device)
        self.kept = None
        self._copy = None
        return values
