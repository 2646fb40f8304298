"""Takes the text encoder's place in a diffusers pipeline.

Every FLUX.2 pipeline, modular or not, gets its embeddings from one method. An attribute on the
instance hides it, so that lists, repeats and the negative prompt stay the pipeline's own work.
"""

import re
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from flux2_te.config.options import Options, join_taps
from flux2_te.errors import Flux2TEError
from flux2_te.hosts.recent import Recent
from flux2_te.runtime.holder import Holder
from flux2_te.tokenizer.tokens import check_prompt

_METHODS = {
    "_get_qwen3_prompt_embeds": "klein",
    "_get_mistral_3_small_prompt_embeds": "dev",
    "_get_mistral_3_prompt_embeds": "dev",
}
_SYSTEM_MESSAGE = re.compile(r"(?s)(?<=\[SYSTEM_PROMPT]).*(?=\[/SYSTEM_PROMPT])")


def _with_blocks(part: Any) -> Iterator[Any]:
    yield part
    for inner in getattr(part, "sub_blocks", {}).values():
        yield from _with_blocks(inner)


def _check_width(pipe: Any, holder: Holder) -> None:
    spec, transformer = holder.spec, getattr(pipe, "transformer", None)
    if transformer is not None and (width := transformer.config.joint_attention_dim) != spec.width:
        raise Flux2TEError(
            f"the pipeline's transformer reads embeddings {width} wide, and {spec.checkpoint.name} "
            f"gives {spec.width}. klein 4B needs klein-4b, klein 9B klein-9b, and dev needs dev"
        )


def _cannot_write_text(*_: object, **__: object) -> None:
    raise Flux2TEError("caption_upsample_temperature needs the pipeline's own text encoder")


class _Embed:
    def __init__(self, holder: Holder, pipe: Any) -> None:
        self._recent = Recent(holder)
        self._pipe = weakref.ref(pipe)  # so that `del pipe` frees the card at once

    def __reduce__(self) -> tuple[Any, ...]:
        return _Embed, (self._recent.holder, self._pipe())

    def __call__(
        self,
        text_encoder: object,
        tokenizer: object,
        prompt: str | Sequence[str],
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        max_sequence_length: int = 512,
        hidden_states_layers: Sequence[int] | None = None,
        system_message: str | None = None,
    ) -> torch.Tensor:
        recipe, pipe = self._recent.holder.spec.recipe, self._pipe()
        if hidden_states_layers and tuple(hidden_states_layers) != recipe.taps:
            raise Flux2TEError(
                f"text_encoder_out_layers is {join_taps(hidden_states_layers)}, and the encoder "
                f"has layers {join_taps(recipe.taps)}; give Encoder.load the same ones"
            )
        Options(max_length=max_sequence_length)  # checks it
        _check_width(pipe, self._recent.holder)  # a modular one may have a transformer by now
        texts = [prompt] if isinstance(prompt, str) else list(prompt)
        for number, text in enumerate(texts, 1):
            check_prompt(text, f"prompt {number}")
        before = _SYSTEM_MESSAGE.sub(lambda old: system_message or old[0], recipe.before)
        found = self._recent.encode(texts, max_sequence_length, replace(recipe, before=before))
        dtype = dtype or getattr(getattr(pipe, "transformer", None), "dtype", None)
        return torch.stack([rows.to(device, dtype) for rows, _ in found])


def attach(holder: Holder, pipe: Any) -> None:
    kind, recipe = type(pipe).__name__, holder.spec.recipe
    parts = _with_blocks(getattr(pipe, "_blocks", pipe))
    places = [(part, name) for part in parts for name in _METHODS if hasattr(type(part), name)]
    if not places or not any("flux2" in each.__module__ for each in type(places[0][0]).__mro__):
        raise Flux2TEError(f"attach needs a FLUX.2 pipeline that encodes text, not a {kind}")
    if (wanted := _METHODS[places[0][1]]) != recipe.name.removesuffix("-right"):
        raise Flux2TEError(f"a {kind} needs an encoder for {wanted}, and this is for {recipe.name}")
    _check_width(pipe, holder)
    embed = _Embed(holder, pipe)
    for part, name in places:
        setattr(part, name, embed)
    if hasattr(pipe, "upsample_prompt") and pipe.text_encoder is None:
        pipe.upsample_prompt = _cannot_write_text
