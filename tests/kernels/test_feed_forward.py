"""`feed_forward` and its loader, against transformers' own blocks with trained weights."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from flux2_te import Flux2TEError
from flux2_te.kernels import feed_forward, load_feed_forward
from flux2_te.verify.accuracy import row_errors
from tests.kernels.devices import (
    ACTIVATIONS,
    DEVICE,
    HALF,
    SMALL_HOPPER,
    assert_rows_close,
)

NAMES = ("gelu", "gelu_tanh", "relu")


def block(inputs, hidden, outputs, dtype, device):
    shapes = [(hidden, inputs), (hidden,), (outputs, hidden), (outputs,)]
    return [(torch.randn(s) / s[-1] ** (len(s) / 2 - 0.5)).to(device, dtype) for s in shapes]


def exact(x, *weights, name):
    x, w1, b1, w2, b2 = (t if t is None else t.double() for t in (x, *weights))
    return F.linear(ACTIVATIONS[name](F.linear(x, w1, b1)), w2, b2)


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_bias_and_layout(device, seed):
    rng, name = random.Random(seed), NAMES[seed % 3]
    torch.manual_seed(seed)
    inputs, hidden, outputs = rng.choice([(7, 33, 50), (64, 1100, 64), (64, 256, 80)])
    dtype = rng.choice([torch.float32, HALF])
    weights = block(inputs, hidden, outputs, dtype, device)
    for slot in (0, 2):
        if rng.random() < 0.3:
            weights[slot] = weights[slot].T.contiguous().T
        weights[slot + 1] = rng.choice([None, weights[slot + 1], weights[slot + 1].repeat(2)[::2]])
    x = torch.randn(*rng.choice([(), (5,), (2, 3, 4)]), 2 * inputs).to(device, dtype)
    x = x[..., rng.choice([slice(0, None, 2), slice(inputs, None)])]
    with torch.autocast(device.type, enabled=seed % 2 == 0):
        out = feed_forward(x, *weights, activation=name)
    assert out.dtype == dtype
    assert_rows_close(out, exact(x, *weights, name=name))


@pytest.mark.parametrize("name", NAMES)
def test_hoppers_fused_matmul(monkeypatch, name):
    """Launches of one shape in turn, where a variant that was kept must not serve another."""
    monkeypatch.setattr("flux2_te.kernels.public.ops._triton_card", lambda _: SMALL_HOPPER)
    monkeypatch.setattr("flux2_te.kernels.public.feed_forward.activate_in_place", None)
    torch.manual_seed(0)
    kinds = [(HALF, True, 0), (HALF, False, 0), (HALF, True, 1), (torch.float16, True, 0)]
    for dtype, bias, offset in kinds * 2:
        w1, b1, w2, b2 = block(192, 256, 40, dtype, DEVICE)
        x = torch.randn(150 * 192 + offset).to(DEVICE, dtype)[offset:].view(3, 50, 192)
        weights = w1, b1 if bias else None, w2, b2
        assert_rows_close(feed_forward(x, *weights, name), exact(x, *weights, name=name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_berts_shape(name, dtype):
    torch.manual_seed(0)
    weights, x = block(768, 3072, 768, dtype, DEVICE), torch.randn(4096, 768).to(DEVICE, dtype)
    assert_rows_close(feed_forward(x, *weights, name), exact(x, *weights, name=name))


def test_no_rows_and_gradients():
    weights = block(4, 8, 3, torch.float32, DEVICE)
    assert feed_forward(torch.ones(2, 0, 4, device=DEVICE), *weights).shape == (2, 0, 3)
    weights[0].requires_grad_()
    x = torch.randn(5, 4, device=DEVICE)
    ours, theirs = feed_forward(x, *weights), exact(x, *weights, name="gelu")
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weights[0]) for y in (ours, theirs)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w1": torch.ones(4, 8)}, r"w1 must be \[outputs, 4\], as in nn.Linear, not \[4, 8\]"),
        ({"w2": torch.ones(8, 3)}, r"w2 must be \[outputs, 8\]"),
        ({"b1": torch.ones(1)}, r"b1 must be \[8\]"),
        ({"b2": torch.ones(3).half()}, "b2 must be a tensor of x's torch.float32"),
        ({"w2": None}, "w2 must be a tensor"),
        ({"activation": "swish"}, "gelu, gelu_tanh, relu"),
    ],
)
def test_refusals(change, message):
    weights = dict(zip(("w1", "b1", "w2", "b2"), block(4, 8, 3, torch.float32, "cpu"), strict=True))
    with pytest.raises(Flux2TEError, match=message):
        feed_forward(torch.ones(2, 4), **weights | change)


def trained(name, **settings):
    from transformers import AutoModel

    try:
        return AutoModel.from_pretrained(name, **settings).eval().requires_grad_(False)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {type(error).__name__}")


def passing_through(model, inputs, ends):
    """For each (first, last) module, what went into the first and came out of the last."""
    seen = []
    for first, last in ends:
        first.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
        last.register_forward_hook(lambda _, __, y: seen.append(y))
    model(**inputs)
    return list(zip(seen[0::2], seen[1::2], strict=True))


def assert_blocks_agree(checkpoint, prefix, activation, seen, device):
    assert len(seen) == 12
    for layer, (x, expected) in enumerate(seen):
        weights = load_feed_forward(checkpoint, f"{prefix}.{layer}", device=device)
        out = feed_forward(x.to(device), *weights, activation=activation)
        assert row_errors(out.cpu(), expected).max() < 1e-5


def test_trained_bert(device):
    from transformers import AutoTokenizer

    model = trained(name := "google-bert/bert-base-uncased")
    inputs = AutoTokenizer.from_pretrained(name)("a red fox in the snow", return_tensors="pt")
    ends = [(layer.intermediate, layer.output.dense) for layer in model.encoder.layer]
    seen = passing_through(model, inputs, ends)
    assert_blocks_agree(name, "bert.encoder.layer", "gelu", seen, device)


def test_the_docs_example():
    trained("google-bert/bert-base-uncased")  # or skip
    page = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
    exec(page.partition("```python")[2].partition("```")[0], names := {})
    assert names["q"].shape == (2, 32, 512, 128) and names["y"].shape == (2, 77, 768)


@pytest.mark.parametrize(("ours", "theirs"), [("gelu", "gelu"), ("gelu_tanh", "gelu_pytorch_tanh")])
def test_trained_dinov2(device, ours, theirs):
    model = trained(name := "facebook/dinov2-small", hidden_act=theirs)
    inputs = {"pixel_values": torch.randn(1, 3, 42, 42, generator=torch.manual_seed(0))}
    blocks = [module for path, module in model.named_modules() if path.endswith(".mlp")]
    seen = passing_through(model, inputs, zip(blocks, blocks, strict=True))
    assert_blocks_agree(name, "encoder.layer", ours, seen, device)
