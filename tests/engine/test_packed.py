"""Layers that stay as their file has them."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.checkpoint.quant.base import packed_sizes
from flux2_te.checkpoint.whole_model import whole_model
from flux2_te.config.options import Options
from flux2_te.config.sampling import Sampling
from flux2_te.engine.decoder import Decoder
from flux2_te.engine.weights import packed, unpacking
from flux2_te.engine.weights.loading import blank_layer, fill_layer
from flux2_te.engine.weights.pinning import PinnedLayers
from flux2_te.engine.weights.streaming import StreamedLayers
from flux2_te.engine.weights.unpacking import Unpacker
from flux2_te.spec import resolve
from flux2_te.verify.accuracy import row_errors
from tests import quantized
from tests import references as ref
from tests.checkpoint import test_gguf_file as files
from tests.engine import pretend
from tests.engine.pretend import planned
from tests.engine.test_decoder import decoder_for, logits_and_tokens
from tests.kernels.devices import DEVICE, has_loops
from tests.verify.test_formats import FORMATS

KINDS = [files.Type[name] for name in ("Q8_0", "Q4_K", "Q5_1", "Q6_K", "F16", "Q4_0", "Q5_K")]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its layers differ in size, and some tensors have no kernel."""
    model = ref.random_model(**files.SIZES | {"num_hidden_layers": 5, "head_dim": 128})
    path = tmp_path_factory.mktemp("mixed") / "m.gguf"
    return files.write(path, model, "qwen3", byte_tokenizer(), KINDS)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_packed_layers_decode_to_the_loaded_ones(mixed, monkeypatch, precision):
    if DEVICE.type == "cpu":
        pretend.streams(monkeypatch)
    spec = resolve(Options(str(mixed), layers=(3,)))
    unpacker = Unpacker(DEVICE.type == "cuda", 9999)  # the interpreter would take minutes
    form = packed.Packed(spec.tensors, blank_layer(spec.config, precision, DEVICE), unpacker)
    sizes = [form.size(index) for index in range(3)]
    assert len(set(sizes)) > 1
    if precision == "fp32":  # a plan for fp16 does not count that the norms stay in fp32
        assert sizes == packed_sizes(spec.tensors, 4)
    kept, *buffers = torch.empty(3, max(sizes), dtype=torch.uint8, device=DEVICE)
    for read in form.reads(kept, 1):
        read()
    layers = StreamedLayers([None, kept, None], buffers, form, DEVICE, pinned := PinnedLayers())
    pinned.pin(form, [2], torch.empty(0, device=DEVICE).device)
    for index, layer in enumerate(layers):
        whole = fill_layer(blank_layer(spec.config, precision, DEVICE), spec.tensors, index)
        for name in ("qkv", "attention_out", "gate_up", "down"):
            assert torch.equal(getattr(layer, name).weight, getattr(whole, name).weight)
        assert torch.equal(layer.k_norm, whole.k_norm)
    form.unpack_into(layer := blank_layer(spec.config, precision, DEVICE), pinned.blocks[2], 2)
    assert torch.equal(layer.down.weight, whole.down.weight)
    assert torch.equal(layer.k_norm, whole.k_norm)


def decoded_on_the_host(monkeypatch):
    monkeypatch.setattr(Unpacker, "from_files", lambda _, tensors: tensors)
    planned(monkeypatch, packed=False, multiplies_packed=False)


