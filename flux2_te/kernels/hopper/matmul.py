"""Hopper's matmul, x @ weight.T, with what follows it done on the accumulator.

That is the scales of FP8 or INT8, FP8's anchor, the bias, and then the gated activation or the
residual add. The kernel is persistent and moves every tile by TMA, which also clips it at an edge.
Triton 3.6 does not compile it with warp specialisation or clusters.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.activation import activate, column_arguments, row_factors, scale_and_shift
from flux2_te.kernels.card import Card
from flux2_te.kernels.launch import launch
from flux2_te.model.forward import Quantized
from flux2_te.model.rows import KEY_BLOCK, Rows
from flux2_te.model.weights import Matrix


@triton.jit
def _place(tile, blocks, columns, key_blocks, KEY_COLUMNS: tl.constexpr, BAND: tl.constexpr):
    """A tile's row block and column. Tiles go down bands of row blocks, which share L2.

    Each band reads all the weights, so a few blocks more than BAND are still one. The tiles of the
    KEY_COLUMNS that only keys need come last.
    """
    most = tl.where(blocks <= BAND + BAND // 2, blocks, BAND)
    band = tl.minimum(tile // (most * columns), (blocks - 1) // most) * most
    height = tl.minimum(blocks - band, most)
    block = band + (tile - band * columns) % height
    column = (tile - band * columns) // height
    if KEY_COLUMNS > 0:
        late = tile - blocks * columns
        key_block = tl.load(key_blocks + 1 + tl.maximum(late, 0) // KEY_COLUMNS)
        block = tl.where(late >= 0, key_block, block)
        column = tl.where(late >= 0, columns + late % KEY_COLUMNS, column)
    return block, column


@triton.jit(do_not_specialize=["M", "first_column", "columns"])
def matmul_kernel(
    x,
    weight,
    out,
    x_scales,
    shares,
    weight_scales,
    anchor_product,
    bias,
    key_blocks,
    M,
    first_column,
    columns,
    N: tl.constexpr,
    K: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    WIDTH: tl.constexpr = 2 * BLOCK_N if GATED else BLOCK_N
    IS_8_BIT: tl.constexpr = x.dtype.primitive_bitwidth == 8
    BAND: tl.constexpr = 32 if IS_8_BIT and not ADD else 16  # about 10 MB of rows
    blocks = tl.cdiv(M, BLOCK_M)
    tiles = blocks * columns
    if KEY_COLUMNS > 0:
        tiles += tl.load(key_blocks) * KEY_COLUMNS
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        block, column = _place(tile, blocks, columns, key_blocks, KEY_COLUMNS, BAND)
        m = block * BLOCK_M
        n = (first_column + column) * BLOCK_N
        product = tl.zeros([BLOCK_M, WIDTH], tl.int32 if x.dtype == tl.int8 else tl.float32)
        for k in range(0, K, BLOCK_K):
            a = x.load([m, k])
            b = weight.load([0, n, k]).reshape(WIDTH, BLOCK_K) if GATED else weight.load([n, k])
            product = tl.dot(a, b.T, product, out_dtype=product.dtype)

        rows = m + tl.arange(0, BLOCK_M)[:, None]
        outputs = n + tl.arange(0, BLOCK_N)[None, :]
        inside = outputs < N
        scale, share = row_factors(rows, rows < M, x_scales, shares)
        result = product.to(tl.float32)
        if GATED:
            result, ups = result.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
        result = scale_and_shift(
            result, outputs, inside, scale, share, weight_scales, anchor_product, bias
        )
        result = activate(result, ACTIVATION, out.dtype.is_bf16())
        if GATED:
            result *= scale_and_shift(
                ups, N + outputs, inside, scale, share, weight_scales, anchor_product, bias
            )
        if ADD and out.dtype == tl.float32:  # of which shared memory holds half a tile
            left, right = result.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            out.atomic_add([m, n], left)
            out.atomic_add([m, n + BLOCK_N // 2], right)
        elif ADD:
            out.atomic_add([m, n], result.to(out.dtype))  # once an element, so in no order
        else:
            out.store([m, n], result.to(out.dtype))


@dataclass(frozen=True)
class Tile:
    width: int  # weight rows; a gated tile gives half as many outputs
    stages: int


WIDE = Tile(width=256, stages=3)
GATED_WIDE = Tile(width=256, stages=4)  # its half as many outputs leave room for a stage
NARROW = Tile(width=128, stages=5)
_DEPTH_BYTES = 128


def suits(matrix: Matrix, card: Card) -> bool:
    """Whether this kernel can take the matrix: TMA needs rows of a multiple of 16 bytes."""
    weight = matrix.weight
    return card.hopper and weight.element_size() <= 2 and not any(n % 16 for n in weight.shape)


def fills_card(rows: int, matrix: Matrix, card: Card, waves: int = 2) -> bool:
    """Whether each SM has that many tiles. With fewer than two, cuBLAS's odd tile sizes win."""
    tiles = triton.cdiv(rows, KEY_BLOCK) * triton.cdiv(len(matrix.weight), WIDE.width)
    return tiles >= waves * card.multiprocessors


