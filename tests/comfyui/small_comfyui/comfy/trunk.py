"""transformers' Qwen3 layers, called as ComfyUI calls its own."""

from dataclasses import asdict, dataclass

import torch
from torch import nn
from transformers import Qwen3Config, Qwen3Model


@dataclass
class Settings:
    vocab_size: int = 272
    hidden_size: int = 48
    intermediate_size: int = 112
    num_hidden_layers: int = 28
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim: int = 16
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1e6
    hidden_act: str = "silu"


class Trunk(nn.Module):
    def __init__(self, config, device, dtype, operations):
        super().__init__()
        with torch.device(device):
            model = Qwen3Model(Qwen3Config(**asdict(config))).requires_grad_(False)
        self.config, self.rotary = config, model.rotary_emb
        self.embed_tokens, self.layers, self.norm = model.embed_tokens, model.layers, model.norm

    def forward(
        self,
        ids,
        attention_mask=None,
        embeds=None,
        intermediate_output=None,
        final_layer_norm_intermediate=True,
        position_ids=None,
    ):
        count = embeds.shape[1]
        rotary = self.rotary(embeds, torch.arange(count)[None])
        hidden = (attention_mask == 0)[:, None, None] + torch.ones(count, count).triu(1)
        states = [embeds.float()]
        for layer in self.layers:
            more = {"attention_mask": hidden * -1e30, "position_embeddings": rotary}
            states.append(layer(states[-1], **more))
        last, chosen = self.norm(states[-1]), None
        if isinstance(intermediate_output, list):
            chosen = torch.stack([[*states[:-1], last][n] for n in sorted(intermediate_output)], 1)
        elif intermediate_output is not None:
            chosen = states[1:][intermediate_output]
        is_normed = chosen is not None and final_layer_norm_intermediate
        return last, self.norm(chosen) if is_normed else chosen
