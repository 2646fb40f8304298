"""A URL in a model's place, against the same model run here."""

import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import flux2_te
from flux2_te import BatchEncoder, Encoder, Flux2TEError, Flux2TEWarning
from flux2_te.client.protocol import MAX_BODY_BYTES, MAX_PROMPTS
from flux2_te.hosts.recent import Recent
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.serve.running import KEY, service

FLAGS = ("--max-length", 48, "--layers", "1,3")
SAME = {"max_length": 48, "layers": (1, 3), "precision": "fp32"}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("FLUX2_TE_API_KEY", KEY)


@pytest.fixture(scope="module")
def url(qwen):
    with service("--model", qwen, *FLAGS, wait=False) as process:  # the client must wait
        yield process.url


def assert_close(found, expected, limit=1e-4):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert row_errors(found, expected).max() < limit


def test_the_library_with_more_than_a_request_holds(url, qwen):
    large = [f"{n} {'狐' * (MAX_BODY_BYTES // 7)}" for n in range(3)]
    prompts = ["", *large, *(f"fox {n % 50}" for n in range(2 * MAX_PROMPTS))]
    with pytest.warns(Flux2TEWarning, match="is cut to 48"):
        found = Encoder.load(url, **SAME).encode(prompts)
    expected = Encoder.load(qwen, **SAME).encode(prompts)
    assert_close(found.prompt_embeds, expected.prompt_embeds)
    assert torch.equal(found.attention_mask, expected.attention_mask.cpu())
    assert torch.equal(found.text_ids, expected.text_ids.cpu())


def test_columns_copies_and_other_types(url, qwen):
    expected = Encoder.load(qwen, **SAME).encode(["a", "b"]).prompt_embeds.cpu()
    columns = BatchEncoder(url, **SAME)({"prompt": ["a", "b"]})
    assert_close(torch.from_numpy(columns["prompt_embeds"]), expected)
    copy = pickle.loads(pickle.dumps(Encoder.load(url, dtype="fp16", **SAME)))
    assert_close(copy.encode(["a", "b"]).prompt_embeds, expected.half(), 1e-3)


@pytest.mark.parametrize("format", ["safetensors", "npy", "musubi"])
def test_a_folder_from_a_service_is_the_local_models_too(cli, url, qwen, format):
    Path("in").mkdir()
    for n in range(11):
        Path(f"in/{n}.png").touch()
        Path(f"in/{n}.txt").write_text(f"fox {n}")
    job = ("encode", "--file", "in", "--format", format, "--precision", "fp32", *FLAGS)
    job += ("--arch", "klein-4b") * (format == "musubi")
    for writer, reader, output in ((url, qwen, "out/"), (qwen, url, "local/")):
        assert ", 0 already there" in cli(*job, "--model", writer, "-o", output).err
        assert ", 11 already there" in cli(*job, "--model", reader, "-o", output).err
    if format != "musubi":
        for ours, theirs in zip(flux2_te.load("out"), flux2_te.load("local"), strict=True):
            assert_close(ours["prompt_embeds"], theirs["prompt_embeds"], 2**-8)


@pytest.mark.parametrize("output", ["a.safetensors", "out/"])
def test_the_command_imports_no_torch(folder, url, output):
    status, modules = ref.imported("encode", "a", "--model", url, *FLAGS, "-o", output)
    assert status == 0 and "typer" in modules and not modules & {"torch", "huggingface_hub"}
    (file,) = folder.rglob("*.safetensors")
    assert load_file(file)["prompt_embeds"].shape == (1, 48, 96)


def test_inspect_and_what_a_service_cannot_do(cli, refused, url, monkeypatch):
    assert json.loads(cli("inspect", url, "--json").out)["layers"] == [1, 3]
    encode = ("encode", "a", "--model", url)
    assert "runs with --max-length 48, not 512" in refused(*encode)
    assert "runs with --layers 1,3, not 1,2" in refused(*encode, *FLAGS[:2], "--layers", "1,2")
    assert "--precision fp32, not fp8" in refused(*encode, *FLAGS, "--precision", "fp8")
    assert "not a service" in refused("verify", "--model", url)
    monkeypatch.setenv("FLUX2_TE_API_KEY", "wrong")
    assert "set FLUX2_TE_API_KEY" in refused(*encode, *FLAGS)


def test_a_changed_model_behind_the_url_is_never_stale(cli, qwen, tmp_path):
    other = shutil.copytree(qwen, tmp_path / "other")
    place, value = torch.tensor(777), torch.tensor(3).bfloat16()
    ref.edit_tensor(other, "model.layers.1.mlp.up_proj.weight", lambda w: w.put(place, value))
    with service("--model", qwen, *FLAGS) as first:
        job = ("encode", "a fox", "--model", first.url, *FLAGS, "-o", "out/")
        encoder = Encoder.load(first.url, **SAME)
        assert "1 encoded" in cli(*job).err
        remembered = partial(Recent(encoder.embedder).encode, ["a fox"], SAME["max_length"])
        remembered(recipe := encoder.embedder.spec.recipe)
    with pytest.raises(Flux2TEError, match="is `flux2-te serve` running"):
        encoder.encode("a fox")
    with service("--model", other, *FLAGS, "--port", first.port):
        with pytest.raises(Flux2TEError, match="its model has changed"):
            encoder.encode("a fox")
        with pytest.raises(Flux2TEError, match="its model has changed"):
            remembered(recipe)
        assert "1 encoded, 0 already there" in cli(*job).err


def test_a_service_with_one_type_and_a_key_with_a_space(monkeypatch):
    monkeypatch.setenv("FLUX2_TE_API_KEY", "k é ")
    with service("--model", "tiny", *FLAGS, "--dtype", "bf16", key="k é ") as process:
        assert Encoder.load(process.url, **SAME).encode("a").prompt_embeds.dtype == torch.bfloat16
        with pytest.raises(Flux2TEError, match="--dtype bf16, not fp32"):
            Encoder.load(process.url, dtype="fp32", **SAME)
        with pytest.raises(Flux2TEError, match="--device cuda:99"):
            Encoder.load(process.url, device="cuda:99", **SAME).encode("a")
