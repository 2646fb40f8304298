"""How far embeddings are from the truth, row by row.

One figure for a whole tensor would hide faults: in a trained model a few rows are 100 times larger
than the rest. So errors are grouped by tap, with text rows and pad rows apart.
"""

from typing import NamedTuple

from torch import Tensor


class GroupError(NamedTuple):
    slot: int  # the tap's place in the output
    rows: str  # "text" or "pad"
    mean: float
    worst: float


def row_errors(ours: Tensor, truth: Tensor) -> Tensor:
    """|ours - truth| / |truth| along the last axis."""
    truth = truth.to(ours.device).float()
    return (ours.float() - truth).norm(dim=-1) / truth.norm(dim=-1).clamp_min(1e-30)


def group_errors(ours: Tensor, truth: Tensor, mask: Tensor, taps: int) -> list[GroupError]:
    """Returns the error of each tap's text rows and pad rows. An empty group is left out."""
    errors = row_errors(ours.unflatten(-1, (taps, -1)), truth.unflatten(-1, (taps, -1)))
    text = mask.to(errors.device).bool()
    return [
        GroupError(slot, name, group.mean().item(), group.max().item())
        for slot in range(taps)
        for name, group in (("text", errors[text][:, slot]), ("pad", errors[~text][:, slot]))
        if len(group)
    ]
