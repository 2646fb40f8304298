"""For each format, `verify` passes as it is, and fails with a fault in any part of our own path."""

import json
from dataclasses import replace
from functools import partialmethod

import pytest
import torch
from safetensors.torch import save_file

from flux2_te.checkpoint.containers.gguf_file import GgufTensor
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.checkpoint.quant import known
from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.config.recipes import KLEIN, RECIPES, Recipe
from flux2_te.model.rotary import Rotary
from flux2_te.spec import Spec
from flux2_te.tokenizer.files import from_tekken
from flux2_te.tokenizer.tokens import PromptTokenizer
from tests import mistral
from tests import references as ref
from tests.checkpoint import makers
from tests.checkpoint.test_bnb import save_in_four_bits
from tests.checkpoint.test_gguf_file import write as write_gguf
from tests.checkpoint.test_gguf_file import write_cow
from tests.checkpoint.test_single import as_tensor, comfy_tensors

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 128}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
FLAGS = ("--layers", "1,2", "--max-length", 200, "--precision", "fp32", "--backend", "torch")


def qwen_model():
    return ref.random_model(dtype=torch.float32, **SIZES)


def dev_model():
    return ref.random_model(**mistral.SETTINGS | SIZES, vocab_size=1500)


def plain_folder(folder):
    return ref.save_random_model(folder, **SIZES)


def comfy_file(folder, kind, marking="tensor"):
    (folder / "tokenizer.json").write_bytes(byte_tokenizer())
    tensors, metadata = comfy_tensors(qwen_model(), [kind], marking)
    save_file(tensors, folder / "m.safetensors", metadata)
    return folder / "m.safetensors"


