"""A custom node with which the real ComfyUI takes the tests' small model for Qwen3-4B.

ComfyUI has each model's sizes in its code, and knows a file by its width.
"""

from dataclasses import dataclass

import comfy.sd
import torch
from comfy.text_encoders import llama


@dataclass
class SmallConfig(llama.Qwen3_4BConfig):
    hidden_size: int = 48
    intermediate_size: int = 112
    num_hidden_layers: int = 28
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim = 16


def detect_small_too(tensors, detect=comfy.sd.detect_te_model):
    norm_weight = tensors.get("model.layers.0.post_attention_layernorm.weight")
    is_small = norm_weight is not None and len(norm_weight) == SmallConfig.hidden_size
    return comfy.sd.TEModel.QWEN3_4B if is_small else detect(tensors)


llama.Qwen3_4BConfig = SmallConfig
comfy.sd.detect_te_model = detect_small_too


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
