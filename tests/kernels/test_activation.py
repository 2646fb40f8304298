import pytest
import torch
import torch.nn.functional as F

from flux2_te.kernels.activation import activate_in_place, gated_activation, scaled
from flux2_te.model.forward import Unscaled
from flux2_te.model.fp8 import quantize_rows
from flux2_te.model.weights import Anchor, Matrix
from tests.kernels.devices import ACTIVATIONS, DEVICE, HALF, assert_rows_close, has_fp8, randn


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("width", [5, 1536])
def test_gated_activation(dtype, width, name):
    torch.manual_seed(width)
    x = randn(3, 2 * width, dtype=dtype)
    x[0, :2] = x.new_tensor([-2000, 2000])  # exp overflows
    gates, ups = x.double().chunk(2, 1)
    assert_rows_close(gated_activation(x, name), ACTIVATIONS[name](gates) * ups)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_value_of_each_activation(name):
    """The two GELUs differ by under 5e-4, which a row's error in half precision cannot see."""
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30, torch.nan])])
    ours = x[None].to(DEVICE, copy=True)
    activate_in_place(ours, None, name)
    expected = ACTIVATIONS[name](x.double())
    torch.testing.assert_close(
        ours[0].cpu().double(), expected, rtol=3e-7, atol=3e-7, equal_nan=True
    )


def unscaled():
    torch.manual_seed(0)
    x, rows = randn(3, 2200, dtype=HALF), randn(3)
    matrix = Matrix(x, randn(2200, dtype=HALF), randn(2200), Anchor(x, randn(2200)))
    expected = x.double() * rows[:, None] * matrix.scales + matrix.bias
    shares = randn(3)
    return Unscaled(x, rows, matrix, shares), expected + shares[:, None] * matrix.anchor.product


def test_scales_anchor_and_bias():
    product, expected = unscaled()
    assert_rows_close(scaled(product), expected)


@pytest.mark.gpu
@has_fp8
def test_an_fp8_product_gives_fp8_rows():
    product, y = unscaled()
    h, row = F.silu(y[:, :1100]) * y[:, 1100:], (randn(1100) / 33).to(HALF)
    codes, scales, shares = gated_activation(product, "silu", Anchor(row, row))
    torch.testing.assert_close(shares, (h @ row.double()).float(), rtol=1e-4, atol=1e-4)
    expected_codes, expected_scales = quantize_rows(h - shares[:, None] * row)
    torch.testing.assert_close(scales, expected_scales, rtol=1e-5, atol=0)
    assert (codes.float() != expected_codes.float()).float().mean() < 0.01  # near ties
