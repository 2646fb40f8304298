"""Our decoders for GGUF's blocks against the `gguf` package, on bytes that reach every code."""

import numpy as np
import pytest
import torch

from flux2_te.checkpoint.containers.gguf_file import TYPES
from tests.kernels.devices import DEVICE

gguf = pytest.importorskip("gguf")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales may be NaN or overflow
@pytest.mark.parametrize("count", [1, 600])
@pytest.mark.parametrize("name", TYPES)
def test_every_bit(name, count):
    from flux2_te.checkpoint.quant.gguf_blocks import decode_blocks

    if name not in gguf.GGMLQuantizationType.__members__:
        pytest.skip(f"this gguf has no {name}")
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(count).integers(0, 256, (count, size), np.uint8)
    theirs = torch.from_numpy(gguf.dequantize(blocks, kind))
    for dtype in (torch.float32, torch.bfloat16):
        ours = torch.ones(count, values, dtype=dtype, device=DEVICE)
        decode_blocks(name, torch.from_numpy(blocks).to(DEVICE), ours)
        torch.testing.assert_close(ours.cpu(), theirs.to(dtype), rtol=0, atol=0, equal_nan=True)
