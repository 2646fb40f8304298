"""Layers that stay as their file has them."""

from dataclasses import replace

import pytest
import torch

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.checkpoint.quant.base import packed_sizes
from flux2_te.config.options import Options
from flux2_te.planning.plan import Machine
from flux2_te.runtime.weights import packed, placement
from flux2_te.runtime.weights.loading import blank_layer, fill_layer
from flux2_te.runtime.weights.streaming import StreamedLayers
from flux2_te.spec import Spec, resolve
from tests import quantized
from tests import references as ref
from tests.checkpoint import test_gguf_file as files
from tests.kernels.devices import DEVICE
from tests.runtime import pretend
from tests.verify.test_formats import FORMATS

KINDS = [files.Type[name] for name in ("Q8_0", "Q4_K", "Q5_1", "Q6_K", "F16", "Q4_0", "Q5_K")]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its layers differ in size, and some tensors have no kernel."""
    model = ref.random_model(**files.SIZES | {"num_hidden_layers": 5, "head_dim": 128})
    path = tmp_path_factory.mktemp("mixed") / "m.gguf"
    return files.write(path, model, "qwen3", byte_tokenizer(), KINDS)


def test_packed_layers_decode_to_the_loaded_ones(mixed, monkeypatch):
    if DEVICE.type == "cpu":
        pretend.streams(monkeypatch)

        def on_host(stored, parts, target):  # the interpreter would take minutes
            codes, rows = parts[0].view(stored.parts[0].shape), torch.arange(len(target))
            target.copy_(stored._decode([codes], rows, DEVICE))

        monkeypatch.setattr(packed, "_unpack", on_host)
    spec = resolve(Options(str(mixed), layers=(3,)))
    plan = replace(spec.plan(Machine()), backend="triton")
    form = packed.Packed(spec.tensors, blank_layer(spec.config, "fp32", DEVICE), plan)
    sizes = [form.size(index) for index in range(3)]
    assert sizes == packed_sizes(spec.tensors, 4) and len(set(sizes)) > 1
    kept, *buffers = torch.empty(3, max(sizes), dtype=torch.uint8, device=DEVICE)
    for read in form.reads(kept, 1):
        read()
    layers = StreamedLayers([None, kept, None], buffers, form, DEVICE, {})
    layers.pin()
    for index, layer in enumerate(layers):
        whole = fill_layer(blank_layer(spec.config, "fp32", DEVICE), spec.tensors, index)
        for name in ("qkv", "attention_out", "gate_up", "down"):
            assert torch.equal(getattr(layer, name).weight, getattr(whole, name).weight)
        assert torch.equal(layer.k_gain, whole.k_gain)


@pytest.mark.gpu
@pytest.mark.parametrize("streamed", [0, 2, 5])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_staying_packed_changes_no_bit(mixed, monkeypatch, precision, streamed):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    flags = {"layers": (2, 5), "precision": precision, "batch_size": 2, "max_length": 128}
    prompts, plan = [f"fox {n}" for n in range(7)], Spec.plan  # the last batch has few rows
    with monkeypatch.context() as patch:
        patch.setattr(
            "flux2_te.runtime.weights.placement.decoded_by_kernels", lambda tensors, *_: tensors
        )
        expected = Encoder.load(mixed, **flags).encode(prompts).prompt_embeds
    assert torch.equal(Encoder.load(mixed, **flags).encode(prompts).prompt_embeds, expected)
    how = {"packed": True, "streamed_layers": streamed, "pinned": streamed == 5}
    monkeypatch.setattr(Spec, "plan", lambda *a: replace(plan(*a), graphs=not streamed, **how))
    assert torch.equal(Encoder.load(mixed, **flags).encode(prompts).prompt_embeds, expected)


@pytest.mark.gpu
def test_a_decoding_kernel_that_is_wrong_gives_way_to_torch(mixed, monkeypatch, caplog):
    monkeypatch.setattr(packed, "_checked", set())
    monkeypatch.setattr(packed, "_unpack", lambda stored, parts, target: target.fill_(1))
    assert Encoder.load(mixed, layers=(1,))._engine.plan.backend == "torch"
    assert "gives wrong values" in caplog.text


def test_a_device_that_is_not_cuda_gets_fp8_already_decoded(tmp_path, monkeypatch):
    """Apple's GPUs have no float8."""
    stored, devices = quantized.stored("float8_e4m3fn", 8, 16, tmp_path / "w"), []
    decode = type(stored)._decode
    monkeypatch.setattr(type(stored), "_decode", lambda *a: devices.append(a[3].type) or decode(*a))
    stored.read_into(torch.empty(8, 16, device="meta"))
    assert devices == ["cpu"]


@pytest.mark.gpu
@pytest.mark.parametrize("streamed", [0, 2])
@pytest.mark.parametrize("kind", ["int8", "mxfp8", "smoothed nvfp4", "w4a8"])
def test_comfyuis_files_stay_packed_and_encode_and_write_the_same(
    tmp_path, monkeypatch, kind, streamed
):
    path, plan = FORMATS[kind](tmp_path), Spec.plan

    def results():
        encoder = Encoder.load(path, layers=(1, 2), max_length=64, batch_size=1)
        embeds = encoder.encode(["a fox", "an owl", "a hare"]).prompt_embeds.cpu()
        return embeds, encoder.upsample("a", system="", temperature=0, max_new_tokens=8)

    with monkeypatch.context() as patch:
        patch.setattr(placement, "decoded_by_kernels", lambda tensors, *_: tensors)
        embeds, text = results()
    tensors = resolve(Options(str(path), layers=(2,))).tensors
    assert all(stored.packing for name, stored in tensors.items() if name.endswith("proj.weight"))
    how = {"packed": True, "streamed_layers": streamed, "graphs": not streamed}
    monkeypatch.setattr(Spec, "plan", lambda *a: replace(plan(*a), **how))
    packed_embeds, packed_text = results()
    assert torch.equal(packed_embeds, embeds) and packed_text == text
