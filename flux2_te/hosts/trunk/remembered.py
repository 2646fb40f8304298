"""Results that are kept in main memory, since a host asks for the same prompts again."""

from torch import Tensor

from flux2_te.planning.host import host_memory

MOST_BYTES = 2 * 2**30  # 270 of klein 4B's prompts
_SHARE = 8  # and at most one part in this many of the memory that is free


class Remembered:
    """Holds tensors up to a total size, and forgets the one that was used longest ago."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._room = min(most_bytes, host_memory()[0] // _SHARE)
        self._tensors: dict[bytes, Tensor] = {}
        self.size = 0

    def get(self, key: bytes) -> Tensor | None:
        if key in self._tensors:
            self._tensors[key] = self._tensors.pop(key)
        return self._tensors.get(key)

    def keep(self, key: bytes, tensor: Tensor) -> None:
        """Keeps a tensor under a key that is new."""
        self._tensors[key] = tensor
        self.size += tensor.nbytes
        while self.size > self._room:
            self.size -= self._tensors.pop(next(iter(self._tensors))).nbytes

    def clear(self) -> None:
        self._tensors, self.size = {}, 0
