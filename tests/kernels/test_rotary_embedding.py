"""`rotary_embedding`, against complex multiplication and against other libraries' own rotary."""

import random

import pytest
import torch
from torch.autograd import forward_ad

from flux2_te import Flux2TEError
from flux2_te.kernels import rotary_embedding, rotary_tables
from tests.kernels.devices import CARD, DEVICE, ON_GPU


def by_complex_numbers(x, cos, sin, interleaved):
    x, cos, sin = (tensor.cpu().double() for tensor in (x, cos, sin))
    pairs = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = torch.view_as_real(torch.complex(*pairs) * (cos + 1j * sin))
    return (turned if interleaved else turned.transpose(-1, -2)).flatten(-2)


def assert_rounded_once(ours, truth):
    half_a_step = torch.finfo(ours.dtype).eps / 2
    torch.testing.assert_close(ours.cpu().double(), truth, rtol=half_a_step, atol=2e-6)


def scattered(rng, shape, dtype, device):
    """A view with its axes in any order in memory, and with gaps and an offset."""
    if rng.random() < 0.3:
        return torch.randn(shape).to(device, dtype)
    order = rng.sample(range(len(shape)), len(shape))
    cuts = [slice(rng.randint(0, 1), None, rng.randint(1, 2)) for _ in shape]
    sizes = [shape[axis] * cut.step + cut.start for axis, cut in zip(order, cuts, strict=True)]
    view = torch.randn(sizes).to(device, dtype)[tuple(cuts)]
    return view.permute([order.index(axis) for axis in range(len(shape))])


