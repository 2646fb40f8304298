"""Adapters that peft writes, against peft's own merge."""

import shutil

import pytest
import torch

from flux2_te import Encoder, Flux2TEError
from tests import references as ref

peft = pytest.importorskip("peft")
SHORT = {"layers": (1, 2), "max_length": 48, "precision": "fp32"}
FLAGS = ("--layers", "1,2", "--max-length", 48, "--precision", "fp32")


def adapt(folder, config):
    """Puts the adapter beside the model, and gives the two merged."""
    model = peft.get_peft_model(
        ref.load_model(ref.save_random_model(folder, num_hidden_layers=3)), config
    )
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload().requires_grad_(False)


def lora(**settings):
    usual = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, "target_modules": "all-linear"}
    return peft.LoraConfig(**usual | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"init_lora_weights": True},
        {"use_rslora": True, "target_modules": ["q_proj", "down_proj", "lm_head"]},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 20}},
    ],
)
def test_a_lora_is_merged_as_peft_merges_it(tmp_path, cli, settings):
    merged, prompts = adapt(tmp_path, lora(**settings)), ["", "a red fox"]
    truth = ref.diffusers_embeds(merged, ref.load_tokenizer(tmp_path), prompts, (1, 2), 48)
    for model in (tmp_path, tmp_path / "model.safetensors"):
        ref.assert_fp32_agrees(Encoder.load(model, **SHORT).encode(prompts), truth, 2)
    result = cli("verify", "--model", tmp_path, *FLAGS)
    assert result.code == 0, result


def test_an_adapter_and_its_alpha_are_part_of_a_caches_identity(tmp_path, cli):
    adapt(model := tmp_path / "m", lora())
    job, fingerprints = ("encode", "a", "-o", "out/", "--model", model, *FLAGS), set()
    for change in (
        int,
        lambda: ref.edit_json(model / "adapter_config.json", lora_alpha=7),
        (model / "adapter_config.json").unlink,
    ):
        change()
        assert "1 encoded" in cli(*job).err
        fingerprints.add(Encoder.load(model, **SHORT).embedder.spec.fingerprint)
    assert len(fingerprints) == 3


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lambda: lora(use_dora=True), "use_dora"),
        (lambda: lora(init_lora_weights="pissa"), "pissa"),
        (lambda: lora(modules_to_save=["input_layernorm"]), "modules_to_save"),
        (lambda: lora(target_modules=["embed_tokens"]), "lora_embedding_A"),
        (lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "IA3"),
    ],
)
def test_other_adapters_are_refused_by_name(tmp_path, config, name):
    adapt(tmp_path, config())
    with pytest.raises(Flux2TEError, match=name):
        Encoder.load(tmp_path, **SHORT)


def test_a_pickled_or_lone_adapter_is_refused(tmp_path):
    adapt(model := tmp_path / "m", lora())
    shutil.copytree(model, tmp_path / "lone", ignore=shutil.ignore_patterns("config.json"))
    (model / "adapter_model.safetensors").unlink()
    torch.save({}, model / "adapter_model.bin")
    for folder, message in ((model, "pickle"), (tmp_path / "lone", "an adapter alone")):
        with pytest.raises(Flux2TEError, match=message):
            Encoder.load(folder, **SHORT)
