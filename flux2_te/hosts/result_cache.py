"""Results that are kept in main memory, since a host asks for the same prompts again.

A trainer goes through its captions in shuffled epochs. If they do not all fit, dropping the oldest
result drops most of them just before they are needed, and it is best to keep a fixed part. So a
full store keeps what it has. Between two uses of one caption, epochs bring any other caption at
most twice. A prompt that comes three times while a result lies unused is therefore more useful
than that result, and takes its place.
"""

import itertools
from collections.abc import Hashable

import torch
from torch import Tensor

from flux2_te.planning.host import host_memory

FOR_ONE_PERSON = 2**27  # bytes, where prompts are typed one at a time: 17 of klein 4B's
_DEFAULT_BYTES = 2 * 2**30  # 270 of klein 4B's prompts
_SHARE = 8  # and by default at most one part in this many of the memory that is free
_MOST_REQUESTS_NOTED = 2**14


class ResultCache:
    """Holds tensors up to a total size. The latest one always gets a place, if it fits at all."""

    def __init__(self, most_bytes: int | None = None) -> None:
        if most_bytes is None:
            most_bytes = min(_DEFAULT_BYTES, host_memory()[0] // _SHARE)
        self._room = most_bytes
        self._clock = itertools.count()
        self.clear()

    def clear(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}  # the one that was used longest ago first
        self._used_at: dict[Hashable, int] = {}
        self._requests: dict[int, list[int]] = {}  # the last three times of each key's hash
        self._on_trial: Hashable | None = None  # the latest key, if it has not earned its place
        self._pinned_keys: list[Hashable] = []
        self.size = 0

    def _note_request(self, key: Hashable) -> None:
        now = next(self._clock)
        earlier = self._requests.pop(hash(key), [])
        self._requests[hash(key)] = [*earlier[-2:], now]
        if len(self._requests) > _MOST_REQUESTS_NOTED:
            del self._requests[next(iter(self._requests))]

    def get(self, key: Hashable) -> Tensor | None:
        self._note_request(key)
        if key not in self._tensors:
            return None
        self._tensors[key] = self._tensors.pop(key)
        self._used_at[key] = next(self._clock)
        return self._tensors[key]

    def _drop(self, key: Hashable) -> None:
        self.size -= self._tensors.pop(key).nbytes
        del self._used_at[key]

    def _has_earned_a_place(self, key: Hashable) -> bool:
        times = self._requests.get(hash(key), [])
        least_recent = next(iter(self._tensors))
        return len(times) == 3 and times[0] > self._used_at[least_recent]

    def keep(self, key: Hashable, tensor: Tensor, is_pinned: bool = False) -> None:
        """Keeps a tensor under a key that `get` has not found."""
        if tensor.nbytes > self._room:
            return
        if self.size + tensor.nbytes > self._room:
            if self._on_trial is not None and not self._has_earned_a_place(self._on_trial):
                self._drop(self._on_trial)
            self._on_trial = key
        while self.size + tensor.nbytes > self._room:
            self._drop(next(iter(self._tensors)))
        self._tensors[key] = tensor
        self._used_at[key] = next(self._clock)
        self.size += tensor.nbytes
        if is_pinned:
            self._pinned_keys.append(key)

    def unpin(self) -> None:
        """Moves the tensors that came in pinned memory into ordinary memory."""
        for key in self._pinned_keys:
            if key in self._tensors:
                self._tensors[key] = torch.empty_like(self._tensors[key]).copy_(self._tensors[key])
        self._pinned_keys = []
