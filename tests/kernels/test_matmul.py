import random

import pytest
import torch
import torch.nn.functional as F

from flux2_te.kernels.card import Card
from flux2_te.kernels.hopper import matmul
from flux2_te.model.forward import Quantized
from flux2_te.model.fp8 import quantize_rows
from flux2_te.model.rows import Rows, Span
from flux2_te.model.weights import Anchor, Matrix
from tests.kernels.devices import (
    ACTIVATIONS,
    DEVICE,
    HALF,
    ON_GPU,
    SMALL_HOPPER,
    assert_rows_close,
    has_hopper,
    has_loops,
    randn,
)

pytestmark = [has_loops, has_hopper]


def operands(m, n, k, scaled):
    """With scales, the GPU gets FP8 codes, and the interpreter fp16 values in their place."""
    torch.manual_seed(m + n + k)
    x, weight, bias = randn(m, k, dtype=HALF), randn(n, k, dtype=HALF) / 8, randn(n, dtype=HALF)
    if not scaled:
        return x, Matrix(weight), x.double() @ weight.double().T
    (x, rows), (weight, columns) = quantize_rows(x), quantize_rows(weight)
    expected = x.double() @ weight.double().T * rows[:, None] * columns + bias
    if not ON_GPU:
        x, weight = x.to(HALF), weight.to(HALF)
    shares, anchor = randn(m), Anchor(randn(k, dtype=HALF), randn(n))
    expected += shares[:, None] * anchor.product
    return Quantized(x, rows, shares), Matrix(weight, bias, columns, anchor), expected


def poisoned(*shape):
    return torch.full(shape, torch.nan, dtype=HALF, device=DEVICE)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(77, 8, 16), (100, 464, 144), (2200, 136, 64), (3300, 136, 16)]
)
def test_gated(m, n, k, scaled):
    x, matrix, product = operands(m, 2 * n, k, scaled)
    out = poisoned(m, n)
    matmul.gated_matmul(x, matrix, out, "silu", SMALL_HOPPER)
    assert_rows_close(out, F.silu(product[:, :n]) * product[:, n:])


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "relu"])
def test_other_gates(name, scaled):
    x, matrix, product = operands(100, 288, 64, scaled)
    matmul.gated_matmul(x, matrix, out := poisoned(100, 144), name, SMALL_HOPPER)
    assert_rows_close(out, ACTIVATIONS[name](product[:, :144]) * product[:, 144:])


@pytest.mark.parametrize("scaled", [False, True])
def test_only_blocks_with_keys_get_k_and_v(scaled):
    spans = [Span(0, 500, 20), Span(500, 400, 150), Span(900, 77, 1)]
    x, matrix, product = operands(977, 592, 48, scaled)
    out = poisoned(977, 592)
    matmul.qkv_matmul(x, matrix, out, 240, Rows.on(DEVICE, spans), SMALL_HOPPER)
    assert_rows_close(out[:, :240], product[:, :240])
    for start, _, keys, *_ in spans:
        assert_rows_close(out[start : start + keys], product[start : start + keys])
    assert out[128:384, 256:].isnan().all()


@pytest.mark.gpu  # the interpreter has no reduction through TMA
@pytest.mark.parametrize("scaled", [False, True])
def test_residual_add(scaled):
    x, matrix, product = operands(300, 272, 400, scaled)
    out = randn(300, 272, dtype=HALF)
    expected = out + product
    matmul.add_matmul(x, matrix, out, SMALL_HOPPER)
    assert_rows_close(out, expected)


def test_wide_and_narrow_tiles_cover_each_column_once():
    rng = random.Random(0)
    for _ in range(500):
        width, card = 8 * rng.randint(1, 3000), Card(90, 0, rng.randint(1, 150))
        columns = matmul.gated_columns(rng.randint(1, 9000), width, card)
        covered = [
            start
            for tile, some in columns.items()
            for start in range(some.start * tile.width // 2, some.stop * tile.width // 2, 64)
        ]
        assert [start for start in covered if start < width] == list(range(0, width, 64))
