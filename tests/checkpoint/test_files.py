"""Folders as people have them, whole and broken."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Encoder
from tests import references as ref

UP = "model.layers.12.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


def embeds(model, **options):
    return Encoder.load(model, max_length=32, **options).encode("a fox").prompt_embeds


def test_a_diffusers_folder_and_its_text_encoder(qwen, tmp_path):
    shutil.copytree(qwen, tmp_path / "text_encoder")
    (tmp_path / "tokenizer").mkdir()
    shutil.move(tmp_path / "text_encoder/tokenizer.json", tmp_path / "tokenizer")
    assert torch.equal(embeds(tmp_path), embeds(qwen))
    assert torch.equal(embeds(tmp_path / "text_encoder"), embeds(qwen))


@pytest.mark.parametrize(
    "prefix", ["", "language_model.model.", "model.language_model.", "text_encoder.model."]
)
def test_one_file_under_any_prefix(qwen, own_qwen, prefix):
    tensors = {"vision_tower.layers.0.x": torch.ones(1)}
    for shard in own_qwen.glob("model-*"):
        tensors |= {prefix + k.removeprefix("model."): v for k, v in load_file(shard).items()}
    (own_qwen / INDEX).unlink()
    save_file(tensors, own_qwen / "model.safetensors")
    assert torch.equal(embeds(own_qwen), embeds(qwen))


def test_nothing_past_the_last_tap_is_read(qwen, own_qwen):
    files = json.loads((own_qwen / INDEX).read_text())["weight_map"]
    needed = ("model.embed_tokens", "model.layers.0.", "model.layers.1.")
    spare = set(files.values()) - {file for name, file in files.items() if name.startswith(needed)}
    assert spare
    for file in spare:
        (own_qwen / file).unlink()
    assert torch.equal(embeds(own_qwen, layers=[2]), embeds(qwen, layers=[2]))


def test_a_tokenizer_from_elsewhere(qwen, own_qwen, refused):
    (own_qwen / "tokenizer.json").unlink()
    assert "--tokenizer" in refused("encode", "a", "--model", own_qwen)
    for tokenizer in (qwen, qwen / "tokenizer.json"):
        assert torch.equal(embeds(own_qwen, tokenizer=tokenizer), embeds(qwen))


def test_llama_needs_an_explicit_recipe(refused, tmp_path):
    ref.save_random_model(tmp_path / "llama", family="llama")
    assert "--recipe klein" in refused("encode", "a", "--model", tmp_path / "llama")


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_bytes(LFS), "Git LFS pointer"),
        (lambda path: path.write_bytes(b"<html>Sign in</html>"), "not a safetensors file"),
    ],
)
def test_a_broken_shard_is_named(refused, own_qwen, damage, message):
    damage(shard := ref.shard_of(own_qwen, UP))
    error = refused("encode", "a", "--model", own_qwen)
    assert message in error and shard.name in error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: None, "is missing"),
        (lambda w: w.T, "has shape [48, 112], and the config needs [112, 48]"),
        (lambda w: w.to(torch.float8_e4m3fn), "is F8_E4M3"),
        (torch.zeros_like, "is all zeros"),
    ],
)
def test_a_broken_tensor_is_named(refused, own_qwen, change, message):
    shard = ref.edit_tensor(own_qwen, UP, change)
    assert f"{shard}: the tensor {UP} {message}" in refused("encode", "a", "--model", own_qwen)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({"model.embed_tokens.weight": None}, "embed_tokens.weight is missing"),
        ({UP + "_scale": "x"}, "scaled with no ComfyUI marker"),
        ({UP[:-6] + "bias": "x"}, "does not account for the tensor"),
        ({UP: "../other.safetensors"}, "not a plain file name"),
    ],
)
def test_a_broken_index(refused, own_qwen, changes, message):
    files = json.loads((own_qwen / INDEX).read_text())["weight_map"] | changes
    ref.edit_json(own_qwen / INDEX, weight_map={k: v for k, v in files.items() if v})
    assert message in refused("encode", "a", "--model", own_qwen)


@pytest.mark.parametrize("name", ["config.json", INDEX, "tokenizer.json"])
@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\xff{", LFS])
def test_a_broken_json_file_is_named(refused, own_qwen, name, content):
    (own_qwen / name).write_bytes(content)
    assert str(own_qwen / name) in refused("encode", "a", "--model", own_qwen)


def test_a_download_that_stopped_inside_the_last_needed_matrix(refused, tmp_path):
    from flux2_te.checkpoint.containers.safetensors_header import read_shard

    path = ref.save_random_model(tmp_path / "m") / "model.safetensors"
    last = read_shard(path)["model.layers.9.self_attn.v_proj.weight"]
    path.write_bytes(path.read_bytes()[: last.start + 200].ljust(path.stat().st_size, b"\0"))
    assert "v_proj.weight ends in zeros" in refused("encode", "a", "--model", path.parent)
