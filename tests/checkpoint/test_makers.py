"""Our decoders against those of each format's makers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Flux2TEError, TextEncoder
from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.checkpoint.quant.bits import low_bits_first, unpacked
from flux2_te.config.options import Options
from flux2_te.spec import recipe_name
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.checkpoint import makers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_decodes(made, kind, path=None):
    checkpoint = open_checkpoint(str(path or made.path))
    tensors = checkpoint.tensors(2) | {"head": checkpoint.head()}
    assert kind in tensors["layers.1.mlp.down_proj.weight"].kind
    for name, theirs in made.weights.items():
        tensors[name].read_into(ours := torch.empty(theirs.shape, device=DEVICE))
        assert row_errors(ours, theirs).max() < 2e-6, name


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_that_follow_each_other(bits):
    codes = torch.randint(2**bits, (24,), generator=torch.Generator().manual_seed(bits)).tolist()
    data = sum(code << bits * n for n, code in enumerate(codes)).to_bytes(3 * bits, "little")
    packed = torch.tensor([list(data)], dtype=torch.uint8)
    assert unpacked(packed, low_bits_first(bits))[0].tolist() == codes


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"codebook": False, "group_size": 32, "convrot_groupsize": 64},
        {"symmetric": False, "scale_dtype": torch.float32},
        {"bits": 3},
        {"bits": 5, "codebook": False, "group_size": 32},
        {"bits": 6, "codebook": False},
    ],
)
def test_comfyuis_w3a8_to_w6a8(tmp_path, options):
    assert_decodes(makers.grouped(tmp_path, options), "a8_int8")


def test_nvfp4_with_a_scale_for_its_input(tmp_path):
    assert_decodes(makers.smoothed_nvfp4(tmp_path), "nvfp4 smoothed")


@pytest.mark.parametrize("kind", ["qint8", "qfloat8_e4m3fn", "qfloat8_e5m2"])
def test_quanto_as_a_folder_and_as_a_lone_file(tmp_path, kind):
    assert_decodes(made := makers.quanto(tmp_path, kind), "quanto")
    (tmp_path / "config.json").unlink()
    assert_decodes(made, "quanto", tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("float8_e4m3fn_rowwise", {"scaling_mode": "row"}),
        ("float8_e4m3fn_blockwise", {"scaling_mode": "block", "block_size": 64}),
        ("int8_blockwise", {"int8": True, "scaling_mode": "block", "block_size": 128}),
    ],
)
def test_convert_to_quant(tmp_path, kind, options):
    assert_decodes(makers.convert_to_quant(tmp_path, **options), kind)


SDNQ_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 9)]
SDNQ_TYPES += ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float5_e2m3fnu", "float6_e3m2fn"]


@pytest.mark.parametrize(
    "options",
    [
        *({"weights_dtype": kind} for kind in SDNQ_TYPES),
        {"weights_dtype": "uint4", "use_svd": True, "use_hadamard": True},
        {"weights_dtype": "int8", "use_svd": True, "use_quantized_matmul": True},
        {"weights_dtype": "uint4", "use_svd": True, "use_quantized_matmul": True},
        {
            "weights_dtype": "uint3",
            "use_dynamic_quantization": True,
            "dynamic_loss_threshold": 0.04,
        },
        {"weights_dtype": "int4", "modules_dtype_dict": {"float4_e2m1fn": ["up_proj"]}},
        {"weights_dtype": "fp8", "modules_dtype_dict": {"fp4": ["up_proj"], "ufp5": ["q_proj"]}},
        {"weights_dtype": "uint3", "modules_dtype_dict": {"minimum_6bit": ["up_proj"]}},
        {"weights_dtype": "uint2", "modules_dtype_dict": {"minimum_4bit": ["up_proj"]}},
        {"weights_dtype": "int8", "modules_dtype_dict": {"minimum_6bit": ["up_proj"]}},
        {"weights_dtype": "int4", "use_hadamard": True, "hadamard_group_size": 128},
    ],
    ids=str,
)
def test_sdnq(tmp_path, options):
    assert_decodes(made := makers.sdnq(tmp_path, options), "sdnq")
    assert_decodes(made, "sdnq", tmp_path / "model.safetensors")


def test_every_small_float_of_sdnq():
    common = pytest.importorskip("sdnq.common")
    from sdnq.packed_float import unpack_float

    from flux2_te.checkpoint.quant.sdnq import _SHORT_NAMES, _packing, _Type

    packed = torch.randint(256, (1, 8 * 840), generator=torch.Generator().manual_seed(0)).byte()
    names = [n for n, about in common.dtype_dict.items() if about["is_packed"] and "float" in n]
    read = {name: kind for name in names if (kind := _Type.named(name))}
    for name, kind in read.items():
        ours = [kind.value(code) for code in unpacked(packed, _packing(kind.bits))[0].tolist()]
        runs = packed.view(-1, {3: 3, 5: 5, 6: 3, 7: 7}.get(kind.bits, 1)).squeeze(1)
        assert unpack_float(runs, name, (len(ours),)).tolist() == ours, name
    assert len(read) > 30
    assert all(common.dtype_dict[a] is common.dtype_dict[b] for a, b in _SHORT_NAMES.items())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_codebook": True}, "SDNQ with use_codebook"),
        ({"weights_dtype": "int12"}, "SDNQ's int12"),
        ({"weights_dtype": "int6"}, "do not match its shape"),
        ({"weights_dtype": "int4"}, "does not account for the tensor .*zero_point"),
        ({"modules_dtype_dict": {"int4": ["layers.*"]}}, "follow a pattern"),
        (None, "without the config.json"),
    ],
)
def test_what_sdnq_leaves_open_is_refused_by_name(tmp_path, change, message):
    makers.sdnq(tmp_path, {"weights_dtype": "uint4"})
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    ref.edit_json(tmp_path / "config.json", quantization_config=change and saved | change)
    with pytest.raises(Flux2TEError, match=message):
        open_checkpoint(str(tmp_path)).tensors(2)


@pytest.mark.parametrize("bits", [None, 3, 4, 5, 6, 8])
def test_mflux_by_any_of_its_paths(tmp_path, bits):
    made = makers.mflux(tmp_path, bits)
    for path in ("", "text_encoder", "text_encoder/1.safetensors"):
        assert_decodes(made, "mlx" if bits else "bfloat16", tmp_path / path)
        assert recipe_name(Options(str(tmp_path / path))) == "klein"


def test_text_encoder_opens_an_mflux_folder(tmp_path):
    made, ids = makers.mflux(tmp_path, 8), torch.arange(3, 12)[None]
    for named in ({}, {"subfolder": "text_encoder"}):
        ours = TextEncoder.from_pretrained(tmp_path, dtype=torch.float32, **named)
        ours.requires_grad_(False)
        theirs = type(ours)(ours.config).float()
        stored = open_checkpoint(str(tmp_path)).tensors(2)
        theirs.load_state_dict({k: made.weights.get(k, v.read()) for k, v in stored.items()})
        assert row_errors(*(m(ids).last_hidden_state for m in (ours, theirs))).max() < 1e-4


@pytest.mark.parametrize(
    ("theta", "image_tensor", "expected"),
    [
        (1e6, "cap_embedder.1.weight", "z-image"),
        (5e6, "txtfusion.projector.weight", "krea-2"),
        (1e6, "blocks.0.weight", "unknown image model"),
        (1e4, "cap_embedder.1.weight", "neither Qwen3 nor Qwen3-VL"),
    ],
)
def test_an_mflux_folders_model_and_theta_are_never_guessed(
    tmp_path, theta, image_tensor, expected
):
    makers.mflux(tmp_path, 4, theta, image_tensor)
    if " " in expected:
        with pytest.raises(Flux2TEError, match=expected):
            recipe_name(Options(str(tmp_path)))
    else:
        assert recipe_name(Options(str(tmp_path))) == expected
        assert open_checkpoint(str(tmp_path)).config.theta == theta


def test_mlxs_other_modes_are_refused_by_name(tmp_path):
    made = makers.mflux(tmp_path, 4)
    tensors = {}
    for shard in (made.path / "text_encoder").glob("*.safetensors"):
        tensors |= {n: t for n, t in load_file(shard).items() if not n.endswith("biases")}
    save_file(tensors, tmp_path / "m.safetensors")
    with pytest.raises(Flux2TEError, match="MLX's mxfp4"):
        open_checkpoint(str(tmp_path / "m.safetensors")).tensors(2)
