import copy
from enum import Enum
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders
from torch import nn

from comfy.trunk import Settings, Trunk
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer

CLIPType = Enum("CLIPType", "STABLE_DIFFUSION LUMINA2 FLUX2 KREA2")
settings, loaded = Settings(), []  # the second lists each CLIP whose own weights were used
TOKENIZER = Tokenizer.from_str(byte_tokenizer().decode())
TOKENIZER.decoder = decoders.ByteLevel()
PAD = TOKENIZER.token_to_id("<|endoftext|>")


class Encoder(nn.Module):
    def __init__(self, is_klein, device):
        super().__init__()
        self.transformer, self.is_klein = Trunk(settings, device, None, None), is_klein

    def embed(self, ids):
        return self.transformer.embed_tokens(ids)

    def generate(self, embeds, do_sample, max_length, temperature=1, seed=0, stop_tokens=None):
        """It always takes the likeliest token."""
        table, new = self.transformer.embed_tokens.weight, []
        while len(new) < max_length and not set(new) & set(stop_tokens):
            state = self.transformer(None, torch.ones(embeds.shape[:2]), embeds=embeds)[0][0, -1]
            new.append(int((table.float() @ state).argmax()))
            embeds = torch.cat([embeds, self.embed(torch.tensor([new[-1:]]))], 1)
        return new

    def encode_token_weights(self, tokens, layer):
        line = [token for token, _ in tokens["qwen"][0]]
        ids = torch.tensor([[token if isinstance(token, int) else 5 for token in line]])
        asked = [9, 18, 27] if self.is_klein else layer
        named = {"intermediate_output": asked, "final_layer_norm_intermediate": False}
        outputs = self.transformer(None, (ids != PAD).long(), embeds=self.embed(ids), **named)
        if self.is_klein:
            return outputs[1].transpose(1, 2).flatten(2)
        return outputs[0] if layer is None else outputs[1]


class CLIP:
    def __init__(self, tensors=None, kind=None, options=None):
        if tensors is None:
            return
        device = options.get("initial_device", "cpu")
        self.cond_stage_model = nn.ModuleDict({"qwen": Encoder(kind is CLIPType.FLUX2, device)})
        self.tokenizer, self.layer = TOKENIZER, -2
        names = "patches injections weight_wrapper_patches hook_patches object_patches"
        self.patcher = SimpleNamespace(**{name: {} for name in names.split()})
        self.patcher.object_patches_backup, self.patcher.is_dynamic = {}, lambda: False
        self.patcher.load_device = options.get("load_device", torch.device("cpu"))
        self.load_sd(tensors)

    def load_sd(self, tensors):
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
        trunk = self.cond_stage_model.qwen.transformer
        return trunk.load_state_dict(tensors, strict=False, assign=self.patcher.is_dynamic())

    def clone(self):
        other = CLIP()
        other.cond_stage_model, other.tokenizer = self.cond_stage_model, self.tokenizer
        other.layer, other.patcher = self.layer, copy.deepcopy(self.patcher)
        return other

    def tokenize(self, text):
        is_klein = self.cond_stage_model.qwen.is_klein
        text = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        ids = TOKENIZER.encode(text + ("<think>\n\n</think>\n\n" if is_klein else "")).ids
        return {"qwen": [[(id, 1.0) for id in ids + [PAD] * (512 - len(ids) if is_klein else 0)]]}

    def load_model(self, tokens=None):
        loaded.append(self)

    def encode_from_tokens(self, tokens):
        self.load_model(tokens)
        return self.cond_stage_model.qwen.encode_token_weights(tokens, self.layer)

    def generate(self, tokens, do_sample=False, max_length=6, **named):
        self.load_model(tokens)
        ids = [token if isinstance(token, int) else 5 for token, _ in tokens["qwen"][0]]
        model = self.cond_stage_model.qwen
        embeds = model.embed(torch.tensor([ids]))
        return model.generate(embeds, do_sample, max_length, **{"stop_tokens": [PAD]} | named)


def load_text_encoder_state_dicts(files, embedding_directory, clip_type, model_options):
    return CLIP(files[0], clip_type, model_options)


def load_clip(paths, embedding_directory=None, clip_type=None, model_options=None):
    return CLIP(load_file(paths[0]), clip_type, model_options or {})
