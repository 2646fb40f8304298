"""One line of a host's batch, as its own layers would have been given it."""

from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from flux2_te.config.shapes import Config
from flux2_te.engine.request import NO_TOKEN
from flux2_te.model.rotary import layer_tables
from flux2_te.model.row_inputs import RowInputs

Integers = NDArray[np.int64]


class Unsupported(Exception):
    """Something that only the host's own model can do. The message says what."""


class Prompt(NamedTuple):
    ids: Integers  # NO_TOKEN where `inputs` has another embedding than the table's
    mask: NDArray[np.bool_]  # True for the rows that are keys
    positions: Integers  # which mean nothing if `inputs` has a rotary table
    inputs: RowInputs | None = None

    def key(self) -> bytes:
        """Returns all that its hidden states depend on. Images are copied to the host for it."""
        key = self.ids.tobytes() + self.mask.tobytes() + self.positions.tobytes()
        if self.inputs is None:
            return key
        digest = xxhash.xxh3_128(bytes([self.inputs.deepstack.follows_taps]))
        for tensor in self.inputs.tensors():
            digest.update(repr((tensor.shape, tensor.dtype)).encode())
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
        return key + digest.digest()

    def has_only_tokens_below(self, vocabulary: int) -> bool:
        has_embeddings = self.inputs is not None and self.inputs.embeddings is not None
        least = NO_TOKEN if has_embeddings else 0
        return bool(least <= self.ids.min() and self.ids.max() < vocabulary)

    def take(self, rows: Integers) -> "Prompt":
        inputs = self.inputs
        if inputs is not None:
            is_a_run = bool((np.diff(rows) == 1).all())  # which needs no copy
            inputs = inputs.take(slice(rows[0], rows[-1] + 1) if is_a_run else torch.tensor(rows))
        return Prompt(self.ids[rows], self.mask[rows], self.positions[rows], inputs)

    def with_rotary(self, config: Config) -> "Prompt":
        """Returns the prompt with a rotary table of its own, if it has none yet."""
        inputs = self.inputs or RowInputs()
        if inputs.rotary is not None:
            return self
        rotary = layer_tables(config, self.positions.tolist(), "cpu")[0]
        return self._replace(inputs=inputs._replace(rotary=rotary))

    def keys_only(self, config: Config) -> "Prompt":
        """Returns its unmasked rows. Unless their positions count on, they get a rotary table."""
        keys = self.take(np.flatnonzero(self.mask))
        if (np.diff(keys.positions) == 1).all():
            return keys
        return keys.with_rotary(config)

    @classmethod
    def of_ids(cls, ids: list[int]) -> "Prompt":
        return cls(np.array(ids), np.ones(len(ids), bool), np.arange(len(ids)))
