"""Decoding on a card against the host's decoders, which the formats' own libraries vouch for."""

from contextlib import contextmanager

import pytest
import torch

from flux2_te.checkpoint.host_tensor import HostTensor
from flux2_te.config.options import Options
from flux2_te.engine.weights.loading import table_reads
from flux2_te.engine.weights.unpacking import Unpacker, coded
from flux2_te.planning.needs import DECODING_BYTES
from flux2_te.spec import resolve
from tests import quantized
from tests.kernels.devices import DEVICE, HALF, has_loops
from tests.verify.test_formats import FORMATS

CASES = [(kind, 9, 768, 0) for kind in quantized.KINDS]
CASES += [(kind, 133, 203, 0) for kind in quantized.KINDS[:7]] + [("Q4_K", 32, 256, 16)]
CASES += [("int8 convrot 256", 3, 2560, 0), ("int8 convrot 64", 3, 2240, 0)]


def assert_same_bits(ours, theirs):
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert torch.equal(*(each.nan_to_num().view(torch.uint8) for each in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("kind", "rows", "width", "head"), CASES)
@pytest.mark.parametrize(
    "unpacker", [Unpacker(True), Unpacker(False, 1100)], ids=["kernel", "torch"]
)
def test_every_bit(tmp_path, unpacker, kind, rows, width, head, dtype):
    stored = quantized.stored(kind, rows, width, tmp_path / "w", head)
    source = unpacker.from_files({"w": stored})["w"]
    assert source is not stored and stored.has_kernel
    room = torch.ones(rows + 1, width, dtype=dtype, device=DEVICE)
    source.read_into(room[:rows])
    by_number = torch.empty(rows, width)
    stored.table().take(list(range(rows)), by_number)
    assert_same_bits(room[:rows].cpu(), by_number.to(dtype))
    assert (room[rows] == 1).all()


def test_a_damaged_scale_of_short_codes_is_not_lost(tmp_path):
    stored = quantized.stored("w4a8", 3, 256, tmp_path / "w")
    parts = [part.read() for part in stored.parts]
    parts[1].view(torch.uint8)[1, 5] = 127  # NaN
    stored.decode_into(parts, values := torch.empty(3, 256))
    assert values.isnan().any(1).tolist() == [False, True, False]


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("kind", quantized.FILES)
def test_each_format_decodes_on_the_card_and_never_waits_for_it(tmp_path, kind):
    tensors = resolve(Options(str(FORMATS[kind](tmp_path)), layers=(1,))).tensors
    stored = tensors["layers.0.mlp.down_proj.weight"]
    source = Unpacker(False, 5000).source(stored, [part.read().cuda() for part in stored.parts])
    values, in_pieces = torch.empty(2, *stored.shape, device="cuda")
    source.read_into(values)  # which sends its tables
    with never_waiting():
        source.read_into(values)
    for read in table_reads(stored, in_pieces):
        read()
    assert torch.equal(values.cpu(), stored.read()) and torch.equal(in_pieces, values)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", quantized.KINDS)
def test_a_decoder_in_torch_keeps_to_the_memory_that_is_planned_for_it(tmp_path, kind):
    stored = quantized.stored(kind, 2048, 1024, tmp_path / "w")
    source = Unpacker(False, 2**19).source(stored, [part.read().cuda() for part in stored.parts])
    values = torch.empty(stored.shape, dtype=torch.bfloat16, device="cuda")
    source.read_into(values)  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    source.read_into(values)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= 2**19 * DECODING_BYTES + 2**21  # cuBLASLt may take a little each time


@has_loops
@pytest.mark.parametrize(("kind", "rows", "width", "head"), [*CASES, ("Q6_K", 5, 1280, 0)])
def test_products_straight_from_packed_weights(tmp_path, kind, rows, width, head):
    from flux2_te.kernels.packed_matmul import packed_matmul

    rows = rows if head or DEVICE.type == "cuda" else min(rows, 5)  # the interpreter is slow
    stored = quantized.stored(kind, rows, width, tmp_path / "w", head)
    parts = [part.read() for part in stored.parts]
    for part in parts:  # or every sum would be NaN or infinite
        if part.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            part.view(torch.uint8).bitwise_and_(0b10111111)
    if kind == "mxfp8":
        parts[1].clamp_(120, 130)
    stored.decode_into(parts, weight := torch.empty(rows, width))
    plain, bias = torch.randn(3, width).to(HALF), torch.randn(rows).to(HALF)
    pieces = [
        (coded(stored, [part.to(DEVICE) for part in parts]), bias.to(DEVICE)),
        (coded(HostTensor(plain), [plain.to(DEVICE)]), None),
    ]
    x = torch.randn(2, width).to(HALF)
    terms = x.double()[:, None] * torch.cat([weight, plain]).double()
    exact = terms.sum(2) + torch.cat([bias, torch.zeros(3)])
    for add in (False, True):
        out = torch.ones(3, rows + 3, device=DEVICE)
        packed_matmul(pieces, x.to(DEVICE), out[:2], add)
        assert ((out[:2].cpu() - int(add) - exact).abs() <= 1e-5 * (1 + terms.norm(dim=2))).all()
        assert (out[2] == 1).all()
