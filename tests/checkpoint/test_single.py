"""Single files, quantised by each format's own library, against diffusers on decoded weights."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from flux2_te import Encoder, Flux2TEWarning
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from tests import mistral
from tests import references as ref

PROMPTS = ["", "a red fox"]
SIZES = {
    "hidden_size": 80,
    "intermediate_size": 272,
    "num_hidden_layers": 3,
    "initializer_range": 0.05,
}
UP = "model.layers.1.mlp.up_proj"


def as_tensor(data):
    raw = data if isinstance(data, bytes) else json.dumps(data).encode()
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


def comfy_tensors(model, formats, marking):
    """Quantises matrices with `formats` in turn, and leaves `model` holding the decoded values."""
    kitchen = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    tensors, marks = {}, {}
    for name, weight in model.model.named_parameters(prefix="model"):
        layer, kind = name.removesuffix(".weight"), formats[len(tensors) % len(formats)]
        if weight.ndim == 1 or kind is None:
            tensors[name] = weight.bfloat16()
            weight.copy_(tensors[name])
            continue
        more = {}
        if kind == "nvfp4":
            scale = weight.abs().max() / (448 * 6)
            codes, blocks = kitchen.quantize_nvfp4(weight, scale, pad_16x=True)
            tensors |= {name: codes, f"{name}_scale": blocks, f"{name}_scale_2": scale}
            weight.copy_(kitchen.dequantize_nvfp4(codes, scale, blocks, torch.float32))
        elif kind == "mxfp8":
            codes, blocks = kitchen.quantize_mxfp8(weight, pad_32x=True)
            stored = blocks.view(torch.uint8) if marking == "header" else blocks
            tensors |= {name: codes, f"{name}_scale": stored}
            decoded = kitchen.dequantize_mxfp8(codes, blocks, torch.float32)
            weight.copy_(decoded[: len(weight), : weight.shape[1]])
        elif kind.startswith("int8"):
            layout = pytest.importorskip("comfy_kitchen.tensor").TensorWiseINT8Layout
            more = {"convrot": True, "convrot_groupsize": 16} if "convrot" in kind else {}
            codes, settings = layout.quantize(weight, per_channel=kind != "int8", **more)
            tensors |= {name: codes, f"{name}_scale": settings.scale}
            weight.copy_(layout.dequantize(codes, settings))
            kind, more = "int8_tensorwise", {"params": more} if marking == "header" else more
        else:
            scale = weight.abs().max() / 448
            codes = kitchen.quantize_per_tensor_fp8(weight.clone(), scale, getattr(torch, kind))
            names = (
                ("scale_weight", "scale_input")
                if marking == "old"
                else ("weight_scale", "input_scale")
            )
            tensors |= {name: codes, f"{layer}.{names[0]}": scale, f"{layer}.{names[1]}": scale * 9}
            weight.copy_(kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32))
        marks[layer] = {"format": kind, **more}
    if marking == "tensor":
        tensors |= {f"{layer}.comfy_quant": as_tensor(mark) for layer, mark in marks.items()}
    if marking == "old":
        tensors["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    header = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": marks})}
    return tensors, header if marking == "header" else None


@pytest.fixture
def model(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(byte_tokenizer())
    return ref.random_model(dtype=torch.float32, **SIZES)


def assert_equals_diffusers(path, model, folder):
    out = Encoder.load(path, layers=(0, 2, 3), max_length=48, precision="fp32").encode(PROMPTS)
    ref.assert_fp32_agrees(
        out, ref.diffusers_embeds(model, ref.load_tokenizer(folder), PROMPTS, (0, 2, 3), 48)
    )


@pytest.mark.parametrize(
    ("formats", "marking"),
    [
        ([None], None),
        (["float8_e4m3fn"], "tensor"),
        (["float8_e4m3fn"], "header"),
        (["float8_e4m3fn"], "old"),
        (["float8_e5m2"], "tensor"),
        (["nvfp4"], "header"),
        (["mxfp8"], "tensor"),
        (["mxfp8"], "header"),
        (["int8"], "tensor"),
        (["int8 by row"], "header"),
        (["int8 convrot"], "tensor"),
        (["int8 convrot"], "header"),
        ([None, "nvfp4", "float8_e4m3fn", "nvfp4", "float8_e4m3fn"], "tensor"),
    ],
)
def test_comfyui_files(model, tmp_path, formats, marking, monkeypatch):
    monkeypatch.setattr("flux2_te.checkpoint.quant.base.DECODED_WHILE_LOADING", 5000)
    tensors, metadata = comfy_tensors(model, formats, marking)
    save_file(tensors, tmp_path / "qwen.safetensors", metadata)
    with pytest.warns(Flux2TEWarning, match="no config.*theta 1e.06"):
        assert_equals_diffusers(tmp_path / "qwen.safetensors", model, tmp_path)


def test_a_config_beside_the_file_wins_if_it_is_this_models(model, tmp_path):
    other = ref.random_model(dtype=torch.float32, **SIZES, rope_parameters={"rope_theta": 50.0})
    other.save_pretrained(tmp_path)
    assert_equals_diffusers(tmp_path / "model.safetensors", other, tmp_path)
    ref.edit_json(tmp_path / "config.json", hidden_size=4096)
    assert_equals_diffusers(tmp_path / "model.safetensors", model, tmp_path)


def test_the_path_of_a_first_shard(qwen, own_qwen):
    (own_qwen / "model.safetensors.index.json").unlink()
    first = next(own_qwen.glob("model-00001-*"))
    ours, expected = (
        Encoder.load(m, max_length=32).encode("a").prompt_embeds for m in (first, qwen)
    )
    assert torch.equal(ours, expected)


def test_qwens_block_fp8(tmp_path):
    """transformers decodes the folder itself, where it has no GPU for FP8 or is told to."""
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    sizes = {
        "hidden_size": 256,
        "intermediate_size": 384,
        "head_dim": 64,
        "initializer_range": 0.05,
    }
    model, tensors = ref.random_model(**SIZES | sizes), {}
    for name, weight in model.state_dict().items():
        tensors[name] = weight.clone()
        if "_proj" in name:
            scales = (
                torch.rand(len(weight) // 128, weight.shape[1] // 128).add(0.5).bfloat16() / 1000
            )
            tensors[name] = (weight * 1000).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales.float() if "mlp" in name else scales
    model.config.save_pretrained(tmp_path)
    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    ref.edit_json(tmp_path / "config.json", quantization_config=settings)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "tokenizer.json").write_bytes(byte_tokenizer())
    decoded = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True)
    ).float()
    for name, weight in decoded.requires_grad_(False).named_parameters():
        if "_proj" in name:  # it rounds the product to the scales' type; we keep it whole
            exact = tensors[name].float() * tensors[f"{name}_scale_inv"].float().kron(
                torch.ones(128, 128)
            )
            torch.testing.assert_close(weight, exact, rtol=2**-8, atol=0)
            weight.copy_(exact)
    assert_equals_diffusers(tmp_path, decoded, tmp_path)


def test_a_pruned_mistral_file_with_its_tokenizer_inside(tmp_path, monkeypatch):
    from transformers.integrations.mistral import MistralConverter

    (tmp_path / "tekken.json").write_bytes(tekken := mistral.small_tekken())
    MistralConverter(str(tmp_path / "tekken.json")).converted().save(str(tmp_path / "theirs.json"))
    sizes = {
        "head_dim": 128,
        "vocab_size": 1500,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    model = ref.random_model(
        dtype=torch.float32, **mistral.SETTINGS | sizes, initializer_range=0.05
    )
    tensors, _ = comfy_tensors(model, ["float8_e4m3fn", None], "tensor")
    mistral.make_known(monkeypatch, model)
    gone = ("model.layers.30.", "model.layers.31.", "model.norm")
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(gone)}
    save_file(tensors | {"tekken_model": as_tensor(tekken)}, tmp_path / "mistral.safetensors")
    (tmp_path / "tokenizer.json").write_bytes(
        byte_tokenizer()
    )  # another model's, in the same folder
    out = Encoder.load(tmp_path / "mistral.safetensors", precision="fp32").encode(mistral.PROMPTS)
    ref.assert_fp32_agrees(out, mistral.diffusers_embeds(model, tmp_path / "theirs.json"))


def test_with_no_tokenizer_and_no_hub_the_message_names_the_flag(model, tmp_path, folder):
    save_file(model.model.state_dict(), tmp_path / "qwen.safetensors")
    shutil.move(tmp_path / "tokenizer.json", folder / "elsewhere.json")
    arguments = (
        "-m",
        "flux2_te",
        "encode",
        "a",
        "--model",
        tmp_path / "qwen.safetensors",
        "--layers",
        1,
    )
    run = ref.run_python(*arguments, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub"))
    assert run.returncode == 1 and "with --tokenizer" in run.stderr.splitlines()[-1]


ONE, INT8 = torch.ones(()), {"format": "int8_tensorwise"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.comfy_quant": as_tensor({"format": "convrot_w4a4"})}, "is convrot_w4a4"),
        ({f"{UP}.comfy_quant": as_tensor({"format": "mxfp8"})}, r"needs \[272, 96\]"),
        ({f"{UP}.comfy_quant": as_tensor(INT8)}, "is F8_E4M3, not I8"),
        ({f"{UP}.comfy_quant": as_tensor(INT8 | {"convrot": True})}, "groups of 256 for 80 col"),
        (
            {f"{UP}.comfy_quant": as_tensor(INT8 | {"convrot": True, "convrot_groupsize": 8})},
            "groups of 8",
        ),
        ({f"{UP}.SCB": ONE}, "bitsandbytes in 8 bits"),
        ({f"{UP}.comfy_quant": as_tensor({"format": "float8_e4m3fn", "convrot": True})}, "convrot"),
        ({f"{UP}.comfy_quant": as_tensor(b"{")}, "unreadable comfy_quant"),
        ({f"{UP}.comfy_quant": None}, "ModelOpt"),
        ({f"{UP}.pre_quant_scale": ONE}, "pre_quant_scale"),
        ({f"{UP}.weight.absmax": ONE}, "bitsandbytes"),
        ({f"{UP}.qweight": ONE}, "AWQ"),
        ({f"{UP}.qweight": ONE, f"{UP}.g_idx": ONE.clone()}, "is GPTQ"),
        ({f"{UP}.weight_scale": None}, "weight_scale is missing"),
        ({f"{UP}.weight_scale": torch.ones(272)}, "weight_scale has shape"),
        ({f"{UP}.weight_scale": ONE * 0}, "weight_scale is all zeros"),
        ({f"{UP}.weight": torch.zeros(272, 80, dtype=torch.float8_e4m3fn)}, "all zeros"),
        ({f"{UP}.weight_scale_2": ONE}, "does not account for .*weight_scale_2"),
        ({"visual.x": ONE}, "Qwen3-VL"),
    ],
)
def test_other_quantisations_and_damage_are_refused_by_name(
    model, tmp_path, refused, changes, message
):
    tensors = comfy_tensors(model, ["float8_e4m3fn"], "tensor")[0] | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "q.safetensors")
    assert re.search(
        message, refused("encode", "a", "--model", tmp_path / "q.safetensors", "--layers", 3)
    )


@pytest.mark.parametrize(
    ("name", "message"), [("m.bin", "never loaded"), ("m.dat", "not a safetensors")]
)
def test_a_pickle_is_not_loaded(refused, tmp_path, name, message):
    torch.save({"x": ONE}, tmp_path / name)
    assert message in refused("encode", "a", "--model", tmp_path / name)


@pytest.mark.parametrize("marking", ["tensor", "old"])
def test_an_all_in_one_checkpoint(model, tmp_path, marking):
    tensors, _ = comfy_tensors(model, ["float8_e4m3fn", None], marking)
    tensors = {f"text_encoders.qwen3_4b.transformer.{name}": t for name, t in tensors.items()}
    others = (
        "model.diffusion_model.double_stream_modulation_img.lin.weight",
        "vae.decoder.conv_in.weight",
    )
    save_file(tensors | {name: torch.ones(1) for name in others}, tmp_path / "all.safetensors")
    assert_equals_diffusers(tmp_path / "all.safetensors", model, tmp_path)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("double_blocks.0.img_attn.qkv.weight", "an image model"),
        ("single_transformer_blocks.0.w transformer_blocks.0.attn.to_q.weight", "an image model"),
        ("decoder.conv_in.weight", "a VAE"),
        ("diffusion_model.double_blocks.0.img_attn.qkv.lora_A.weight", "a LoRA"),
    ],
)
def test_another_kind_of_model_is_named(refused, tmp_path, name, kind):
    save_file({each: torch.ones(1) for each in name.split()}, path := tmp_path / "m.safetensors")
    assert f"is {kind}, not a text encoder" in refused("encode", "a", "--model", path)


@pytest.mark.parametrize("rotated_in", ["header", "tensor"])
def test_a_layer_that_is_marked_twice_keeps_all_of_both_marks(model, tmp_path, rotated_in):
    tensors, header = comfy_tensors(model, ["int8 convrot"], "header")
    whole = json.loads(header["_quantization_metadata"])["layers"]
    short = dict.fromkeys(whole, INT8)
    in_header, in_tensors = (whole, short) if rotated_in == "header" else (short, whole)
    tensors |= {f"{layer}.comfy_quant": as_tensor(mark) for layer, mark in in_tensors.items()}
    header = {"_quantization_metadata": json.dumps({"layers": in_header})}
    save_file(tensors, tmp_path / "m.safetensors", header)
    assert_equals_diffusers(tmp_path / "m.safetensors", model, tmp_path)


def test_marks_that_contradict_each_other_are_refused(refused, model, tmp_path):
    tensors, header = comfy_tensors(model, ["int8 convrot"], "header")
    tensors[f"{UP}.comfy_quant"] = as_tensor(INT8 | {"convrot": False})
    save_file(tensors, path := tmp_path / "m.safetensors", header)
    error = refused("encode", "a", "--model", path, "--layers", 2)
    assert "convrot True in the header and False in a tensor" in error


def test_a_file_with_no_qk_norms_and_no_known_shape_needs_its_config(refused, tmp_path):
    source = ref.save_random_model(tmp_path / "llama", family="llama", head_dim=128)
    (source / "config.json").unlink()
    error = refused("encode", "a", "--model", source / "model.safetensors", "--recipe", "klein")
    assert "do not tell its rope theta. Put the model's config.json beside it" in error
