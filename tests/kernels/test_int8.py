"""INT8's kernels, against Kronecker products and sums in float64."""

import random
from functools import reduce

import pytest
import torch

from flux2_te.kernels.hopper import matmul as hopper
from flux2_te.kernels.matmul import ADDING_TILES, TILES, matmul
from flux2_te.kernels.matvec import CHUNK, matvec, quantize_chunks
from flux2_te.kernels.norm import quantize_int8
from flux2_te.model.forward import Quantized
from flux2_te.model.rows import Rows, Span
from flux2_te.model.weights import Matrix
from flux2_te.verify.accuracy import row_errors
from tests.kernels.devices import (
    ACTIVATIONS,
    DEVICE,
    HALF,
    SMALL_HOPPER,
    assert_rows_close,
    has_hopper,
    has_loops,
    randn,
)

FOUR = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2


@pytest.mark.parametrize(("width", "power"), [(2560, 4), (576, 3), (48, 2), (20, 1), (7, 0)])
@pytest.mark.parametrize("has_norm", [False, True])
def test_rows_are_rotated_and_rounded_to_the_nearest_code(width, power, has_norm):
    torch.manual_seed(width)
    x, norm_weight = randn(4, width), randn(width) if has_norm else None
    x[1], x[2, 3] = 0, 1e4
    codes, scales, _ = quantize_int8(x, norm_weight, 1e-6)
    normed = torch.rms_norm(x, (width,), norm_weight, 1e-6) if has_norm else x
    rotation = reduce(torch.kron, [FOUR] * power, torch.ones(1, 1)).to(DEVICE).double()
    truth = (normed.double().view(-1, 4**power) @ rotation).view(4, width)
    assert ((codes * scales[:, None] - truth).abs() <= 0.5001 * scales[:, None]).all()
    assert codes.abs().amax(1).tolist() == [127, 0, 127, 127]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_gets_such_a_scale(bad):
    x = randn(2, 512, dtype=HALF)
    x[1, 300] = bad
    assert quantize_int8(x, None, 0.0).scales.isfinite().tolist() == [True, False]


def operands(rows, outputs, depth, has_bias):
    """Codes with the extremes among them, and their product."""
    x, w = (torch.randint(-128, 128, (n, depth), device=DEVICE) for n in (rows, outputs))
    x[0], w[0] = 127, 127
    h = Quantized(x.to(torch.int8), randn(rows).abs() / 100)
    bias = randn(outputs, dtype=HALF) if has_bias else None
    matrix = Matrix(w.to(torch.int8), bias, randn(outputs).abs() / 1000)
    truth = x.double() @ w.double().T * h.scales[:, None] * matrix.scales
    return h, matrix, truth + bias if has_bias else truth