def _launch(
    h: Tensor | Quantized,
    matrix: Matrix,
    out: Tensor,
    tile: Tile,
    card: Card,
    columns: range,
    keys: tuple[Tensor, int] | tuple[None, int] = (None, 0),
    add: bool = False,
    activation: str | None = None,
) -> None:
    """Compute the tile columns `columns` for every row, and `keys[1]` more for keys alone."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # not in an old Triton

    x, *factors = h if isinstance(h, Quantized) else (h, None, None)
    m, k = x.shape
    n = out.shape[1]
    gated = len(matrix.weight) == 2 * n
    block_n = tile.width // (1 + gated)
    in_halves = add and out.dtype == torch.float32
    block_k = _DEPTH_BYTES // x.element_size()
    weight = matrix.weight.view(2, n, k) if gated else matrix.weight
    tiles = triton.cdiv(m, KEY_BLOCK) * (len(columns) + keys[1])
    launch(
        matmul_kernel,
        (min(tiles, card.multiprocessors),),
        TensorDescriptor.from_tensor(x, [KEY_BLOCK, block_k]),
        TensorDescriptor.from_tensor(
            weight, [2, block_n, block_k] if gated else [block_n, block_k]
        ),
        TensorDescriptor.from_tensor(out, [KEY_BLOCK, block_n // 2 if in_halves else block_n]),
        *factors,
        *column_arguments(matrix),
        keys[0],
        m,
        columns.start,
        len(columns),
        N=n,
        K=k,
        KEY_COLUMNS=keys[1],
        GATED=gated,
        ACTIVATION=activation,
        ADD=add,
        BLOCK_M=KEY_BLOCK,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=8,
        num_stages=tile.stages,
    )


def qkv_matmul(
    h: Tensor | Quantized, matrix: Matrix, out: Tensor, q_width: int, rows: Rows, card: Card
) -> None:
    """Computes Q for every row, and K and V only for the row blocks that hold a key."""
    columns = triton.cdiv(q_width, WIDE.width)
    key_columns = triton.cdiv(out.shape[1], WIDE.width) - columns
    _launch(h, matrix, out, WIDE, card, range(columns), (rows.table, key_columns))


def add_matmul(h: Tensor | Quantized, matrix: Matrix, out: Tensor, card: Card) -> None:
    columns = range(triton.cdiv(out.shape[1], WIDE.width))
    _launch(h, matrix, out, WIDE, card, columns, add=True)


def gated_columns(rows: int, width: int, card: Card) -> dict[Tile, range]:
    """Chooses each tile's columns: wide, but narrow for a last wave that is half empty."""
    blocks = triton.cdiv(rows, KEY_BLOCK)
    wide = triton.cdiv(width, WIDE.width // 2)
    waves = blocks * wide // card.multiprocessors
    whole = waves * card.multiprocessors // blocks
    if 2 * blocks * (wide - whole) > card.multiprocessors or whole == wide:
        whole = wide
    narrow = range(2 * whole, triton.cdiv(width, NARROW.width // 2))
    return {GATED_WIDE: range(whole), NARROW: narrow}


def all_wide(out: Tensor) -> dict[Tile, range]:
    return {GATED_WIDE: range(triton.cdiv(out.shape[1], WIDE.width // 2))}


def gated_matmul(
    h: Tensor | Quantized,
    matrix: Matrix,
    out: Tensor,
    activation: str,
    card: Card,
    columns: dict[Tile, range] | None = None,
) -> None:
    """act(gate) * up, from a matrix that holds the gate's rows and then up's."""
    for tile, some in (columns or gated_columns(len(out), out.shape[1], card)).items():
        if some:
            _launch(h, matrix, out, tile, card, some, activation=activation)
