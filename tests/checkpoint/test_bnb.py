"""Folders that transformers writes with bitsandbytes, against the weights that it decodes."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te.checkpoint.containers.safetensors_header import read_shard
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.checkpoint.quant.bnb import _four_bit
from flux2_te.config.options import Options
from flux2_te.spec import resolve
from tests import references as ref
from tests.checkpoint.test_single import SIZES, as_tensor, assert_equals_diffusers

UP = "model.layers.1.mlp.up_proj.weight"
STATE = f"{UP}.quant_state.bitsandbytes__nf4"


def load_in_four_bits(folder, **settings):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", **settings
    )


def save_in_four_bits(folder, kind, nested, **sizes):
    from transformers import BitsAndBytesConfig

    ref.random_model(**sizes).save_pretrained(folder / "plain")
    pytest.importorskip("bitsandbytes")
    how = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    load_in_four_bits(folder / "plain", quantization_config=how).save_pretrained(folder / kind)
    (folder / kind / "tokenizer.json").write_bytes(byte_tokenizer())
    return folder / kind


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("nf4", False), ("fp4", True)])
def test_a_folder_and_its_file_alone(tmp_path, kind, nested):
    folder = save_in_four_bits(tmp_path, kind, nested, **SIZES)
    if not nested:  # older files have no quant_method, and transformers goes by load_in_4bit
        config = json.loads((folder / "config.json").read_text())
        del config["quantization_config"]["quant_method"]
        (folder / "config.json").write_text(json.dumps(config))
    decoded = load_in_four_bits(folder).dequantize().requires_grad_(False)
    assert_equals_diffusers(folder, decoded, folder)
    (folder / "config.json").unlink()
    assert_equals_diffusers(folder / "model.safetensors", decoded, folder)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_run_and_storage_type(tmp_path, seed):
    theirs, pick = pytest.importorskip("bitsandbytes.functional"), random.Random(seed)
    torch.manual_seed(seed)
    shape = pick.randrange(2, 300, 2), pick.randrange(2, 400, 2)
    codes, state = theirs.quantize_4bit(
        torch.randn(shape) * torch.rand(shape[0], 1),
        blocksize=pick.choice([64, 128, 512]),
        compress_statistics=seed % 2,
        quant_type="nf4",
    )
    parts = {f"w.{name}": part for name, part in state.as_dict(packed=True).items()}
    stored = codes.flatten().view(torch.bfloat16 if seed % 3 else torch.uint8)[:, None]
    save_file({"w": stored, **parts}, tmp_path / "w.safetensors")
    ours = _four_bit("w", "nf4", shape, read_shard(tmp_path / "w.safetensors").__getitem__)
    torch.testing.assert_close(ours.read(), theirs.dequantize_4bit(codes, state), rtol=1e-6, atol=0)


def test_damage_is_refused_and_the_offset_is_part_of_the_identity(tmp_path, refused):
    folder = save_in_four_bits(tmp_path, "nf4", True, **SIZES)
    whole = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    state = json.loads(whole[STATE].numpy().tobytes())

    def change(name, value):
        tensors = {key: t for key, t in (whole | {name: value}).items() if t is not None}
        save_file(tensors, folder / "model.safetensors")
        return "encode", "a", "--model", folder, "--layers", 3

    assert "quant_state is damaged" in refused(*change(STATE, as_tensor(b"[")))
    assert "quant_state is damaged" in refused(*change(STATE, as_tensor(state | {"blocksize": 0})))
    assert "needs [272, 80]" in refused(*change(STATE, as_tensor(state | {"shape": [80, 272]})))
    assert "nested_absmax is missing" in refused(*change(f"{UP}.nested_absmax", None))
    assert "absmax is all zeros" in refused(*change(f"{UP}.absmax", whole[f"{UP}.absmax"] * 0))
    assert "do not match its shape" in refused(*change(UP, whole[UP][1:]))
    seen = set()
    for offset in (0.1, 0.2):
        change(STATE, as_tensor(state | {"nested_offset": offset}))
        seen.add(resolve(Options(model=str(folder), layers=(3,))).weights_sha256({}))
    assert len(seen) == 2
