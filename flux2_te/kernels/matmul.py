"""Every card's matmul, x @ weight.T, with what follows it done on the accumulator.

That is the scales, the bias, and then the gated activation or the residual add. It serves INT8,
whose sums are INT32 and so the same for any tile, and writing text in any precision. It uses
plain pointers, and its tiles fit the smallest cards' 99 KiB of shared memory.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.activation import activate, row_factors, scale_and_shift
from flux2_te.kernels.card import Card
from flux2_te.kernels.hopper.overlap import admit_next, launch_options, wait
from flux2_te.kernels.launch import launch
from flux2_te.model.forward import Quantized
from flux2_te.model.rows import KEY_BLOCK, Rows
from flux2_te.model.weights import Matrix

_KEY_BLOCK = tl.constexpr(KEY_BLOCK)
FEW_ROWS = 16  # the least that tensor cores take


@triton.jit
def _place(blocks, columns, key_blocks, KEY_COLUMNS: tl.constexpr, BLOCK_M: tl.constexpr):
    """A program's row block and column. Programs go down bands of rows, which share L2.

    The KEY_COLUMNS that only keys need come last. A program with no keys left gets a block past
    the last.
    """
    BAND: tl.constexpr = 2048 // BLOCK_M
    tile = tl.program_id(0)
    band = tl.minimum(tile // (BAND * columns), (blocks - 1) // BAND) * BAND
    height = tl.minimum(blocks - band, BAND)
    block = band + (tile - band * columns) % height
    column = (tile - band * columns) // height
    if KEY_COLUMNS > 0:
        PIECES: tl.constexpr = _KEY_BLOCK // BLOCK_M
        late = tile - blocks * columns
        if late >= 0:
            piece = late // KEY_COLUMNS
            column = columns + late % KEY_COLUMNS
            block = blocks
            if piece // PIECES < tl.load(key_blocks):
                block = tl.load(key_blocks + 1 + piece // PIECES) * PIECES + piece % PIECES
    return block, column


@triton.jit
def weight_rows(places, n, N: tl.constexpr, GATED: tl.constexpr):
    """Returns the matrix's rows for a tile whose first output is `n`."""
    if GATED:  # a gate's row and its up's are neighbours, so that one thread has both sums
        return tl.minimum(n + places // 2, N - 1) + places % 2 * N
    else:
        return tl.minimum(n + places, N - 1)


@triton.jit(do_not_specialize=["M"])
def pointer_matmul_kernel(
    x,
    x_scales,
    weight,
    weight_scales,
    bias,
    out,
    key_blocks,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    GATED: tl.constexpr = ACTIVATION is not None
    BLOCK_N: tl.constexpr = WIDTH // 2 if GATED else WIDTH
    COLUMNS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N - KEY_COLUMNS
    block, column = _place(tl.cdiv(M, BLOCK_M), COLUMNS, key_blocks, KEY_COLUMNS, BLOCK_M)
    first = block * BLOCK_M
    n = column * BLOCK_N
    wait(OVERLAP)  # the table is older than the kernel before
    admit_next(OVERLAP)
    if first < M:
        own = tl.arange(0, BLOCK_M)[:, None]
        depths = tl.arange(0, BLOCK_K)[None, :]
        lines = weight_rows(tl.arange(0, WIDTH)[:, None], n, N, GATED)
        inside_rows = own < M - first
        inputs = x + first.to(tl.int64) * K + (own * K + depths)
        weights = weight + (lines * K + depths)
        sums = tl.zeros([BLOCK_M, WIDTH], tl.float32 if x_scales is None else tl.int32)
        for k in range(0, K, BLOCK_K):
            if K % BLOCK_K == 0:
                a = tl.load(inputs + k, inside_rows, 0)
                b = tl.load(weights + k)
            else:
                a = tl.load(inputs + k, inside_rows & (depths < K - k), 0)
                b = tl.load(weights + k, depths < K - k, 0)
            sums = tl.dot(a, tl.trans(b), sums, input_precision="ieee", out_dtype=sums.dtype)

        outputs = n + tl.arange(0, BLOCK_N)[None, :]
        inside = outputs < N
        result = sums.to(tl.float32)
        scale, _ = row_factors(first + own, inside_rows, x_scales, None)
        if GATED:
            result, ups = result.reshape(BLOCK_M, BLOCK_N, 2).split()
        result = scale_and_shift(result, outputs, inside, scale, 0.0, weight_scales, None, bias)
        if GATED:
            ups = scale_and_shift(ups, N + outputs, inside, scale, 0.0, weight_scales, None, bias)
            result = activate(result, ACTIVATION, False) * ups
        places = out + first.to(tl.int64) * N + (own * N + outputs)
        if ADD:
            result += tl.load(places, inside_rows & inside, 0.0).to(tl.float32)
        tl.store(places, result.to(out.dtype.element_ty), inside_rows & inside)


@dataclass(frozen=True)
class Tile:
    rows: int
    width: int  # weight rows; a gated tile gives half as many outputs
    depth_bytes: int
    stages: int
    warps: int = 4


class Tiles(NamedTuple):
    few: Tile  # for FEW_ROWS, where the time goes to reading the weights
    small: Tile
    large: Tile


TILES = Tiles(Tile(FEW_ROWS, 32, 256, 6), Tile(64, 64, 128, 4), Tile(128, 128, 128, 3, warps=8))
# Those that add to the stream have few outputs, and long rows.
ADDING_TILES = Tiles(Tile(FEW_ROWS, 16, 1024, 3, warps=2), TILES.small, Tile(128, 128, 128, 3))


def fills_card(rows: int, matrix: Matrix, card: Card) -> bool:
    """Whether there is a large tile for each multiprocessor. That tile reads the least."""
    tile = TILES.large
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(len(matrix.weight), tile.width)
    return tiles >= card.multiprocessors


def matmul(
    h: Tensor | Quantized,
    matrix: Matrix,
    out: Tensor,
    tile: Tile,
    activation: str | None = None,
    add: bool = False,
    keys: tuple[Rows, int] | None = None,
    overlaps: bool = False,
) -> None:
    """Writes or adds the product to `out`. With an activation the matrix is gate and up.

    `keys` has the rows and Q's width. Then K and V are computed only where a block holds a key.
    """
    x, scales = h[:2] if isinstance(h, Quantized) else (h, None)
    m, n = out.shape
    k = x.shape[1]
    columns = triton.cdiv(n, tile.width // 2 if activation else tile.width)
    key_columns = columns - triton.cdiv(keys[1], tile.width) if keys else 0
    launch(
        pointer_matmul_kernel,
        (triton.cdiv(m, tile.rows) * columns,),
        x,
        scales,
        matrix.weight,
        matrix.scales,
        matrix.bias,
        out,
        keys[0].table if keys else None,
        m,
        N=n,
        K=k,
        KEY_COLUMNS=key_columns,
        ACTIVATION=activation,
        ADD=add,
        BLOCK_M=tile.rows,
        WIDTH=tile.width,
        BLOCK_K=tile.depth_bytes // x.element_size(),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **launch_options(overlaps),
    )