@has_loops
@pytest.mark.parametrize("seed", range(15))
def test_products_of_any_size_with_each_tile_and_ending(seed):
    torch.manual_seed(seed)
    rng, ending = random.Random(seed), [None, "add", "silu", "gelu", "add"][seed // 3]
    tile = (ADDING_TILES if ending == "add" else TILES)[seed % 3]
    rows, outputs = rng.randint(1, 2 * tile.rows + 9), 16 * rng.randint(1, tile.width // 6)
    depth = rng.choice([48, tile.depth_bytes, tile.depth_bytes + 16])
    activation = ending if ending in ACTIVATIONS else None
    h, matrix, truth = operands(rows, outputs * (2 if activation else 1), depth, seed % 2)
    room = randn(rows + 1, outputs)
    out, last = room[:-1], room[-1].clone()
    if activation:
        truth = ACTIVATIONS[activation](truth[:, :outputs]) * truth[:, outputs:]
    truth = truth + out if ending == "add" else truth
    matmul(h, matrix, out, tile, activation, add=ending == "add")
    assert_rows_close(out, truth)
    assert torch.equal(room[-1], last)


@has_loops
@pytest.mark.parametrize("tile", TILES[1:])
def test_keys_and_values_are_computed_for_every_key_and_for_no_block_of_pads(tile):
    spans = [Span(0, 400, 130), Span(400, 300, 3)]
    h, matrix, truth = operands(700, 384, 32, False)
    out = torch.full((700, 384), torch.nan, device=DEVICE)
    matmul(h, matrix, out, tile, keys=(Rows.on(DEVICE, spans), 256))
    assert_rows_close(out[:, :256], truth[:, :256])
    keys = [*range(130), 400, 401, 402]
    assert_rows_close(out[keys], truth[keys])
    assert out[256:384, 256:].isnan().all() and out[512:, 256:].isnan().all()


@has_loops
def test_rows_past_one_band():
    h, matrix, truth = operands(2048 + 130, 144, 16, False)
    matmul(h, matrix, out := randn(len(truth), 144), TILES.large)
    assert row_errors(out, truth).max() < 1e-5


@has_loops
@has_hopper
@pytest.mark.parametrize("ending", [None, pytest.param("add", marks=pytest.mark.gpu), "silu"])
def test_hoppers_products(ending):
    torch.manual_seed(0)
    h, matrix, truth = operands(300, 2 * 304, 272, True)
    if ending == "add":
        out = randn(300, 608)
        truth += out
        hopper.add_matmul(h, matrix, out, SMALL_HOPPER)
    elif ending == "silu":
        out = randn(300, 304, dtype=HALF)
        truth = ACTIVATIONS["silu"](truth[:, :304]) * truth[:, 304:]
        hopper.gated_matmul(h, matrix, out, "silu", SMALL_HOPPER, hopper.all_wide(out))
    else:
        out = randn(300, 608, dtype=HALF)
        hopper.qkv_matmul(h, matrix, out, 256, Rows.on(DEVICE, [Span(0, 300, 300)]), SMALL_HOPPER)
    assert_rows_close(out, truth)


@pytest.mark.parametrize(("width", "power"), [(768, 4), (576, 3), (48, 2)])
@pytest.mark.parametrize("has_norm", [False, True])
def test_each_chunk_of_one_row_has_its_own_scale(width, power, has_norm):
    torch.manual_seed(width)
    x, norm_weight = randn(1, width), randn(width) if has_norm else None
    x[0, 3] = 1e3
    codes, scales = quantize_chunks(x, norm_weight, 1e-6, False)
    normed = torch.rms_norm(x, (width,), norm_weight, 1e-6) if has_norm else x
    rotation = reduce(torch.kron, [FOUR] * power).to(DEVICE).double()
    truth = (normed.double().view(-1, 4**power) @ rotation).view(1, width)
    steps = scales.repeat_interleave(CHUNK)[:width]
    assert ((codes * steps - truth).abs() <= 0.5001 * steps).all()
    assert all(chunk.abs().max() == 127 for chunk in codes.split(CHUNK, 1))


@has_loops
@pytest.mark.parametrize("seed", range(18))
def test_one_row_times_a_matrix_of_any_size_and_type(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    ending = [None, "add", "silu"][seed % 3]
    dtype = [torch.int8, HALF, torch.float32][seed // 3 % 3]
    outputs, depth = rng.randint(1, 21), rng.choice([48, 512, 1040, 2560])
    activation = ending if ending in ACTIVATIONS else None
    _, matrix, _ = operands(1, outputs * (2 if activation else 1), depth, seed >= 9)
    x, norm_weight = randn(1, depth), None if ending == "add" else randn(depth)
    if dtype == torch.int8:
        codes, scales = quantize_chunks(x, norm_weight, 1e-6, False)
        row = codes.double() * scales.repeat_interleave(CHUNK)[:depth]
        truth = row @ matrix.weight.double().T * matrix.scales
    else:
        matrix = Matrix(randn(*matrix.weight.shape, dtype=dtype) / depth**0.5, matrix.bias)
        row = x if norm_weight is None else torch.rms_norm(x, (depth,), norm_weight, 1e-6)
        truth = row.double() @ matrix.weight.double().T
    if matrix.bias is not None:
        truth += matrix.bias
    room = randn(1, outputs + 4)
    out, after = room[:, :outputs], room[:, outputs:].clone()
    if activation:
        truth = ACTIVATIONS[activation](truth[:, :outputs]) * truth[:, outputs:]
    truth = truth + out if ending == "add" else truth
    matvec(x, norm_weight, 1e-6, matrix, out, activation, add=ending == "add")
    assert_rows_close(out, truth)
    assert torch.equal(room[:, outputs:], after)
