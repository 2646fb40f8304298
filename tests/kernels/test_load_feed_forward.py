import pytest
import torch
from safetensors.torch import save_file

from flux2_te import Flux2TEError
from flux2_te.kernels import load_feed_forward

NAMES = ("up.w", None, "down.w", "down.b")


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    shapes = {"up.w": (8, 4), "down.w": (3, 8), "down.b": (3,)}
    shapes |= {"h.0.mlp.fc1.weight": (8, 4), "h.0.mlp.fc2.weight": (4, 8), "h.0.mlp.fc2.bias": (4,)}
    return {name: torch.randn(shape).half() for name, shape in shapes.items()}


def test_a_sharded_folder_a_shard_and_a_state_dict(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 12, "intermediate_size": 20, "vocab_size": 9, "num_hidden_layers": 3}
    model = BertModel(BertConfig(**sizes))
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    first, second = model.encoder.layer[1].intermediate.dense, model.encoder.layer[1].output.dense
    for checkpoint in (tmp_path, next(tmp_path.glob("model-00001-*")), model.state_dict()):
        weights = load_feed_forward(checkpoint, "encoder.layer.1.")
        expected = (first.weight, first.bias, second.weight, second.bias)
        torch.testing.assert_close(tuple(weights), expected, rtol=0, atol=0)
        assert weights.w1.data_ptr() != first.weight.data_ptr()


def test_names_missing_biases_and_types(tensors, tmp_path):
    save_file(tensors, path := tmp_path / "a.safetensors")
    w1, b1, w2, b2 = load_feed_forward(str(path), names=NAMES, dtype=torch.float32)
    expected = [tensors[name].float() for name in ("up.w", "down.w", "down.b")]
    torch.testing.assert_close([w1, w2, b2], expected, rtol=0, atol=0)
    weights = load_feed_forward(path, "h.0")
    assert b1 is weights.b1 is None and torch.equal(weights.b2, tensors["h.0.mlp.fc2.bias"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a layer's prefix or names"),
        ({"prefix": "h.0", "names": NAMES}, "either"),
        ({"prefix": "h.1"}, "under 'h.1'; one prefix that has one is 'h.0'"),
        ({"names": NAMES[:2]}, "w1, b1, w2 and b2"),
        ({"names": ("up.w", "up.b", *NAMES[2:])}, "the tensor up.b is missing"),
        ({"names": ("down.w", None, "up.w", None)}, r"not two nn.Linear.*down.w \[3, 8\]"),
        ({"names": ("up.w", "down.b", "down.w", None)}, "not two nn.Linear"),
        ({"prefix": "h.0", "dtype": "bf16"}, "torch's float types"),
        ({"names": ("fp8", *NAMES[1:])}, "quantis"),
    ],
)
def test_refusals(tensors, tmp_path, arguments, message):
    tensors["fp8"] = tensors["up.w"].to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors")
    for checkpoint in (tensors, tmp_path):
        with pytest.raises(Flux2TEError, match=message):
            load_feed_forward(checkpoint, **arguments)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.bin", "pickles are never loaded"),
        ("a/b.safetensors", "not a file"),
        (".", "neither"),
        (torch.nn.ReLU(), "not a ReLU"),
    ],
)
def test_what_is_no_checkpoint(folder, name, message):
    (folder / "model.bin").touch()
    with pytest.raises(Flux2TEError, match=message):
        load_feed_forward(name, "h.0")
