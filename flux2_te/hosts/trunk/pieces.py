"""Turns a host's ids, mask and positions into layouts, which are all that the engine runs.

A row sees the unmasked rows up to itself. So the masked rows between two unmasked ones form a
group that sees the same keys, and those before the first see none. A layout has room for one
group and for one token that sees nothing. A prompt with more is computed in several pieces.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flux2_te.config.layouts import BLIND, ZEROS, Layout

Integers = NDArray[np.int64]


class Unsupported(Exception):
    """Something that only the host's own model can do. The message says what."""


class Prompt(NamedTuple):
    """One line of a host's batch."""

    ids: Integers
    mask: NDArray[np.bool_]  # True for the rows that are keys
    positions: Integers

    def key(self) -> bytes:
        return self.ids.tobytes() + self.mask.tobytes() + self.positions.tobytes()


class Piece(NamedTuple):
    """Some of a prompt's rows. The others are zeros, so a prompt is the sum of its pieces."""

    ids: Sequence[int]  # of the computed rows
    layout: Layout
    blind_id: int | None  # the token of its rows that see no key


def _distinct(prompt: Prompt, rows: Integers) -> tuple[Integers, Integers]:
    """Returns the rows of a group that need computing, and each row's place among those."""
    if len(rows) > 1 and not (np.ptp(prompt.ids[rows]) or np.ptp(prompt.positions[rows])):
        return rows[:1], np.zeros_like(rows)
    return rows, np.arange(len(rows))


def _layout(prompt: Prompt, keys: Integers, pads: Integers, sources: Integers, seen: int) -> Layout:
    """Lays out the rows `keys`, and then the rows `pads`, which see `seen` keys."""
    rows = np.concatenate([keys, pads])
    positions = prompt.positions[rows] - prompt.positions[keys[0]]  # only distances matter
    first_pad = int(positions[len(keys)]) if len(pads) else 0
    layout = Layout(len(keys), sources.tolist(), len(pads), first_pad, seen)
    usual = np.concatenate([np.arange(len(keys)), first_pad + np.arange(len(pads))])
    if np.array_equal(positions, usual) and 0 <= first_pad <= len(sources) - len(pads):
        return layout
    return layout._replace(pad_position=len(keys), positions=positions.tolist())


def pieces_of(prompt: Prompt) -> list[Piece]:
    """Returns a prompt's pieces. Padding on one side or in the middle needs only one."""
    keys = np.flatnonzero(prompt.mask)
    masked = np.flatnonzero(~prompt.mask)
    seen = np.cumsum(prompt.mask)[masked]
    blind = masked[seen == 0]
    blind_ids: list[int | None] = np.unique(prompt.ids[blind]).tolist()
    groups: list[int] = np.unique(seen[seen > 0]).tolist()
    pieces = []
    for number in range(max(len(groups), len(blind_ids), 1)):
        sources = np.full(len(prompt.ids), ZEROS)
        count = groups[number] if number < len(groups) else 0
        own_keys = keys if number == 0 else keys[:count]
        if number == 0:
            sources[keys] = np.arange(len(keys))
        if len(own_keys) == 0:
            own_keys = np.array([0])  # the engine needs one token, whose row is then not used
        group = masked[seen == count] if count else masked[:0]
        pads, places = _distinct(prompt, group)
        sources[group] = len(own_keys) + places
        blind_id = blind_ids[number] if number < len(blind_ids) else None
        sources[blind[prompt.ids[blind] == blind_id]] = BLIND
        ids = array("i", prompt.ids[np.concatenate([own_keys, pads])].tolist())
        pieces.append(Piece(ids, _layout(prompt, own_keys, pads, sources, count), blind_id))
    return pieces
