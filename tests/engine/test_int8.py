"""`--precision int8` around the ops: its files, its placement, its limits and its ways in."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Encoder, Flux2TEError, TextEncoder
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.checkpoint.quant.comfy_int8 import Int8
from flux2_te.cli import main
from flux2_te.engine.weights import placement
from flux2_te.engine.weights.mapped import MappedLayers
from flux2_te.model import int8
from flux2_te.planning import cpu
from flux2_te.planning.hardware import Gpu, Int8Matmul, Machine
from flux2_te.text.local import LocalEmbedder
from flux2_te.torch_private import OnednnInt8
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.engine import pretend
from tests.kernels.test_ops import RELU
from tests.planning.test_plan import H100, RTX_3060, T4, plan
from tests.quantize.test_quantize import with_kitchens_matmuls

FLAGS = {"layers": (1, 2), "max_length": 64, "precision": "int8", "dtype": "fp32"}
ARGUMENTS = ("--layers", "1,2", "--max-length", 64, "--precision", "int8")
PROMPTS = ["a red fox", "雪の森"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 256}
    return ref.save_random_model(tmp_path_factory.mktemp("source"), **sizes)


@pytest.fixture(scope="module")
def file(source, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "q.safetensors"
    path.with_name("tokenizer.json").write_bytes(byte_tokenizer())
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", "--model", str(source), "-o", str(path)])
    return path


def embeds(model, prompts=PROMPTS, **flags):
    return Encoder.load(model, **FLAGS | flags).encode(prompts).prompt_embeds.cpu()


def assert_under_half(ours, fp8, truth):
    assert 1e-3 < row_errors(ours, truth).mean() <= 0.5 * row_errors(fp8, truth).mean()


@pytest.mark.parametrize("width", [512, 192, 48, 20, 7])
def test_both_rotations_are_one(width):
    x = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    exact = int8.rotated_exactly(x, int8.rotation_group(width))
    assert row_errors(int8.rotated(x), exact).max() < 1e-6


def test_a_file_is_mapped_and_never_decoded_and_gives_its_sources_bits(source, file, monkeypatch):
    monkeypatch.setattr(Int8, "_decode", None)
    encoder = Encoder.load(file, device="cpu", **FLAGS)
    assert isinstance(encoder.embedder.engine().weights.layers, MappedLayers)
    assert torch.equal(encoder.encode(PROMPTS).prompt_embeds, embeds(source, device="cpu"))


def test_a_stored_matrix_gives_what_comfy_kitchens_matmul_does(source, file, monkeypatch):
    if cpu.int8_matmul() is Int8Matmul.AVX2:  # whose codes are coarser. torch's own loop is exact.
        monkeypatch.setattr("flux2_te.model.cpu_int8.int8_matmul", lambda: None)
    theirs = with_kitchens_matmuls(ref.load_model(source), file).model.layers[0].mlp.down_proj
    layer = next(Encoder.load(file, device="cpu", **FLAGS).embedder.engine().layers())
    x = torch.randn(9, 256, generator=torch.Generator().manual_seed(0))
    assert row_errors(int8.products(x, layer.down)[0], theirs(x)).max() < 1e-3


@pytest.mark.parametrize("change", ["one scale", "a plain matrix", "no rotation"])
def test_files_of_other_makers_run_too(file, tmp_path, change):
    tensors, name = load_file(file), "model.layers.1.mlp.down_proj"
    if change == "one scale":
        tensors[f"{name}.weight_scale"] = tensors[f"{name}.weight_scale"].mean()
    elif change == "a plain matrix":
        del tensors[f"{name}.comfy_quant"]
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] * tensors.pop(f"{name}.weight_scale")
    else:
        marker = bytearray(b'{"format": "int8_tensorwise"}')
        tensors[f"{name}.comfy_quant"] = torch.frombuffer(marker, dtype=torch.uint8)
    save_file(tensors, path := tmp_path / "other.safetensors")
    ours = embeds(path, tokenizer=file.parent)
    fp8, truth = (
        embeds(path, tokenizer=file.parent, precision=p, device="cpu") for p in ("fp8", "fp32")
    )
    assert_under_half(ours, fp8, truth)


def test_a_column_that_the_balancing_text_leaves_shut_may_open_for_a_prompt(tmp_path):
    ref.save_random_model(tmp_path, num_hidden_layers=6, initializer_range=0.05, **RELU)
    flags = {"recipe": "klein", "layers": (2, 4, 6), "device": "cpu"}
    ours, fp8, truth = (
        embeds(tmp_path, ["", "x" * 50], precision=p, **flags) for p in ("int8", "fp8", "fp32")
    )
    assert_under_half(ours, fp8, truth)


def test_a_prompts_bits_depend_on_no_other_prompt(source):
    assert torch.equal(embeds(source)[1], embeds(source, ["x" * 40, PROMPTS[1]])[1])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_on_a_card_streamed_layers_give_the_same_bits(source, file, backend, monkeypatch):
    from flux2_te.config.options import Options
    from flux2_te.spec import resolve

    monkeypatch.setattr(Int8, "_decode", None)
    fp8, truth = (embeds(source, precision=p, device="cpu") for p in ("fp8", "fp32"))
    for model in (source, file):
        resident = embeds(model, backend=backend)
        assert_under_half(resident, fp8, truth)
        options = Options(str(model), backend=backend, **FLAGS)
        for count in (None, 2):  # from pinned memory, and from the file
            with monkeypatch.context() as patch:
                pretend.streaming_every_layer(patch)
                embedder = LocalEmbedder.loaded(resolve(options), count)
            plan = embedder.engine().plan
            assert plan.streamed_layers and bool(plan.pinned_layers) == (not count)
            assert torch.equal(Encoder(embedder).encode(PROMPTS).prompt_embeds.cpu(), resident)


def test_a_cpu_whose_sums_are_all_wrong_is_refused(source, monkeypatch):
    times = OnednnInt8.times
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.int() @ b.int()).clamp_max(2**15))
    monkeypatch.setattr(OnednnInt8, "times", lambda *a, **k: times(*a, **k).clamp_max(2**15))
    monkeypatch.setattr(cpu, "int8_matmul", cpu.int8_matmul.__wrapped__)
    with pytest.raises(Flux2TEError, match="seen to be exact"):
        embeds(source, device="cpu")


@pytest.mark.parametrize(
    ("machine", "why"),
    [
        (Machine(), "needs an x86 one"),
        (T4, "needs sm_80"),
        (Machine(mps=True), "Apple"),
        (Machine(cpu_int8=Int8Matmul.AVX512_VNNI, host_bytes=2**31), "flux2-te quantize"),
    ],
)
def test_what_cannot_run_it_says_why(machine, why):
    with pytest.raises(Flux2TEError, match=why):
        plan(machine, precision="int8")


@pytest.mark.parametrize(
    ("machine", "gain"),
    [
        (replace(RTX_3060, gpu=Gpu("RTX 3060", 86, 4 * 2**30)), "keep every layer"),
        (replace(RTX_3060, gpu=Gpu("RTX 3060", 86, 2 * 2**30)), "halve the bytes"),
        (replace(H100, gpu=Gpu("NVIDIA GeForce RTX 4090", 89, 2**34)), "use this card's INT8"),
        (Machine(cpu_int8=Int8Matmul.AVX512_VNNI), "as fast as fp32"),
        (H100, None),
        (Machine(), None),
        (T4, None),
    ],
)
def test_inspect_recommends_it_where_it_gains(cli, data, monkeypatch, machine, gain):
    monkeypatch.setattr("flux2_te.planning.machine.probe", lambda _: machine)
    monkeypatch.setattr("flux2_te.commands.describe.needed_tensors", lambda *_: {})
    about = json.loads(cli("inspect", data / "klein-4b", "--json").out)
    advice = (about["to_be_faster"] or "").partition("--precision int8")[2]
    assert gain in advice if gain else not advice
    assert about["plan"]["precision"]["choice"] != "int8"


def test_a_folder_knows_its_precision_and_verify_holds_it_to_its_limit(cli, source, monkeypatch):
    Path("p.txt").write_text("a red fox\n")
    job = ("encode", "--file", "p.txt", "-o", "out/", "--model", source)
    assert cli(*job, *ARGUMENTS).code == 0
    assert "0 encoded" in cli(*job, *ARGUMENTS).err
    assert "1 encoded" in cli(*job, *ARGUMENTS[:-1], "bf16").err
    check = ("verify", "--model", source, "--device", "cpu", *ARGUMENTS)
    assert cli(*check).code == 0
    monkeypatch.setattr(int8, "INT8_MAX", 50)  # which errs less than FP8, but not by half
    assert "past their limit" in cli(*check).err


def test_the_stand_in_balances_once(source, monkeypatch):
    counts, balances = [], placement.balances
    monkeypatch.setattr(placement, "balances", lambda *a: counts.append(a[3]) or balances(*a))
    ours = TextEncoder.from_pretrained(source, precision="int8", gpu_memory="none")
    ours.requires_grad_(False)
    models = ours, ref.emulate_qwen_fp8(ref.load_model(source)), ref.load_model(source)
    for ids in torch.arange(80).view(2, 2, 20):
        assert_under_half(*(m(ids, output_hidden_states=True).hidden_states[2] for m in models))
    assert counts == [2]
