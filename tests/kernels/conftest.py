"""These tests run on the GPU where there is one, and in Triton's interpreter elsewhere."""

from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture(params=["triton", "twin"])
def device(request, monkeypatch):
    """Where the public ops take each path. With no GPU, the interpreter is Triton's."""
    from tests.kernels.devices import CARD, DEVICE

    if request.param == "twin":
        return torch.device("cpu")
    if DEVICE.type == "cpu":
        monkeypatch.setattr("flux2_te.kernels.public.ops._triton_card", lambda _: CARD)
    for twin in ("rotary_embedding", "feed_forward"):
        monkeypatch.setattr(f"flux2_te.model.torch_ops.{twin}", None)
    return DEVICE
