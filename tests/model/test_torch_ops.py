import numpy as np
import pytest
import torch

from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.model.torch_ops import TorchOps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, -99.0, 99.0])
def test_a_peak_shows_a_value_wherever_it_lies(dtype, value):
    generator, places = torch.Generator().manual_seed(0), [0, 17, 40_000, 70_002]
    rows = torch.randn(len(places) + 1, 70_003, generator=generator).to(dtype)
    rows[range(len(places)), places] = value
    expected = np.abs(rows.float().numpy()).max(1)
    _, peaks = TorchOps(SHAPES["tiny"]).gather_rows(rows[:, None], torch.arange(len(rows))[:, None])
    np.testing.assert_array_equal(peaks.float().numpy(), expected)
