"""A card's limits, from which ordinary code chooses tiles. Nothing is tuned at run time."""

from dataclasses import dataclass
from typing import Any

import torch

from flux2_te.planning.machine import old_triton

HOPPER_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Card:
    capability: int  # 86 for sm_86
    shared_bytes: int  # for one block
    multiprocessors: int

    @property
    def hopper(self) -> bool:
        return (
            self.capability == 90 and self.shared_bytes >= HOPPER_SHARED_BYTES and not old_triton()
        )


def card_of(device: torch.device) -> Card:
    """The card behind `device`. Triton's interpreter stands in for the smallest one."""
    if device.type != "cuda":
        return Card(86, 99 * 1024, 4)
    found: Any = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    shared = getattr(found, "shared_memory_per_block_optin", 99 * 1024)  # torch 2.7
    return Card(capability, shared, found.multi_processor_count)
