"""Which rows a prompt's result needs, and their places. It is all that padding means here."""

from collections.abc import Sequence
from typing import NamedTuple

# In `sources`, these stand for rows that are the same for every prompt.
BLIND = -1  # the pad token, when it sees no key
ZEROS = -2


class Layout(NamedTuple):
    """The rows to compute: causal tokens at positions from 0, and then `pads` pad rows."""

    tokens: int
    sources: Sequence[int]  # for each row of the result, the computed row that fills it
    pads: int = 0  # rows that are no keys; they hold the pad token, unless the ids go on
    pad_position: int = 0  # of the first; the others count on
    pad_keys: int = 0  # how many of the tokens they see

    @property
    def position_count(self) -> int:
        """How many positions from 0 it takes from a rotary table."""
        return max(self.tokens, self.pad_position + self.pads)


def padded_right(tokens: int, length: int) -> Layout:
    return Layout(tokens, range(length), length - tokens, pad_position=tokens, pad_keys=tokens)


def padded_left(tokens: int, length: int) -> Layout:
    """Lays out left padding. Rotary depends only on distances, so the text starts at position 0."""
    return Layout(tokens, [*[BLIND] * (length - tokens), *range(tokens)])


def text_only(tokens: int, length: int) -> Layout:
    return Layout(tokens, range(tokens))


def padded_to_80s(tokens: int, length: int) -> Layout:
    """Pads to a multiple of 80. All pad rows have position 1 and the same keys, so one serves."""
    pads = min(-tokens % 80, length - tokens)
    sources = [*range(tokens), *[tokens] * pads]
    return Layout(tokens, sources, min(pads, 1), pad_position=1, pad_keys=tokens)
