"""Copies computed rows to their places in a result, and looks for NaN and infinity on the way.

    out[prompt, row] = rows[sources[prompt, row]]

With twelve taps a batch's result is far larger than L2, so a second pass would read it all again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.launch import launch

_INFINITY = tl.constexpr(0x7F800000)  # as bits, a magnitude sorts below this, and NaN above it


@triton.jit(do_not_specialize=["taps", "length"])
def gather_kernel(
    rows, sources, out, peaks, taps, length, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    piece = tl.program_id(0)  # one tap of one row
    row = piece // taps
    columns = tl.arange(0, BLOCK)
    source = tl.load(sources + row).to(tl.int64) * taps + piece % taps
    values = tl.load(rows + source * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(out + piece.to(tl.int64) * WIDTH + columns, values, columns < WIDTH)
    peak = tl.max(values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    if peak >= _INFINITY:
        tl.atomic_max(peaks + row // length, peak, sem="relaxed")


def gather_rows(rows: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gathered rows, and for each prompt NaN, infinity, or zero if it is finite."""
    prompts, length = sources.shape
    _, taps, width = rows.shape
    out = rows.new_empty(prompts, length, taps * width)
    peaks = sources.new_zeros(prompts)
    grid = (prompts * length * taps,)
    block = triton.next_power_of_2(width)
    launch(gather_kernel, grid, rows, sources, out, peaks, taps, length, width, block, num_warps=4)
    return out, peaks.view(torch.float32)
