"""Hopper's ways to begin a kernel while the one before it ends.

A kernel that is launched with `launch_options` must call `wait` in every program before it writes
anything, or reads what an earlier kernel wrote.
"""

import triton
import triton.language as tl

from flux2_te.kernels.card import Card
from flux2_te.planning.machine import is_interpreted

_LINE = tl.constexpr(64)  # 16-bit values in a cache line


def can_overlap(card: Card) -> bool:
    return card.hopper and not is_interpreted()


def launch_options(overlap: bool) -> dict[str, bool]:
    return {"OVERLAP": True, "launch_pdl": True} if overlap else {"OVERLAP": False}


@triton.jit
def wait(OVERLAP: tl.constexpr):
    """Waits until the kernel before has ended."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def admit_next(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def prefetch(starts, lines, wanted, OVERLAP: tl.constexpr):
    """Brings cache lines into L2. It reads no value, so it may come before `wait`."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
            "=r,l,r",
            [starts + lines * _LINE, wanted.to(tl.int32)],
            tl.int32,
            False,
            1,
        )
