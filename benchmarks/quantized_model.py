"""Writes one quantised file of random weights: quantized_model.py SHAPE KIND TOKENIZER FILE.

KIND is fp8, int8, nvfp4, nvfp4_awq, w4a8 or a GGUF type such as Q4_K. It has only the layers that
the recipe needs, unless it is Qwen3-VL, which is whole.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomTensor
from flux2_te.checkpoint.tensor_names import FINAL_NORM, needed_shapes
from flux2_te.config.recipe_choice import choose_recipe
from flux2_te.tokenizer.files import read_tokenizer
from tests.quantized import gguf_blocks

shape, kind, tokenizer, file = sys.argv[1:]
is_vl = SHAPES[shape].family == "qwen3_vl"
depth = SHAPES[shape].depth if is_vl else max(choose_recipe(SHAPES[shape].family, None).taps)
config = replace(SHAPES[shape], depth=depth)
shapes = needed_shapes(config, depth, False) | {FINAL_NORM: (config.hidden,)}  # for llama.cpp


MARKERS = {
    "fp8": {"format": "float8_e4m3fn"},
    "int8": {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256},
    "nvfp4": {"format": "nvfp4"},
    "nvfp4_awq": {"format": "nvfp4"},
    "w4a8": {"format": "asym_w4a8_int8"},
}


def comfy_tensors(name: str, rows: int, width: int) -> dict[str, torch.Tensor]:
    marker = json.dumps(MARKERS[kind]).encode()
    tensors = {name.replace("weight", "comfy_quant"): torch.tensor(list(marker), dtype=torch.uint8)}
    if kind == "fp8":
        codes = torch.randn(251, width).to(torch.float8_e4m3fn).view(torch.uint8)
        codes = codes[torch.arange(rows) % 251].view(torch.float8_e4m3fn)
        return tensors | {name: codes, f"{name}_scale": torch.tensor(width**-0.5)}
    if kind == "int8":
        codes = (torch.randn(251, width) * 32).clamp(-127, 127).char()[torch.arange(rows) % 251]
        return tensors | {name: codes, f"{name}_scale": torch.full((rows, 1), width**-0.5 / 32)}
    codes = torch.randint(0, 256, (251, width // 2), dtype=torch.uint8)[torch.arange(rows) % 251]
    scales = torch.randint(48, 64, (rows, width // 16), dtype=torch.uint8)
    if kind == "w4a8":
        more = {f"{name}_s_rel": scales, f"{name}_codebook": torch.linspace(-64, 64, 16)}
        more[f"{name}_s_channel"] = torch.full((rows,), width**-0.5 / 40)
    else:
        more = {f"{name}_scale": scales, f"{name}_scale_2": torch.tensor(width**-0.5 / 3)}
    if kind == "nvfp4_awq":
        more[name.replace("weight", "pre_quant_scale")] = (torch.rand(width) + 0.5).bfloat16()
    return tensors | {name: codes} | more


def vision() -> dict[str, tuple[int, ...]]:
    """The shapes of Qwen3-VL 4B's vision tower, which ComfyUI loads with the rest."""
    parts = {"patch_embed.proj": (1024, 3, 2, 16, 16)}
    block = {
        "norm1": (1024,),
        "norm2": (1024,),
        "attn.qkv": (3072, 1024),
        "attn.proj": (1024, 1024),
    }
    block |= {"mlp.linear_fc1": (4096, 1024), "mlp.linear_fc2": (1024, 4096)}
    parts |= {f"blocks.{n}.{name}": sides for n in range(24) for name, sides in block.items()}
    for merger in ("merger", *(f"deepstack_merger_list.{n}" for n in range(3))):
        parts[f"{merger}.norm"] = (1024 if merger == "merger" else 4096,)
        parts[f"{merger}.linear_fc1"] = (4096, 4096)
        parts[f"{merger}.linear_fc2"] = (config.hidden, 4096)
    weights = {f"model.visual.{name}.weight": sides for name, sides in parts.items()}
    biases = {f"model.visual.{name}.bias": sides[:1] for name, sides in parts.items()}
    return weights | biases | {"model.visual.pos_embed.weight": (2304, 1024)}


def write_gguf() -> None:
    writer = gguf.GGUFWriter(file, "qwen3" if config.qk_norm else "llama")
    writer.add_block_count(depth)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_context_length(4096)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(config.theta)
    parsed = json.loads(read_tokenizer(Path(tokenizer))[0])
    added = {token["id"]: token["content"] for token in parsed["added_tokens"]}
    words = {id: word for word, id in parsed["model"]["vocab"].items()} | added
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([words.get(id, f"[PAD{id}]") for id in range(config.vocabulary)])
    writer.add_token_types([3 if id in added else 1 for id in range(config.vocabulary)])
    writer.add_token_merges([" ".join(merge) for merge in parsed["model"]["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, depth)
    matrices = {
        sides: gguf_blocks(kind, 251, sides[1])[np.arange(sides[0]) % 251]
        for sides in set(shapes.values())
        if len(sides) == 2
    }
    for name, sides in shapes.items():
        stored = names.get_name(f"model.{name}", (".weight",))
        if sides in matrices:
            writer.add_tensor(stored, matrices[sides], raw_dtype=gguf.GGMLQuantizationType[kind])
        else:
            writer.add_tensor(stored, RandomTensor(name, sides).read().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if kind in MARKERS:
    tensors = {}
    for name, sides in shapes.items():
        if name.endswith("proj.weight"):
            tensors |= comfy_tensors(f"model.{name}", *sides)
        else:
            tensors[f"model.{name}"] = RandomTensor(name, sides).read()
    if is_vl:
        tensors |= {name: RandomTensor(name, sides).read() for name, sides in vision().items()}
    save_file(tensors, file)
else:
    write_gguf()
