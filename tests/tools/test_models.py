"""What a trainer's config says of its encoder, with the configs in `tests/cases/`."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from flux2_te import Encoder
from tests.prompts.test_cases import cases  # noqa: F401

TINY = ("--model", "tiny", "--layers", 1, "--max-length", 32)


@pytest.fixture(autouse=True)
def one_file_for_the_caption(cases):  # noqa: F811
    Path("images/a.txt").write_text("a green kite")


def job(config, *flags):
    return ("encode", "--trainer-config", config, *flags)


def ai_toolkits_tensor():
    (path,) = Path("images/_t_e_cache").iterdir()
    (tensor,) = load_file(path).values()
    return tensor


def test_z_image_takes_the_encoder_in_its_own_folder(cli, refused, qwen, monkeypatch):
    monkeypatch.setenv("FLUX2_TE_MODEL", "tiny")
    config = job("ai-toolkit-own-encoder.yaml")
    assert "'my-z-image', which is missing" in refused(*config)
    shutil.copytree(qwen, "my-z-image/text_encoder")
    assert cli(*config).code == 0
    expected = Encoder.load(qwen, recipe="z-image", dtype="bf16").encode("a green kite")
    assert torch.equal(ai_toolkits_tensor(), expected.prompt_embeds[0].cpu())


def test_a_trainers_recipe_does_not_overrule_a_fine_tunes_chat_template(cli, refused, qwen):
    config = job("ai-toolkit-own-encoder.yaml")
    folder = Path(shutil.copytree(qwen, "my-z-image/text_encoder"))
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    assert "a chat template that z-image was not trained with" in refused(*config)
    assert cli(*config, "--recipe", "z-image").code == 0


def test_krea_2_is_cut_where_its_config_says(cli):
    Path("images/a.txt").write_text("x" * 2000)
    assert cli(*job("ai-toolkit-long-captions.yaml", "--model", "tiny-vl", "--layers", 0)).code == 0
    assert len(ai_toolkits_tensor()) == 1029


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ai-toolkit-edit.yaml", "edit puts images into the prompt"),
        ("ai-toolkit-one-process.json", "pass the whole job file"),
    ],
)
def test_what_is_refused(refused, config, message):
    assert message in refused(*job(config, "--model", "tiny-vl", "--layers", 0))


def test_a_name_may_be_a_number(cli):
    assert "1 written" in cli(*job("ai-toolkit-number-name.yaml", *TINY)).err


@pytest.mark.parametrize(
    ("config", "captions"),
    [
        ("simpletuner-hub-images.json", ["", "a zqx toy"]),
        ("simpletuner-conditioning.json", ["", "a zqx toy", "follow the outline"]),
    ],
)
def test_simpletuners_prompts_that_are_in_the_config(cli, config, captions):
    assert cli(*job(config, *TINY)).code == 0
    names = {f"{hashlib.md5(text.encode()).hexdigest()}-flux2.pt" for text in captions}
    assert {path.name for path in Path("cache").glob("*.pt")} == names


@pytest.mark.parametrize("config", ["config.json", "simpletuner-hub-images.json"])
def test_simpletuners_model_is_its_main_configs(cli, refused, qwen, monkeypatch, config):
    monkeypatch.setattr("flux2_te.checkpoint.sources.Hub", lambda name: refused(name))
    assert "--model" in refused(*job("simpletuner-hub-images.json"))
    main = {
        "--data_backend_config": "simpletuner-hub-images.json",
        "--model_family": "flux2",
        "--pretrained_text_encoder_model_name_or_path": str(qwen),
        "--custom_text_encoder_intermediary_layers": "[2, 1]",
    }
    Path("config.json").write_text(json.dumps(main))
    assert cli(*job(config)).code == 0
    stored = torch.load(f"cache/{hashlib.md5(b'').hexdigest()}-flux2.pt")["prompt_embeds"]
    expected = Encoder.load(qwen, layers=(2, 1), dtype="bf16").encode("").prompt_embeds
    torch.testing.assert_close(stored, expected.cpu())
