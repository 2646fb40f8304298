"""A custom node with which the real ComfyUI takes the tests' small models for its encoders.

ComfyUI has each model's sizes in its code, and knows a file by its width.
"""

from dataclasses import dataclass

import comfy.sd
import torch
from comfy.text_encoders import llama, qwen3vl, qwen_vl

KINDS_BY_WIDTH = {48: "QWEN3_4B", 32: "QWEN3VL_4B", 64: "QWEN3VL_8B", 16: "QWEN25_7B"}


def small(config_class, width):
    @dataclass
    class Small(config_class):
        hidden_size: int = width
        intermediate_size: int = 112
        num_attention_heads: int = 2
        num_key_value_heads: int = 1

    return Small


@dataclass
class SmallKlein(small(llama.Qwen3_4BConfig, 48)):
    num_hidden_layers: int = 28
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim = 16


class SmallTower(qwen_vl.Qwen2VLVisionTransformer):
    def __init__(self, **named):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_layers": 2}
        super().__init__(**named | sizes)


def detect_small_too(tensors, detect=comfy.sd.detect_te_model):
    for name, weight in tensors.items():
        if name.endswith(".layers.0.input_layernorm.weight") and len(weight) in KINDS_BY_WIDTH:
            return comfy.sd.TEModel[KINDS_BY_WIDTH[len(weight)]]
    return detect(tensors)


comfy.sd.detect_te_model = detect_small_too
llama.Qwen3_4BConfig = SmallKlein
llama.Qwen25_7BVLI_Config = small(llama.Qwen25_7BVLI_Config, 16)
qwen_vl.Qwen2VLVisionTransformer = SmallTower
for name, width in (("qwen3vl_4b", 32), ("qwen3vl_8b", 64)):
    qwen3vl.QWEN3VL_CONFIGS[name] = small(qwen3vl.QWEN3VL_CONFIGS[name], width)
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "depth": 3}
    qwen3vl.QWEN3VL_VISION[name] = tower | {"deepstack_visual_indexes": [0, 1, 2]}


class SaveConditioning:
    FUNCTION = "save"
    OUTPUT_NODE = True
    RETURN_TYPES = ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"conditioning": ("CONDITIONING",), "path": ("STRING",)}}

    def save(self, conditioning, path):
        torch.save(conditioning[0][0], path)
        return ()


NODE_CLASS_MAPPINGS = {"SaveConditioning": SaveConditioning}
