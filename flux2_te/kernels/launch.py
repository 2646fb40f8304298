"""What every kernel's launch depends on: the card's limits, and dependent launch."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HOPPER_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Card:
    """The limits from which tiles are chosen."""

    capability: int  # 86 for sm_86
    shared_bytes: int  # for one block
    multiprocessors: int
    interpreted: bool = False

    @property
    def hopper(self) -> bool:
        return self.capability == 90 and self.shared_bytes >= HOPPER_SHARED_BYTES

    @property
    def launch_options(self) -> dict[str, bool]:
        if self.hopper and not self.interpreted:
            return {"DEPENDENT": True, "launch_pdl": True}
        return {"DEPENDENT": False}


@cache
def card_of(device: torch.device) -> Card:
    """The card behind `device`. Triton's interpreter stands in for the smallest one."""
    if device.type != "cuda":
        return Card(86, 99 * 1024, 4, interpreted=True)
    found: Any = torch.cuda.get_device_properties(device)
    return Card(
        10 * found.major + found.minor,
        found.shared_memory_per_block_optin,
        found.multi_processor_count,
    )


@triton.jit
def follow_previous_kernel(DEPENDENT: tl.constexpr):
    """Wait for the previous kernel's results, and let the next one's launch overlap this one.

    Every program calls this before it touches memory or returns: that keeps the chain in order.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
