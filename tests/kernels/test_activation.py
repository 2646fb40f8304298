import pytest
import torch
import torch.nn.functional as F

from flux2_te.kernels.activation import finish
from flux2_te.model.forward import Unscaled
from flux2_te.model.weights import Matrix
from tests.kernels.devices import CARD, HALF, assert_rows_close, randn


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("width", [5, 1536])
def test_gated_activation(dtype, width):
    torch.manual_seed(width)
    x = randn(3, 2 * width, dtype=dtype)
    x[0, :2] = x.new_tensor([-2000, 2000])  # exp overflows
    gates, ups = x.double().chunk(2, 1)
    assert_rows_close(finish(x, True, CARD), F.silu(gates) * ups)


@pytest.mark.parametrize("gated", [False, True])
def test_scales_and_bias_come_first(gated):
    torch.manual_seed(0)
    x, rows = randn(3, 2200, dtype=HALF), randn(3)
    matrix = Matrix(x, randn(2200, dtype=HALF), randn(2200))
    y = x.double() * rows[:, None] * matrix.scales + matrix.bias
    expected = F.silu(y[:, :1100]) * y[:, 1100:] if gated else y
    assert_rows_close(finish(Unscaled(x, rows, matrix), gated, CARD), expected)
