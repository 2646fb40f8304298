"""Turns a host's prompt into layouts, which are all that the engine runs.

A row sees the unmasked rows up to itself. So the masked rows between two unmasked ones form a
group that sees the same keys, and those before the first see none. A layout has room for one
group and for one token that sees nothing. A prompt with more is computed in several pieces.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flux2_te.config.layouts import BLIND, ZEROS, Layout, padded_left, padded_right
from flux2_te.config.shapes import Config
from flux2_te.engine.request import NO_TOKEN
from flux2_te.hosts.trunk.prompt import Integers, Prompt, Unsupported
from flux2_te.model.row_inputs import RowInputs


class Piece(NamedTuple):
    """Some of a prompt's rows. The others are zeros, so a prompt is the sum of its pieces."""

    ids: Sequence[int]  # as a `Request` takes them
    layout: Layout
    inputs: RowInputs | None
    blind_id: int | None  # the token of its rows that see no key


def _distinct(prompt: Prompt, rows: Integers) -> tuple[Integers, Integers]:
    """Returns the rows of a group that need computing, and each row's place among those."""
    if len(rows) > 1 and prompt.inputs is None:
        are_alike = np.ptp(prompt.ids[rows]) == 0 and np.ptp(prompt.positions[rows]) == 0
        if are_alike:
            return rows[:1], np.zeros_like(rows)
    return rows, np.arange(len(rows))


def _first_pad_position(computed: Prompt, keys: int, length: int) -> int | None:
    """Returns it if the common rotary table serves: keys count from 0, and pads count on."""
    if computed.inputs is not None and computed.inputs.rotary is not None:
        return None
    positions = computed.positions - computed.positions[0]  # only distances matter
    pads = len(positions) - keys
    first_pad = int(positions[keys]) if pads else 0
    usual = np.concatenate([np.arange(keys), first_pad + np.arange(pads)])
    if np.array_equal(positions, usual) and 0 <= first_pad <= length - pads:
        return first_pad
    return None


def _piece(computed: Prompt, layout: Layout, blind_id: int | None, config: Config) -> Piece:
    """`computed` has the layout's keys, and then its pad rows."""
    pad_position = _first_pad_position(computed, layout.tokens, len(layout.sources))
    if pad_position is None:
        computed = computed.with_rotary(config)
        pad_position = layout.tokens
    ids = computed.ids
    if computed.inputs is not None and computed.inputs.embeddings is not None:
        ids = ids[:0] if ids[0] == NO_TOKEN else ids[:1]
    layout = layout._replace(pad_position=pad_position)
    return Piece(array("i", ids.tolist()), layout, computed.inputs, blind_id)


def _usual_layout(prompt: Prompt) -> Layout | None:
    """Returns it for a text that is padded on one side, and whose positions count on."""
    length = len(prompt.ids)
    tokens = int(prompt.mask.sum())
    if prompt.inputs is not None or not tokens or (np.diff(prompt.positions) != 1).any():
        return None
    if prompt.mask[:tokens].all():
        return padded_right(tokens, length)
    if prompt.mask[-tokens:].all() and (prompt.ids[:-tokens] == prompt.ids[0]).all():
        return padded_left(tokens, length)
    return None


def pieces_of(prompt: Prompt, config: Config) -> list[Piece]:
    """Returns a prompt's pieces. Padding on one side or in the middle needs only one."""
    usual = _usual_layout(prompt)  # which takes a tenth of the time of what follows
    if usual:
        ids = prompt.ids[-(usual.tokens + usual.pads) :]
        pad_id = None if prompt.mask[0] else int(prompt.ids[0])
        return [Piece(array("i", ids.tolist()), usual, None, pad_id)]
    keys = np.flatnonzero(prompt.mask)
    masked = np.flatnonzero(~prompt.mask)
    seen = np.cumsum(prompt.mask)[masked]  # how many keys each masked row sees
    blind = masked[seen == 0]
    blind_ids: list[int] = np.unique(prompt.ids[blind]).tolist()
    if NO_TOKEN in blind_ids:
        raise Unsupported("its left padding is given as embeddings")
    groups: list[int] = np.unique(seen[seen > 0]).tolist()
    pieces = []
    for number in range(max(len(groups), len(blind_ids), 1)):
        sources = np.full(len(prompt.ids), ZEROS)
        seen_keys = groups[number] if number < len(groups) else 0
        if number == 0:
            own_keys = keys
            sources[keys] = np.arange(len(keys))
        else:
            own_keys = keys[:seen_keys]
        if len(own_keys) == 0:
            own_keys = np.array([0])  # the engine needs one token, whose row is then not used
        group = masked[seen == seen_keys] if seen_keys else masked[:0]
        pads, places = _distinct(prompt, group)
        sources[group] = len(own_keys) + places
        blind_id = None
        if number < len(blind_ids):
            blind_id = blind_ids[number]
            sources[blind[prompt.ids[blind] == blind_id]] = BLIND
        layout = Layout(len(own_keys), sources.tolist(), len(pads), pad_keys=seen_keys)
        computed = prompt.take(np.concatenate([own_keys, pads]))
        pieces.append(_piece(computed, layout, blind_id, config))
    return pieces
