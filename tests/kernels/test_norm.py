import pytest
import torch
import torch.nn.functional as F

from flux2_te.kernels import norm
from flux2_te.model.forward import Residual, Unscaled
from flux2_te.model.fp8 import quantize_rows
from flux2_te.model.weights import Anchor, Matrix
from tests.kernels.devices import CARD, HALF, assert_rows_close, has_fp8, randn


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("width", [7, 576, 2560])
def test_rms_norm(dtype, width):
    torch.manual_seed(width)
    x, norm_weight = randn(5, width, dtype=dtype), randn(width, dtype=dtype)
    x[1] *= 5000  # squares that overflow fp16
    x[2] *= 1e-3  # where eps matters
    x[3] = 0
    expected = F.rms_norm(x.double(), (width,), norm_weight.double(), 1e-5)
    assert_rows_close(norm.rms_norm(Residual(x), norm_weight, 1e-5), expected)


def test_a_pending_addition_is_made_once_whether_or_not_it_is_read_first():
    torch.manual_seed(0)
    x, product, norm_weight = (
        randn(5, 72, dtype=HALF),
        randn(5, 72, dtype=HALF),
        randn(72, dtype=HALF),
    )
    matrix = Matrix(x, randn(72, dtype=HALF), randn(72), Anchor(norm_weight, randn(72)))
    pending = Unscaled(product, randn(5), matrix, randn(5))
    fused, apart = Residual(x.clone(), pending), Residual(x.clone(), pending)
    scaled = product * pending.row_scales[:, None] * matrix.scales
    scaled += pending.shares[:, None] * matrix.anchor.product
    assert_rows_close(norm.settle(apart), x + scaled + matrix.bias)
    assert torch.equal(*(norm.rms_norm(each, norm_weight, 1e-6) for each in (fused, apart)))
    assert torch.equal(norm.settle(fused), apart.total)


@pytest.mark.parametrize("normed", [False, True])
def test_fp8_scales_and_shares(normed):
    torch.manual_seed(0)
    x, norm_weight = randn(4, 80, dtype=HALF), randn(80, dtype=HALF) if normed else None
    wide = F.rms_norm(x.float(), (80,), norm_weight.float(), 1e-6) if normed else x.float()
    if torch.cuda.is_available() and CARD.capability < 89:
        pytest.skip("needs sm_89")
    scales = norm.quantize(Residual(x), norm_weight, 1e-6)[1]
    torch.testing.assert_close(scales, wide.abs().amax(1) / 448, rtol=1e-5, atol=0)
    row = F.normalize(wide[0] + randn(80), dim=0).to(HALF)
    _, scales, shares = norm.quantize(Residual(x), norm_weight, 1e-6, Anchor(row, row))
    torch.testing.assert_close(shares, (wide.double() @ row.double()).float())
    torch.testing.assert_close(scales * 448, (wide - shares[:, None] * row).abs().amax(1))


@pytest.mark.gpu
@has_fp8
def test_fp8_codes_are_torchs():
    torch.manual_seed(0)
    x = randn(64, 9728, dtype=HALF)
    x[0], x[1, 5] = 0, 26000
    ours, theirs = norm.quantize(Residual(x), None, 0.0)[0], quantize_rows(x)[0]
    steps = (ours.view(torch.uint8).int() - theirs.view(torch.uint8).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 0.01  # ties may fall either way
