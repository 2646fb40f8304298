"""`flux2-te quantize`, against transformers and against comfy-kitchen's own INT8 matmul."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.engine.weights.balancing import balanced, balances
from flux2_te.quantize.writing import Int8File
from flux2_te.verify.accuracy import group_errors, row_errors
from tests import mistral
from tests import references as ref

SIZES = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 256}
OUT = ("-o", "q.safetensors")


def with_kitchens_matmuls(model, file):
    """A copy of transformers' model that computes from the file, with INT8 on both sides."""
    kitchen = pytest.importorskip("comfy_kitchen")
    model, tensors = copy.deepcopy(model), load_file(file)
    for name, part in model.named_modules():
        if f"{name}.comfy_quant" in tensors:
            marker = json.loads(tensors[f"{name}.comfy_quant"].numpy().tobytes())
            assert marker.pop("format") == "int8_tensorwise" and marker["convrot"]
            weights = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
            part.forward = lambda x, w=weights, m=marker: kitchen.int8_linear(
                x, *w, out_dtype=torch.float32, **m
            )
        elif name.endswith("norm"):
            part.weight.data = tensors[f"{name}.weight"].float()
    return model


@pytest.mark.parametrize("seed", range(4))
def test_a_balanced_model_has_the_same_hidden_states(tmp_path, seed):
    settings = [{}, {"attention_bias": True}, {"num_key_value_heads": 1}, {"family": "mistral"}][
        seed
    ]
    ref.save_random_model(tmp_path, seed=seed, **SIZES, **settings)
    ref.edit_json(tmp_path / "config.json", sliding_window=None)
    checkpoint, model = open_checkpoint(str(tmp_path)), ref.load_model(tmp_path).model
    ids = torch.randint(272, (2, 20))
    truth, before = model(ids).last_hidden_state, model.layers[1].mlp.down_proj.weight.clone()
    tensors, cpu = checkpoint.tensors(3), torch.device("cpu")
    for balance in balances(
        tensors["embed_tokens.weight"].table(), tensors, checkpoint.config, 3, cpu
    ):
        for name, changed in balanced(tensors, balance).items():
            changed.read_into(model.get_parameter(name).data)
    assert row_errors(model(ids).last_hidden_state, truth).max() < 1e-4
    assert row_errors(model.layers[1].mlp.down_proj.weight, before).min() > 0.01


def test_on_trained_weights_the_error_is_under_half_of_fp8s(smollm2, tmp_path):
    checkpoint, model = open_checkpoint(str(smollm2)), ref.load_model(smollm2)
    with (tmp_path / "q.safetensors").open("wb") as file:
        Int8File(checkpoint, checkpoint.tensors(30), {}, b"", {}).write(file, lambda: None)
    texts = ["<|im_start|>user\n<|im_end|>\n", "Two red foxes", "雪の森の狐, лиса", "\n7 kites"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, padding_side="right")
    given = tokenizer(texts, padding=True, return_tensors="pt")

    def taps(model):
        states = model.model(**given, output_hidden_states=True).hidden_states
        return torch.cat([states[tap] for tap in (9, 18, 27)], -1)

    truth, int8 = taps(model), taps(with_kitchens_matmuls(model, tmp_path / "q.safetensors"))
    fp8 = taps(ref.emulate_qwen_fp8(model))
    ours, peer = (group_errors(each, truth, given.attention_mask, 3) for each in (int8, fp8))
    print(*(f"{a.rows} {a.mean:.4f}/{b.mean:.4f}" for a, b in zip(ours, peer, strict=True)))
    assert all(a.mean <= 0.5 * b.mean for a, b in zip(ours, peer, strict=True))


def encoded(model, **flags):
    encoder = Encoder.load(model, layers=(1, 2), max_length=200, precision="fp32", **flags)
    return encoder.encode("a fox").prompt_embeds


@pytest.mark.parametrize("kind", ["qwen3", "gguf", "qwen3_vl", "mistral"])
def test_the_file_reads_back_with_what_comfyui_needs_beside_the_trunk(cli, tmp_path, kind):
    source, flags, beside = tmp_path / "source", {}, "lm_head.weight"
    Path("tokenizer.json").write_bytes(byte_tokenizer())
    if kind == "qwen3_vl":
        from tests.recipes.models import random_vl

        random_vl(num_hidden_layers=3).save_pretrained(source)
        flags = {"recipe": "krea-2", "tokenizer": "tokenizer.json"}
        beside = "model.visual.merger.linear_fc2.weight"
    elif kind == "mistral":
        ref.save_random_model(source, **mistral.SETTINGS | SIZES, head_dim=128, vocab_size=1500)
        (source / "tokenizer.json").unlink()
        (source / "tekken.json").write_bytes(mistral.small_tekken())
        beside = "tekken_model"
    else:
        ref.save_random_model(source, **SIZES)
    if kind == "gguf":
        from tests.checkpoint import test_gguf_file as gguf

        def head(writer):
            writer.add_tensor("output.weight", torch.ones(272, 64).numpy())

        model = ref.load_model(source)
        source = gguf.write(tmp_path / "m.gguf", model, "qwen3", byte_tokenizer(), extra=head)
    result = cli("quantize", "--model", source, *OUT)
    assert (result.code, result.out) == (0, "q.safetensors\n") and "3/3 layers" in result.err
    assert beside in load_file("q.safetensors")
    assert (
        1e-4 < row_errors(encoded("q.safetensors", **flags), encoded(source, **flags)).max() < 0.05
    )


def test_the_file_keeps_its_image_model(cli, tmp_path):
    ref.save_random_model(tmp_path / "pipe/text_encoder", **SIZES)
    (tmp_path / "pipe/model_index.json").write_text('{"_class_name": "ZImagePipeline"}')
    cli("quantize", "--model", tmp_path / "pipe", *OUT)
    Path("tokenizer.json").write_bytes(byte_tokenizer())
    assert Encoder.load("q.safetensors").encode("a").prompt_embeds.shape[1:] == (
        20,
        64,
    )  # text rows


def test_no_file_is_replaced_unasked_and_a_failure_leaves_none(cli, refused, tmp_path):
    source = ref.save_random_model(tmp_path / "source", shard_size="50KB", **SIZES)
    job = ("quantize", "--model", source, *OUT)
    Path("q.safetensors").write_text("mine")
    assert "pass --overwrite" in refused(*job)
    assert cli(*job, "--overwrite").code == 0
    whole, own = Path("q.safetensors").read_bytes(), ("--model", "q.safetensors", *OUT)
    assert "are being read" in refused("quantize", *own, "--overwrite")
    ref.edit_tensor(source, "model.layers.2.mlp.up_proj.weight", lambda w: w * torch.nan)
    assert "holds NaN" in refused(*job, "--overwrite")
    assert Path("q.safetensors").read_bytes() == whole


def test_what_is_refused(refused, tmp_path, monkeypatch):
    source = ref.save_random_model(tmp_path / "source", **SIZES)
    assert "must end in .safetensors" in refused("quantize", "--model", source, "-o", "q.gguf")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 5}))
        assert "its disk has" in refused("quantize", "--model", source, *OUT)
    ref.edit_json(
        source / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e6}
    )
    assert "has the theta 5000000.0" in refused("quantize", "--model", source, *OUT)
