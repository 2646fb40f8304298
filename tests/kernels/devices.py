import numpy
import pytest
import torch
import triton

from flux2_te.kernels.card import HOPPER_SHARED_BYTES, Card, card_of
from flux2_te.verify.accuracy import row_errors

ACTIVATIONS = {
    "silu": torch.nn.SiLU(),
    "gelu": torch.nn.GELU(),
    "gelu_tanh": torch.nn.GELU("tanh"),
    "relu": torch.nn.ReLU(),
}
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CARD = card_of(DEVICE)
# The interpreter's bf16 arithmetic is garbage, so fp16 stands in for it there.
HALF = torch.bfloat16 if ON_GPU else torch.float16
# With few multiprocessors, small inputs reach the persistent loops and the large-batch choices.
SMALL_HOPPER = Card(90, HOPPER_SHARED_BYTES, 3)

has_loops = pytest.mark.skipif(
    not ON_GPU
    and triton.__version__.startswith("3.6")
    and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0",
    reason="with NumPy 2.4, Triton 3.6's interpreter crashes on run-time loop bounds",
)
has_hopper = pytest.mark.skipif(ON_GPU and not CARD.hopper, reason="needs Hopper")
has_fp8 = pytest.mark.skipif(
    CARD.capability < 89, reason="needs sm_89; the interpreter rounds FP8 differently"
)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_rows_close(ours, truth):
    """To about two roundings in `ours`' type, in the worst row."""
    limit = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}[ours.dtype]
    assert ours.shape == truth.shape
    assert row_errors(ours, truth).max() <= limit
