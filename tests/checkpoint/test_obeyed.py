"""What `from_pretrained` obeys in a folder is obeyed here too, or refused."""

import json
import shutil

import pytest
import torch
import transformers

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from tests import mistral
from tests import references as ref

SHORT = ("--layers", "1,2", "--max-length", 64, "--dry-run")


@pytest.fixture
def model(tmp_path):
    return ref.save_random_model(tmp_path / "model", num_hidden_layers=3)


@pytest.mark.parametrize(
    ("shard_size", "name"), [("1GB", "tuned.safetensors"), ("50KB", "tuned.safetensors.index.json")]
)
def test_the_weights_are_those_that_the_config_names(model, tmp_path, shard_size, name):
    tuned = ref.save_random_model(tmp_path / "tuned", shard_size, seed=1, num_hidden_layers=3)
    for file in tuned.glob("model*"):
        shutil.copy(file, model / (file.name if "-of-" in file.name else name))
    ref.edit_json(model / "config.json", transformers_weights=name)
    theirs = ref.load_model(model)
    assert torch.equal(theirs.lm_head.weight, ref.load_model(tuned).lm_head.weight)
    truth = ref.diffusers_embeds(theirs, ref.load_tokenizer(model), ["a"], (1, 2), 64)
    encoder = Encoder.load(model, layers=(1, 2), max_length=64, precision="fp32")
    ref.assert_fp32_agrees(encoder.encode("a"), truth, 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"transformers_weights": "missing.safetensors"},
        {"transformers_weights": "../model/model.safetensors"},
        {"transformers_weights": "config.json"},
        {"configuration_files": ["config.4.0.0.json"]},
        {"per_layer_config": {"1": {"rms_norm_eps": 1}}},
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": "flex_attention"},
    ],
    ids=str,
)
def test_a_key_of_the_config_that_is_not_obeyed_is_named(refused, model, settings):
    ref.edit_json(model / "config.json", **settings)
    assert next(iter(settings)) in refused("encode", "a", "--model", model, *SHORT)


def test_keys_are_refused_only_where_they_change_the_result(cli, refused, model, tmp_path):
    ref.edit_json(model / "config.json", tie_last_hidden_states=False, attn_implementation="eager")
    job = ("encode", "a", "--model", model, *SHORT)
    assert cli(*job).code == 0
    assert "tie_last_hidden_states" in refused(*job, "--layers", "1,3")
    dev = mistral.save(tmp_path / "dev", num_hidden_layers=3)
    ref.edit_json(dev / "config.json", attn_implementation="eager")
    assert "other pad rows" in refused(*job, "--model", dev)


def save_tokenizer_config(folder, **settings):
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|endoftext|>"}
    usual["chat_template"] = ref.CHAT_TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))


def their_ids(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": text}] for text in (" ohwx ", "long " * 20)]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    return tokenizer(texts, padding="max_length", truncation=True, max_length=64).input_ids


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("", {"pad_token": "<|im_end|>"}, "pad token '<|im_end|>'"),
        ("", {"truncation_side": "left"}, "truncation_side"),
        ("", {"split_special_tokens": True}, "split_special_tokens"),
        ("", {"additional_special_tokens": ["ohwx"]}, "token 'ohwx'"),
        ("", {"added_tokens_decoder": {"261": {"content": "ohwx"}}}, "token 'ohwx'"),
        ("", {"chat_template": "Draw: " + ref.CHAT_TEMPLATE}, "chat template"),
        ("special_tokens_map.json", {"pad_token": {"content": "<|im_end|>"}}, "pad token"),
        ("added_tokens.json", {"ohwx": 261}, "token 'ohwx'"),
        ("chat_template.jinja", ref.CHAT_TEMPLATE.replace("content", "content|trim"), "template"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_setting_that_changes_transformers_ids_is_named(
    cli, refused, model, name, settings, cause
):
    job = ("encode", "a", "--model", model, *SHORT)
    save_tokenizer_config(model)
    usual_ids = their_ids(model)
    assert cli(*job).code == 0
    if name:
        (model / name).write_text(settings if isinstance(settings, str) else json.dumps(settings))
    else:
        save_tokenizer_config(model, **settings)
    assert their_ids(model) != usual_ids
    assert cause in refused(*job)


def test_a_recipe_that_is_asked_for_settles_the_pad_token_and_the_template(cli, refused, model):
    save_tokenizer_config(model, pad_token="<|im_end|>", chat_template="{{ broken(")
    job = ("encode", "a", "--model", model, *SHORT)
    assert "pass --recipe klein" in refused(*job)
    assert cli(*job, "--recipe", "klein").code == 0


@pytest.mark.parametrize("pipeline", ["Flux2KleinPipeline", "ZImagePipeline"])
@pytest.mark.parametrize("marks", ["", "{% generation %}{% endgeneration %}"])
def test_the_published_template_is_the_recipes(cli, data, model, pipeline, marks):
    (model / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
    (model / "tokenizer.json").write_bytes(byte_tokenizer())
    save_tokenizer_config(model)
    template = (data / "qwen3-tokenizer/chat_template.jinja").read_text("utf-8")
    (model / "chat_template.jinja").write_text(marks + template, "utf-8")
    assert cli("encode", "a", "--model", model, *SHORT).code == 0