@pytest.mark.gpu
@pytest.mark.parametrize(("streamed", "pinned", "unpacked"), [(0, 0, 2), (2, 0, 0), (5, 3, 0)])
@pytest.mark.parametrize(
    ("precision", "backend"), [*product(("bf16", "fp8"), ("triton", "torch")), ("fp16", "torch")]
)
def test_staying_packed_changes_no_bit(
    mixed, monkeypatch, precision, streamed, pinned, unpacked, backend
):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    flags = {"layers": (2, 5), "precision": precision, "batch_size": 2, "max_length": 128}
    prompts = [f"fox {n}" for n in range(7)]  # the last batch has few rows

    def embeds():
        return Encoder.load(mixed, backend=backend, **flags).encode(prompts).prompt_embeds

    with monkeypatch.context() as patch:
        decoded_on_the_host(patch)
        expected = embeds()
    assert torch.equal(embeds(), expected)
    how = {"streamed_layers": streamed, "pinned_layers": pinned, "unpacked_layers": unpacked}
    planned(monkeypatch, packed=True, graphs=False, **how)
    assert torch.equal(embeds(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["unpack.unpack", "packed_matmul.packed_matmul"])
def test_a_kernel_that_is_wrong_gives_way_to_torch(tmp_path, monkeypatch, caplog, kernel):
    monkeypatch.setattr(unpacking, "_checked", set())
    monkeypatch.setattr(f"flux2_te.kernels.{kernel}", lambda _, *rest: rest[:2][-1].fill_(1))
    plan = decoder_for(FORMATS["fp8"](tmp_path), batch_size=1).engine.plan
    assert (plan.backend, plan.unpacks_in_triton) == ("torch", False)
    assert "gives wrong values" in caplog.text


def test_a_device_that_is_not_cuda_gets_fp8_already_decoded(tmp_path, monkeypatch):
    """Apple's GPUs have no float8."""
    stored, devices = quantized.stored("float8_e4m3fn", 8, 16, tmp_path / "w"), []
    monkeypatch.setattr(type(stored), "_decode", lambda *a: devices.append(a[3].device.type))
    stored.read_into(torch.empty(8, 16, device="meta"))
    assert devices == ["cpu"]


def test_such_a_device_never_has_a_whole_matrix_decoded_on_the_host(tmp_path, monkeypatch):
    stored, sizes = quantized.stored("float8_e4m3fn", 8, 16, tmp_path / "w"), []
    monkeypatch.setattr("flux2_te.checkpoint.quant.base.DECODED_WHILE_LOADING", 64)
    monkeypatch.setattr(
        type(stored), "_decode", lambda *a: sizes.append(a[3].untyped_storage().nbytes())
    )
    stored.read_into(torch.empty(8, 16, device="meta"))
    assert sizes == [64 * 4] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", quantized.FILES)
def test_each_format_streams_packed_and_encodes_the_same(tmp_path, monkeypatch, kind):
    path = FORMATS[kind](tmp_path)

    def run():
        encoder = Encoder.load(path, layers=(1, 2), max_length=64, batch_size=1)
        return encoder.encode([f"{n} foxes" for n in range(5)]).prompt_embeds, encoder.embedder

    with monkeypatch.context() as patch:
        decoded_on_the_host(patch)
        expected, _ = run()
    has_kernels = kind in quantized.FILES_WITH_KERNELS
    planned(monkeypatch, packed=True, streamed_layers=2, pinned_layers=2, graphs=has_kernels)
    embeds, embedder = run()
    engine = embedder.engine()
    assert torch.equal(embeds, expected) and len(engine.graphs or ()) == has_kernels
    assert engine.weights.layers._pinned.size == sum(packed_sizes(embedder.spec.tensors, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("streamed", [0, 2])
@pytest.mark.parametrize("kind", quantized.FILES_WITH_KERNELS)
def test_text_from_packed_weights_is_as_exact_as_from_decoded_ones(
    tmp_path, monkeypatch, kind, streamed
):
    path, prompt = FORMATS[kind](tmp_path), [257, *range(20, 30)]
    with monkeypatch.context() as patch:
        planned(patch, streamed_layers=streamed, pinned_layers=streamed)
        decoder = decoder_for(path, batch_size=1)
    decoder.generate([prompt], Sampling(1))  # which also computes the first token's prefix cache
    decodes, layer = [], packed.Packed.layer
    monkeypatch.setattr(packed.Packed, "layer", lambda *a: decodes.append(a[2]) or layer(*a))
    ours, ids = logits_and_tokens(decoder, prompt, 12, monkeypatch)
    assert decodes == list(range(decoder.engine.config.depth))  # for the prompt alone
    assert len(decoder.engine.kept_graphs) == 1

    def logits(precision):
        other = decoder_for(path, precision=precision, backend="torch")
        ends = range(len(prompt), ids.shape[1] + 1)
        each = (logits_and_tokens(other, ids[0, :end].tolist(), 1, monkeypatch) for end in ends)
        return torch.cat([row for row, _ in each])

    decoded_on_the_host(monkeypatch)
    truth, peer = logits("fp32"), logits("bf16")
    assert row_errors(ours, truth).mean() <= 1.25 * row_errors(peer, truth).mean() < 0.1


@has_loops
@pytest.mark.skipif(DEVICE.type == "cuda", reason="a card runs the test above")
def test_the_interpreter_writes_the_same_tokens_from_packed_weights(tmp_path, monkeypatch):
    from flux2_te.kernels import packed_matmul

    pretend.streams(monkeypatch)
    monkeypatch.setattr(packed_matmul, "OUTPUTS", 256)  # the interpreter runs programs one by one
    path = FORMATS["int8"](tmp_path)
    expected = decoder_for(path).generate([[257, 9, 40]], Sampling(3))
    engine = decoder_for(path, backend="triton").engine
    form = packed.Packed(
        whole_model(open_checkpoint(str(path))).tensors, engine.weights.example, Unpacker(False)
    )
    count, pinned = engine.config.depth, PinnedLayers()
    buffers = list(torch.empty(2, form.size(0), dtype=torch.uint8))
    layers = StreamedLayers([None] * count, buffers, form, DEVICE, pinned)
    engine.weights = replace(engine.weights, layers=layers)
    engine.plan = replace(engine.plan, multiplies_packed=True)
    monkeypatch.setattr(form, "layer", None)
    assert Decoder(engine).generate([[257, 9, 40]], Sampling(3)) == expected