def block_fp8(folder):
    tensors = dict(ref.load_model(plain_folder(folder)).model.named_parameters(prefix="model"))
    for name, weight in [item for item in tensors.items() if "_proj" in item[0]]:
        tensors[name] = (weight * 500).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = (torch.rand(*(n // 128 for n in weight.shape)) + 0.5) / 500
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    ref.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def dev_file(folder):
    tensors = dict(dev_model().model.named_parameters(prefix="model"))
    tensors["tekken_model"] = as_tensor(mistral.small_tekken())
    save_file(tensors, folder / "m.safetensors")
    return folder / "m.safetensors"


FORMATS = {
    "folder": plain_folder,
    "single": lambda folder: comfy_file(folder, None),
    "fp8": lambda folder: comfy_file(folder, "float8_e4m3fn", "old"),
    "nvfp4": lambda folder: comfy_file(folder, "nvfp4"),
    "mxfp8": lambda folder: comfy_file(folder, "mxfp8"),
    "int8": lambda folder: comfy_file(folder, "int8 convrot", "header"),
    "nf4": lambda folder: save_in_four_bits(folder, "nf4", True, **SIZES),
    "w4a8": lambda folder: makers.grouped(folder, {"bits": 4}).path,
    "rowwise": lambda folder: makers.convert_to_quant(folder, scaling_mode="row").path,
    "smoothed nvfp4": lambda folder: makers.smoothed_nvfp4(folder).path,
    "quanto": lambda folder: makers.quanto(folder, "qint8").path,
    "sdnq": lambda folder: makers.sdnq(folder, {"weights_dtype": "uint4", "use_svd": True}).path,
    "mflux": lambda folder: makers.mflux(folder, 4).path,
    "block fp8": block_fp8,
    "gguf": lambda folder: write_gguf(folder / "m.gguf", qwen_model(), "qwen3", byte_tokenizer()),
    "tekken single": dev_file,
    "tekken cow": lambda folder: write_cow(folder / "m.gguf", dev_model(), mistral.small_tekken()),
    "tekken gguf": lambda folder: write_gguf(
        folder / "m.gguf", dev_model(), "llama", from_tekken(mistral.small_tekken(), "")
    ),
}


def after(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: change(original(*arguments)))


def wrong_loader(patch):
    after(patch, FileTensor, "read", lambda w: w * 1.1 if w.element_size() > 1 else w)
    for kind in (GgufTensor, *known.FORMATS):
        patch.setattr(kind, "_decode", partialmethod(too_large, kind._decode))


def too_large(stored, decode, parts, rows, out):
    decode(stored, parts, rows, out)
    out *= 1.1


def wrong_ids(tokens):
    return [one._replace(ids=[*one.ids[:-1], 40]) for one in tokens]


FAULTS = {
    "loader": wrong_loader,
    "ids": lambda patch: after(patch, PromptTokenizer, "__call__", wrong_ids),
    "template": lambda patch: after(patch, Recipe, "render", lambda text: text[:-1] + "x"),
    "rotary": lambda patch: patch.setattr(
        "flux2_te.model.rotary.Rotary", lambda cos, sin: Rotary(cos * 0 + 1, sin * 0)
    ),
    "padding": lambda patch: after(
        patch, Spec, "layout", lambda layout: layout._replace(sources=[*layout.sources[1:], 0])
    ),
}


@pytest.mark.parametrize("format", FORMATS)
def test_each_fault_is_caught(cli, tmp_path, monkeypatch, format):
    if format in ("tekken single", "tekken cow"):
        mistral.make_known(monkeypatch, dev_model())
    command = ("verify", "--model", FORMATS[format](tmp_path), *FLAGS)
    result = cli(*command)
    assert result.code == 0 and "reference: transformers" in result.out, result
    assert ("stands in for dev's tokenizer.json" in result.err) == ("tekken" in format)
    for name, plant in FAULTS.items():
        with monkeypatch.context() as patch:
            plant(patch)
            result = cli(*command)
        assert result.code == 1 and "FAILED" in result.out, (name, result)


def test_the_checkpoints_own_template_and_padding_are_the_reference(cli, tmp_path):
    model = mistral.save(tmp_path / "dev", **SIZES)
    command = ("verify", "--model", model, *FLAGS)
    mistral.load_tokenizer(model / "tokenizer.json", "right").save_pretrained(model)
    ref.edit_json(model / "tokenizer_config.json", padding_side="right")
    result = cli(*command)
    assert result.code == 0 and "template: the checkpoint's" in result.out
    (model / "chat_template.jinja").write_text(mistral.TEMPLATE + " ")
    assert cli(*command, "--pad-side", "right").code == 1


def test_kleins_real_tokenizer_files_serve_the_reference(cli, data, tmp_path):
    ref.save_random_model(tmp_path, num_hidden_layers=2, vocab_size=151936)
    result = cli("verify", "--model", tmp_path, "--tokenizer", data / "qwen3-tokenizer", *FLAGS)
    assert result.code == 0 and "template: the checkpoint's" in result.out


def test_with_no_reference_there_is_no_success(refused, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("flux2_te.errors.find_spec", lambda name: None)
        assert "verify needs transformers" in refused("verify", "--model", "tiny", *FLAGS)
    monkeypatch.setattr("transformers.AutoModel.from_config", None)
    assert "no independent reference" in refused("verify", "--model", "tiny", *FLAGS)


def test_the_report_has_versions_and_no_path_even_after_a_failure(cli, tmp_path, monkeypatch):
    klein = replace(KLEIN, after="x")
    monkeypatch.setitem(RECIPES, "klein", klein)
    model = plain_folder(tmp_path / "m")
    assert (
        cli("verify", "--model", model, "--recipe", "klein", "--json", "r.json", *FLAGS).code == 1
    )
    report = json.loads(text := (tmp_path / "cwd/r.json").read_text())
    assert not report["passed"] and report["model"] == "m" and tmp_path.name not in text
    assert report["versions"]["torch"].startswith(torch.__version__[:4]) and "card" in report
    assert [group["passed"] for group in report["groups"]] == [False] * 4
