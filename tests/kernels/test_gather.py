import numpy as np
import pytest
import torch

from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.kernels import gather
from flux2_te.model.torch_ops import TorchOps
from tests.kernels.devices import DEVICE, randn

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
BOTH = {"kernel": gather.gather_rows, "twin": TorchOps(SHAPES["tiny"]).gather_rows}


@pytest.fixture(params=BOTH)
def gather_rows(request):
    return BOTH[request.param]


@pytest.mark.parametrize("seed", range(9))
def test_rows_are_gathered_with_their_bits_and_unused_rows_do_not_count(gather_rows, seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 3]
    count, taps, prompts, length = rng.integers(2, 6, 4).tolist()
    torch.manual_seed(seed)
    rows = randn(count, taps, [7, 64, 2560][seed // 3], dtype=dtype)
    rows[0], rows[1, 0, 0] = torch.nan, -torch.finfo(dtype).max
    sources = rng.integers(1, count, (prompts, length), np.int32)
    out, peaks = gather_rows(rows, torch.from_numpy(sources).to(DEVICE))
    expected = rows.float().cpu().numpy()[sources].reshape(prompts, length, -1)
    np.testing.assert_array_equal(out.float().cpu(), expected)
    assert out.dtype == dtype and peaks.isfinite().tolist() == [True] * prompts


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_peak_shows_a_value_wherever_it_lies_and_nan_before_infinity(gather_rows, dtype, value):
    torch.manual_seed(0)
    rows = randn(12, 3, 2561, dtype=dtype)
    rows[0, 0, 0] = rows[5, 2, -1] = rows[6, 1, 1000] = rows[8, 1, 17] = value
    rows[7, 2, 5] = rows[8, 1, 16] = torch.inf
    sources = torch.arange(12, dtype=torch.int32, device=DEVICE).view(6, 2)
    found = gather_rows(rows, sources)[1].float().cpu().numpy()
    np.testing.assert_array_equal(found[[0, 2, 3, 4]], abs(value))
    assert np.isfinite(found[[1, 5]]).all()
