"""Files of small random encoders with a vision tower, named as those that users download."""

import gguf
import torch
from safetensors.torch import save_file

from tests.checkpoint.test_gguf_file import finish


def _random_tensors(model):
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, blank in model.state_dict().items():
        values = torch.randn(blank.shape, generator=generator)
        if blank.ndim > 1:
            values /= blank[0].numel() ** 0.5
        elif name.endswith("weight"):
            values = 1 + values / 4
        tensors[name] = values.bfloat16()
    return tensors


def tensors_of(name):
    import comfy.ops
    from comfy.text_encoders import llama, qwen3vl

    arguments = ({}, torch.float32, "meta", comfy.ops.manual_cast)
    if name == "qwen_2.5_vl":
        tensors = _random_tensors(llama.Qwen25_7BVLI(*arguments))
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}
    tensors = _random_tensors(qwen3vl._make_qwen3vl_model(name)(*arguments))
    renamed = {}
    for key, tensor in tensors.items():
        if key.startswith("visual."):
            key = f"model.{key}"
        renamed[key.replace("model.lm_head.", "lm_head.")] = tensor
    return renamed


def save_all(folder):
    for name in ("qwen3vl_4b", "qwen3vl_8b", "qwen_2.5_vl"):
        save_file(tensors_of(name), folder / f"{name}.safetensors")


def save_as_gguf(tensors, path, architecture, theta):
    """Writes the trunk alone, as llama.cpp does. The small models have two heads of 128."""
    depth = sum(name.endswith("input_layernorm.weight") for name in tensors)
    mlp_width, width = tensors["model.layers.0.mlp.up_proj.weight"].shape
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(depth)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(mlp_width)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_key_length(128)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(theta)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, depth)
    for name, tensor in tensors.items():
        if "visual." not in name:
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.float().numpy())
    finish(writer, path)


def image(seed, height=64, width=96):
    """Returns noise of a colour that depends on the seed."""
    generator = torch.Generator().manual_seed(seed)
    colour = torch.rand(3, generator=generator)
    return colour * torch.rand(1, height, width, 3, generator=generator)
