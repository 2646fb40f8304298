"""The CPU's matmuls against NumPy's, on whatever CPU this is or is made to pass for."""

import os
import random

import numpy as np
import pytest
import torch

from flux2_te.model import cpu_int8, cpu_matmul, int8
from flux2_te.planning import cpu
from flux2_te.verify.accuracy import row_errors

needs_int8 = pytest.mark.skipif(not cpu.has_onednn(), reason="INT8 needs an x86 CPU")


def unaligned(tensor):
    """A copy that begins one value after a boundary, as a tensor in a file may."""
    room = tensor.new_empty(tensor.numel() + 1)
    return room[1:].view(tensor.shape).copy_(tensor)


def random_sides(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows = draw.choice([1, 1, 2, 5, 64, 65, 130])
    return rows, draw.randint(1, 300), draw.choice([2, 7, 48, 256, 1030])


def exact_product(x, weight):
    return torch.from_numpy(x.double().numpy() @ weight.double().numpy().T)


def test_the_cpu_is_seen_as_what_it_stands_in_for():
    expected = os.environ.get("FLUX2_TE_TEST_CPU")
    if expected is None:
        pytest.skip("`test_older_cpus.py` runs this file for each kind of CPU")
    assert f"{cpu.has_bf16()} {cpu.int8_matmul().name}" == expected


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_fp32_is_exact_from_any_stored_type(seed, stored, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_CONVERTED_AT_ONCE", 1)
    rows, outputs, width = random_sides(seed)
    x = torch.rand(rows, width)
    weight = unaligned(torch.rand(outputs, width).to(stored))
    product = cpu_matmul.linear(x, weight)
    assert product.dtype == torch.float32 and product.is_contiguous()
    assert row_errors(product, exact_product(x, weight)).max() < 1e-5


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_bf16_sums_in_fp32(seed, stored):
    rows, outputs, width = random_sides(seed)
    x = torch.rand(rows, width).bfloat16()
    weight = unaligned(torch.rand(outputs, width).bfloat16().to(stored))
    product = cpu_matmul.linear(x, weight)
    assert product.dtype == torch.bfloat16
    torch.testing.assert_close(product.double(), exact_product(x, weight), rtol=2**-8, atol=1e-6)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="one row is widened like any others")
@pytest.mark.parametrize(("rows", "may_round", "is_rounded"), [(1, 1, 1), (1, 0, 0), (2, 1, 0)])
def test_only_one_row_is_rounded_and_only_if_it_may_be(rows, may_round, is_rounded):
    torch.manual_seed(0)
    x = torch.randn(rows, 64)
    weight = torch.randn(96, 64).bfloat16()
    error = row_errors(cpu_matmul.linear(x, weight, may_round), exact_product(x, weight)).max()
    assert (1e-4 < error < 1e-2) if is_rounded else error < 1e-6


@pytest.mark.skipif(torch.__version__ < "2.6", reason="one row is widened like any others")
@pytest.mark.parametrize("is_on", [True, False])
def test_one_row_avoids_onednn_and_leaves_the_hosts_switch_as_it_was(monkeypatch, is_on):
    monkeypatch.setattr(cpu_matmul.cpu, "has_bf16", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_on)
    seen = []

    def failing(*_):
        seen.append(torch.backends.mkldnn.enabled)
        raise ZeroDivisionError

    monkeypatch.setattr(cpu_matmul.F, "linear", failing)
    with pytest.raises(ZeroDivisionError):
        cpu_matmul.linear(torch.ones(1, 64).bfloat16(), torch.ones(96, 64).bfloat16())
    assert seen == [False] and torch.backends.mkldnn.enabled == is_on


def extreme_weight(outputs, width):
    """Whole rows of each extreme, which saturate 16 bits soonest, and then random ones."""
    weight = torch.randint(-128, 128, (outputs + 2, width), dtype=torch.int8)
    weight[0] = 127
    weight[1] = -128
    return unaligned(weight)


def extreme_rows(rows, width):
    """Rotating these again gives rows of equal size, of which the first has one sign."""
    signs = torch.randn(rows, width).sign()
    signs[0] = 1
    return int8.rotated(signs)


@needs_int8
@pytest.mark.parametrize("seed", range(24))
def test_int8_sums_are_exact(seed, monkeypatch):
    monkeypatch.setattr(cpu_int8, "_SHIFTED_AT_ONCE", 1)
    rows, outputs, width = random_sides(seed)
    x = extreme_rows(rows, width) if seed % 2 else torch.randn(rows, width)
    codes, _ = int8.quantize_rows(x, small_pairs=cpu_int8.needs_small_pairs())
    weight = extreme_weight(outputs, width)
    np.testing.assert_array_equal(
        cpu_int8.sums(codes, weight), exact_product(codes, weight).float()
    )


@needs_int8
@pytest.mark.parametrize("seed", range(12))
def test_packed_int8_sums_are_exact(seed):
    rows, outputs, width = random_sides(seed)
    width = min(width, 256)  # beyond which sums with the rows' offset round to fp32
    codes, _ = int8.quantize_rows(extreme_rows(rows, width))
    weight = extreme_weight(outputs, width)
    sums = cpu_int8.PackedWeight(weight).sums(codes)
    np.testing.assert_array_equal(sums, exact_product(codes, weight).float())


def test_small_pairs_cost_less_than_a_whole_bit():
    x = torch.randn(64, 2560, generator=torch.Generator().manual_seed(0))

    def error(**how):
        codes, scales = int8.quantize_rows(x, **how)
        return row_errors(codes * scales[:, None], int8.rotated(x)).mean()

    assert error() < error(small_pairs=True) < 0.7 * 2 * error()  # a bit fewer doubles the error
