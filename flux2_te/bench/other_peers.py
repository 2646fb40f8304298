"""diffusers' own functions for the other image models, with results laid out as ours are.

They run on transformers' Qwen3, which for text alone computes what Qwen3-VL does.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flux2_te.spec import Spec

_padded = partial(pad_sequence, batch_first=True)


@torch.no_grad()
def _z_image(spec: Spec, model: Any, tokenizer: Any, prompts: Sequence[str]) -> Tensor:
    from diffusers import ZImagePipeline

    pipe: Any = SimpleNamespace(text_encoder=model.model, tokenizer=tokenizer)
    return _padded(ZImagePipeline._encode_prompt(pipe, [*prompts], model.device, None, spec.length))


@torch.no_grad()
def _flux3(spec: Spec, model: Any, tokenizer: Any, prompts: Sequence[str]) -> Tensor:
    from diffusers.modular_pipelines.flux3.encoders import Flux3TextEncoderStep

    both = SimpleNamespace(tokenizer=tokenizer, apply_chat_template=tokenizer.apply_chat_template)
    embed = partial(Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds, model, both)
    return _padded([embed(text, None, spec.length, 80, spec.taps)[0] for text in prompts])


@torch.no_grad()
def _krea_2(spec: Spec, model: Any, tokenizer: Any, prompts: Sequence[str]) -> Tensor:
    from diffusers import Krea2Pipeline

    pipe: Any = SimpleNamespace(
        text_encoder=lambda position_ids, **rest: model.model(position_ids=position_ids[0], **rest),
        tokenizer=tokenizer,
        text_encoder_select_layers=spec.taps,
        prompt_template_encode_prefix=spec.recipe.before,
        prompt_template_encode_suffix=spec.recipe.after,
        prompt_template_encode_start_idx=spec.recipe.dropped,
        prompt_template_encode_num_suffix_tokens=len(spec.tokenize.kept_end),
    )
    embeds, mask = Krea2Pipeline.get_text_hidden_states(pipe, [*prompts], spec.length, model.device)
    return _padded([rows[text].flatten(1) for rows, text in zip(embeds, mask, strict=True)])


@torch.no_grad()
def _qwen_image(spec: Spec, model: Any, tokenizer: Any, prompts: Sequence[str]) -> Tensor:
    from diffusers import QwenImage21Pipeline

    pipe: Any = SimpleNamespace(
        text_encoder=model,
        processor=tokenizer,
        prompt_template_t2i=spec.recipe.render("{}"),
        _drop_idx=spec.recipe.dropped,
        _img_token_id=-1,
    )
    pipe._extract_masked_hidden = partial(QwenImage21Pipeline._extract_masked_hidden, pipe)
    return QwenImage21Pipeline._get_qwen_prompt_embeds(pipe, [*prompts], None, model.device)[0]


OTHER_PEERS = {
    "z-image": _z_image,
    "flux3": _flux3,
    "krea-2": _krea_2,
    "qwen-image-2.1": _qwen_image,
}
