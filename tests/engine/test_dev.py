"""FLUX.2 [dev] against diffusers, on the best device that this machine has."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import flux2_te
from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.config.recipes import DEV
from tests import mistral
from tests import references as ref


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    folder = mistral.save(tmp_path_factory.mktemp("dev"))
    return folder, mistral.diffusers_embeds(ref.load_model(folder), folder / "tokenizer.json")


def test_fp32_and_bf16(dev):
    folder, truth = dev
    ref.assert_fp32_agrees(Encoder.load(folder, precision="fp32").encode(mistral.PROMPTS), truth)
    peer = mistral.diffusers_embeds(
        ref.load_model(folder, torch.bfloat16), folder / "tokenizer.json"
    )
    ref.assert_as_close_as(
        Encoder.load(folder, precision="bf16").encode(mistral.PROMPTS), peer, truth
    )


def test_pad_rows_take_the_configs_activation(tmp_path):
    folder = mistral.save(tmp_path, hidden_act="gelu", num_hidden_layers=3)
    truth = mistral.diffusers_embeds(ref.load_model(folder), folder / "tokenizer.json", taps=(2,))
    out = Encoder.load(folder, layers=[2], precision="fp32").encode(mistral.PROMPTS)
    ref.assert_fp32_agrees(out, truth, taps=1)


def test_pad_rows_are_on_the_left_and_are_one_vector(dev):
    encoder = Encoder.load(dev[0], batch_size=3)
    a, b, again = (encoder.encode(p) for p in ("a fox", mistral.PROMPTS, "a fox"))
    assert torch.equal(a.prompt_embeds, again.prompt_embeds)
    assert a.attention_mask[0].tolist() == [0] * 334 + [1] * 178  # 168 + 5 bytes, 5 markers
    pads = torch.cat([out.prompt_embeds[out.attention_mask == 0] for out in (a, b)])
    assert len(pads.unique(dim=0)) == 1 and pads.any()


def test_files_have_their_mask_on_the_left(dev, cli):
    expected = Encoder.load(dev[0]).encode("a fox").attention_mask.cpu()
    for output in ("a.safetensors", "out/"):
        assert cli("encode", "a fox", "--model", dev[0], "-o", output).code == 0
    assert torch.equal(load_file("a.safetensors")["attention_mask"], expected)
    assert torch.equal(flux2_te.load("out")[0]["attention_mask"], expected[0])


@pytest.mark.parametrize("depth", [30, 32])
def test_a_pruned_folder_has_no_final_norm(dev, tmp_path, depth):
    folder, truth = dev
    gone = ("model.layers.30.", "model.layers.31.", "model.norm", "lm_head")
    tensors = {
        k: v for k, v in load_file(folder / "model.safetensors").items() if not k.startswith(gone)
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    ref.edit_json(tmp_path / "config.json", num_hidden_layers=depth)
    encoder = Encoder.load(tmp_path, tokenizer=folder, precision="fp32")
    ref.assert_fp32_agrees(encoder.encode(mistral.PROMPTS), truth)


def test_the_published_widths_with_fewer_layers_are_pruned_even_with_a_norm():
    from dataclasses import replace

    from flux2_te.checkpoint.tensor_names import FINAL_NORM, needed_shapes
    from flux2_te.config.shapes import PUBLISHED

    assert FINAL_NORM not in needed_shapes(replace(PUBLISHED["dev"], depth=30), 30)
    assert FINAL_NORM in needed_shapes(PUBLISHED["dev"], 40)


def test_mistral3_with_its_vision_tower(tmp_path, cli):
    from transformers import Mistral3Config, Mistral3ForConditionalGeneration

    text = ref.random_model(**mistral.SETTINGS, dtype=torch.float32)
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = Mistral3Config(text_config=text.config.to_dict(), vision_config=vision)
    model = Mistral3ForConditionalGeneration(config).eval().requires_grad_(False)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path / "m")
    (tmp_path / "m/tokenizer.json").write_bytes(byte_tokenizer(DEV))
    truth = mistral.diffusers_embeds(model, tmp_path / "m/tokenizer.json")
    ref.assert_fp32_agrees(
        Encoder.load(tmp_path / "m", precision="fp32").encode(mistral.PROMPTS), truth
    )
    result = cli("verify", "--model", tmp_path / "m", "--max-length", 256)
    assert result.code == 0 and "reference: transformers" in result.out, result


def test_trained_weights(smollm2, tmp_path):
    """SmolLM2's trunk is of dev's kind. Six of its spare tokens stand in for dev's markers."""
    definition = (smollm2 / "tokenizer.json").read_text("utf-8")
    spare = ("<repo_name>", "<reponame>", "<file_sep>", "<filename>", "<gh_stars>", "<issue_start>")
    for old, new in zip(spare, DEV.markers, strict=True):
        definition = definition.replace(f'"{old}"', f'"{new}"')
    (tokenizer := tmp_path / "tokenizer.json").write_text(definition, "utf-8")
    truth = mistral.diffusers_embeds(ref.load_model(smollm2), tokenizer, length=128)
    encoder = Encoder.load(
        smollm2, recipe="dev", tokenizer=tokenizer, precision="fp32", max_length=128
    )
    ref.assert_fp32_agrees(encoder.encode(mistral.PROMPTS), truth)