@pytest.mark.parametrize("seed", range(60))
def test_any_layout_and_any_broadcast(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lead = [rng.randint(1, 5) for _ in range(seed % 6)]
    half = rng.choice([1, 3, 8, 20, 36, 64] if len(lead) > 2 else [1, 5, 64, 1100])
    types = [torch.float32, torch.float16] + [torch.bfloat16] * ON_GPU

    def some_axes(last, keep):
        axes = [size if rng.random() < keep else 1 for size in lead]
        return [*axes[rng.randint(0, len(lead)) if rng.random() > keep else 0 :], last]

    x = scattered(rng, some_axes(2 * half, 0.9), rng.choice(types), device)
    cos, sin = (
        scattered(rng, some_axes(rng.choice([half] * 7 + [1]), 0.6), rng.choice(types), device)
        for _ in range(2)
    )
    before, interleaved = x.clone(), rng.random() < 0.5
    out = rotary_embedding(x, cos, sin, interleaved)
    assert out.dtype == x.dtype and out.is_contiguous() and torch.equal(x, before)
    assert_rounded_once(out, by_complex_numbers(x, cos, sin, interleaved))


def test_one_layout_at_other_alignments_and_types(device):
    cos, sin = rotary_tables(16, 5, 1e4, device=device)["default"]
    for offset, dtype in [(0, torch.float32), (1, torch.float32), (0, torch.float16)] * 2:
        x = torch.randn(80 + offset).to(device, dtype)[offset:].view(5, 16)
        assert_rounded_once(rotary_embedding(x, cos, sin), by_complex_numbers(x, cos, sin, True))


def test_bf16_is_rounded_once():
    torch.manual_seed(0)
    x = torch.randn(2, 300, 8, 128).to(DEVICE, torch.bfloat16)
    cos, sin = (t[:, None] for t in rotary_tables(128, 300, 1e4, device=DEVICE)["default"])
    for interleaved in (True, False):
        out = rotary_embedding(x, cos, sin, interleaved)
        assert_rounded_once(out, by_complex_numbers(x, cos, sin, interleaved))


def test_it_is_fluxs_rotary_by_default_and_qwens_with_halves(device):
    from diffusers.models.embeddings import apply_rotary_emb
    from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

    torch.manual_seed(0)
    x = torch.randn(2, 37, 3, 16, device=device).transpose(1, 2)
    cos, sin = rotary_tables(16, 37, 1e4, device=device)["default"]
    flux = apply_rotary_emb(x, [table.repeat_interleave(2, -1) for table in (cos, sin)])
    torch.testing.assert_close(rotary_embedding(x, cos, sin), flux)
    qwen = apply_rotary_pos_emb(x, x, *(table.repeat(1, 1, 2) for table in (cos, sin)))[0]
    torch.testing.assert_close(rotary_embedding(x, cos, sin, interleaved=False), qwen)


def test_what_a_kernel_cannot_see_takes_the_twin(monkeypatch):
    monkeypatch.setattr("flux2_te.kernels.public.ops._triton_card", lambda _: CARD)
    x, turns = torch.randn(3, 8, device=DEVICE), torch.randn(3, 4, device=DEVICE) * 1j
    back = turns.exp().conj()
    expected = by_complex_numbers(x, back.real, back.imag, True)
    assert_rounded_once(rotary_embedding(x, back.real, back.imag), expected)
    cos, sin = back.real, back.imag.resolve_neg()
    with forward_ad.dual_level():
        out = rotary_embedding(forward_ad.make_dual(x, x), cos, sin)
        assert_rounded_once(forward_ad.unpack_dual(out).tangent, expected)
    compiled = torch.compile(rotary_embedding, backend="eager", fullgraph=True)
    assert_rounded_once(compiled(x, cos, sin), expected)


def test_no_rows_and_gradients():
    cos, sin = rotary_tables(4, 3, 1e4, device=DEVICE)["default"]
    assert rotary_embedding(cos.new_ones(0, 3, 4), cos, sin).shape == (0, 3, 4)
    x = cos.new_ones(3, 4).requires_grad_()
    rotary_embedding(x, cos, sin).sum().backward()
    torch.testing.assert_close(x.grad, rotary_embedding(torch.ones_like(x), cos, -sin))


@pytest.mark.parametrize(
    ("x", "cos", "message"),
    [
        (torch.ones(3, 7), torch.ones(3, 3), r"head_dim must be even.*\[3, 7\]"),
        (torch.ones(3, 0), torch.ones(3, 0), "even and positive"),
        (torch.ones(3, 8), torch.ones(3, 8), r"cos \[3, 8\].*do not broadcast.*\[3, 4\] pairs"),
        (torch.ones(3, 2, 8), torch.ones(3, 4), "do not broadcast"),
        (torch.ones(3, 2), torch.ones(3, 4), "do not broadcast"),
        (torch.ones(3, 8).double(), torch.ones(3, 4), "fp32, fp16 or bf16.*float64"),
        (torch.ones(()), torch.ones(1), "with an axis"),
        (torch.ones(3, 8), torch.ones(3, 4).long(), "cos must be a tensor of floats"),
        (torch.ones(3, 8), torch.ones(3, 4).numpy(), "not a ndarray"),
        (torch.ones(3, 8), torch.ones(3, 4, device="meta"), "cos is on meta, and x is on cpu"),
    ],
)
def test_refusals(x, cos, message):
    with pytest.raises(Flux2TEError, match=message):
        rotary_embedding(x, cos, cos)


@pytest.mark.gpu
def test_tables_are_not_copied():
    x = torch.ones(64, 512, 8, 64, device="cuda", dtype=torch.bfloat16).transpose(1, 2)
    cos, sin = rotary_tables(64, 512, 1e4, device="cuda")["default"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = rotary_embedding(x, cos, sin)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize("head", [2, 128])
def test_offsets_past_32_bits(head):
    x = torch.empty(2**32 // head + 77, head, device="cuda", dtype=torch.float16)
    x[-100:].normal_()
    cos, sin = torch.rand(2, head // 2, device="cuda")
    out = rotary_embedding(x, cos, sin)[-100:]
    assert_rounded_once(out, by_complex_numbers(x[-100:], cos, sin, True))


def test_an_old_triton_is_named_in_the_warning(monkeypatch, caplog):
    from flux2_te.kernels.card import Card
    from flux2_te.kernels.public import ops

    monkeypatch.setattr(ops, "card_of", lambda _: Card(89, 99 * 1024, 100))
    monkeypatch.setattr(ops, "probe_triton", lambda _: None)
    monkeypatch.setattr(ops, "old_triton", lambda: True)
    monkeypatch.setattr(ops, "triton_release", lambda: "triton 3.1.0")
    assert ops._triton_card.__wrapped__(torch.device("cuda")) is None
    assert "triton 3.1.0 is older than 3.6" in caplog.text
