"""What the engine is asked to compute. A recipe makes these, and so does a host's call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from flux2_te.config.layouts import Layout

if TYPE_CHECKING:
    from flux2_te.model.row_inputs import RowInputs


NO_TOKEN = -1  # in place of the id of a row whose embedding is not the table's


class SharedPrefix(NamedTuple):
    """The tokens that many requests begin with. Their rows are computed once, in fp32.

    Every row attends to the first token, so even a prompt with no template shares that one.
    """

    ids: tuple[int, ...]  # at least one. A request shares as many of them as it begins with.
    pad_id: int = 0  # fills the pad rows that a request has no ids for
    caption_ids: tuple[int, ...] = ()  # a usual text to follow them, for FP8's anchors


class States(NamedTuple):
    """The hidden states that a result joins."""

    taps: tuple[int, ...]
    final_norm: bool = False  # is applied to the deepest one

    @property
    def depth(self) -> int:
        return max(self.taps)


class Request(NamedTuple):
    ids: Sequence[int]  # of the computed rows; an array of int32s is laid out fastest
    layout: Layout  # which rows are keys, their positions, and their places in the result
    prefix: SharedPrefix
    states: States
    name: str = "a prompt"  # for messages
    # With its own embeddings, its ids are only those that it shares with the prefix. With its own
    # rotary table, its pad rows' positions go on from the tokens'. It runs alone, with no graph.
    inputs: "RowInputs | None" = None

    @property
    def rows(self) -> int:
        """The rows that it takes memory for: those that are computed, or those of its result."""
        computed = self.layout.tokens + self.layout.pads - len(self.prefix.ids)
        return max(computed, len(self.layout.sources))

    def can_join(self, other: "Request") -> bool:
        """Whether the two can be in one batch."""
        if self.inputs is not None or other.inputs is not None:
            return False
        return self.prefix == other.prefix and self.states == other.states
