"""A quantised file means what its source meant, wherever it lies and whatever lies beside it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.config.options import Options
from flux2_te.spec import resolve
from flux2_te.tokenizer.files import from_tekken
from flux2_te.verify.compare import judge
from tests import mistral
from tests import references as ref

SIZES = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 256}
RELEASED = Path(__file__).parents[1] / "released/9647a3a"


PROMPT = "an ohwx fox"
FLAGS = {"layers": (1, 2), "max_length": 200, "precision": "fp32"}


def encoded(model, **flags):
    return Encoder.load(model, **FLAGS | flags).encode(PROMPT).prompt_embeds


def is_within_int8(embeds, source, **flags):
    """Judges embeddings by INT8's limit, against transformers on the source."""
    spec = resolve(Options(str(source), **FLAGS | flags))
    judgement = judge(spec, [PROMPT], embeds, "int8")
    return not judgement.mask_fault and all(verdict.passed for verdict in judgement.verdicts)


@pytest.fixture
def quantized(cli):
    def run(source, path="q.safetensors"):
        assert cli("quantize", "--model", source, "-o", path).code == 0
        return path

    return run


@pytest.fixture
def source(tmp_path):
    return ref.save_random_model(tmp_path / "source", **SIZES)


@pytest.mark.parametrize("tokenizer", ["tekken.json", "tokenizer.json"])
def test_devs_padding_side(quantized, tmp_path, tokenizer):
    source = tmp_path / "source"
    ref.save_random_model(source, **mistral.SETTINGS | SIZES, head_dim=128, vocab_size=1500)
    (source / "tokenizer.json").unlink()
    tekken = mistral.small_tekken()
    (source / tokenizer).write_bytes(tekken if "tekken" in tokenizer else from_tekken(tekken, ""))
    padded_left = encoded(source)
    Path("tokenizer.json").write_bytes(from_tekken(tekken, ""))  # another model's, with no config
    (source / "tokenizer_config.json").write_text('{"padding_side": "right"}')
    assert not is_within_int8(padded_left, source)
    assert is_within_int8(encoded(quantized(source)), source)


def test_added_tokens(quantized, source):
    plain = encoded(source)
    Path("tokenizer.json").write_bytes(byte_tokenizer())
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens(["ohwx"])
    tokenizer.save(str(source / "tokenizer.json"))
    assert not is_within_int8(plain, source)
    assert is_within_int8(encoded(quantized(source)), source)
    given = {"tokenizer": "tokenizer.json"}
    assert is_within_int8(encoded("q.safetensors", **given), source, **given)


def test_krea_2s_taps(quantized, tmp_path):
    from tests.recipes.models import random_vl

    source = tmp_path / "pipe"
    random_vl(num_hidden_layers=3).save_pretrained(source / "text_encoder")
    (source / "text_encoder/tokenizer.json").write_bytes(byte_tokenizer())
    index = {"_class_name": "Krea2Pipeline", "text_encoder_select_layers": [2, 1]}
    (source / "model_index.json").write_text(json.dumps(index | {"_name_or_path": "/home/me"}))
    assert is_within_int8(encoded(quantized(source), layers=None), source, layers=(2, 1))
    kept = Encoder.load("q.safetensors").embedder.spec.checkpoint.pipeline_settings()
    assert kept == {"text_encoder_select_layers": [2, 1]}


def add_adapter(folder, modules=("q_proj", "down_proj")):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules=list(modules), init_lora_weights=False)
    model = peft.get_peft_model(ref.load_model(folder), settings)
    model.save_pretrained(folder, save_embedding_layers=False)


def test_an_adapter_is_merged_once(quantized, source):
    plain = encoded(source)
    add_adapter(source)
    assert not is_within_int8(plain, source)
    assert is_within_int8(encoded(quantized(source, source / "q.safetensors")), source)


def test_an_adapter_of_the_output_head_is_refused(refused, source):
    add_adapter(source, ["lm_head"])
    assert "output head" in refused("quantize", "--model", source, "-o", "q.safetensors")


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("config.json", {"tie_last_hidden_states": False}, "tie_last_hidden_states"),
        ("tokenizer_config.json", {"pad_token": "<|im_end|>"}, "pad token"),
    ],
)
def test_what_is_refused_in_the_source_is_refused_in_the_file(
    quantized, refused, source, file, settings, cause
):
    (source / "tokenizer_config.json").write_text("{}")
    ref.edit_json(source / file, **settings)
    assert cause in refused("encode", "a", "--model", quantized(source), "--layers", 3)


def test_another_models_config_beside_the_file_is_not_read(quantized, source):
    shutil.copy(source / "config.json", "config.json")
    ref.edit_json(Path("config.json"), rms_norm_eps=1.0)
    assert is_within_int8(encoded(quantized(source)), source)


def test_a_file_of_version_1_gives_what_its_release_gave(folder):
    shutil.copy(RELEASED / "quantized.safetensors", "q.safetensors")
    Path("tokenizer.json").write_bytes(byte_tokenizer())
    stored = load_file(RELEASED / "quantized_fox.safetensors")["prompt_embeds"]
    encoder = Encoder.load("q.safetensors", layers=(1,), precision="fp32")  # as Z-Image
    torch.testing.assert_close(encoder.encode("a fox").prompt_embeds, stored, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"flux2_te_weights_version": "3"}, "a later flux2-te"),
        ({"flux2_te_settings": "AAAA"}, "damaged"),
    ],
)
def test_a_header_that_cannot_be_read_is_an_error(quantized, refused, source, change, cause):
    with safe_open(quantized(source), "pt") as file:
        metadata = file.metadata() | change
    save_file(load_file("q.safetensors"), "other.safetensors", metadata)
    assert cause in refused("encode", "a", "--model", "other.safetensors")
