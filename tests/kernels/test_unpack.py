"""The decoding kernel against the host's decoders, which the formats' own libraries vouch for."""

import pytest
import torch

from flux2_te.runtime.weights.packed import decoded_by_kernels
from tests import quantized
from tests.kernels.devices import DEVICE, HALF

CASES = [(kind, 9, 768, 0) for kind in quantized.KINDS]
CASES += [(kind, 133, 203, 0) for kind in quantized.KINDS[:7]] + [("Q4_K", 32, 256, 16)]
CASES += [("int8 convrot 256", 3, 2560, 0), ("int8 convrot 64", 3, 2240, 0)]


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("kind", "rows", "width", "head"), CASES)
def test_every_bit(tmp_path, kind, rows, width, head, dtype):
    stored = quantized.stored(kind, rows, width, tmp_path / "w", head)
    source = decoded_by_kernels({"w": stored}, DEVICE, dtype)["w"]
    assert source is not stored
    room = torch.ones(rows + 1, width, dtype=dtype, device=DEVICE)
    source.read_into(room[:rows])
    ours, theirs = room[:rows].cpu(), stored.read().to(dtype)
    assert torch.equal(ours.isnan(), theirs.isnan()) and (room[rows] == 1).all()
    assert torch.equal(*(each.nan_to_num().view(torch.uint8) for each in (ours, theirs)))
