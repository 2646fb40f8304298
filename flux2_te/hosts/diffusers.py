"""Takes the text encoder's place in a diffusers pipeline.

Each pipeline gets its embeddings from one method or function. Only that is hidden, so that
lists, repeats and the negative prompt stay the pipeline's own work.
"""

import re
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flux2_te.config.chats import Instruction
from flux2_te.config.options import Options, join_taps
from flux2_te.config.recipes import KREA_2
from flux2_te.errors import Flux2TEError, log
from flux2_te.hosts.blocks import calls, hide, with_blocks
from flux2_te.hosts.recent import Recent
from flux2_te.hosts.transformers.generating import sampling_from
from flux2_te.hosts.transformers.settings import Settings
from flux2_te.spec import ServedSpec
from flux2_te.text.embedder import Embedder
from flux2_te.tokenizer.tokens import NO_IMAGES, check_prompt

Prompts = str | Sequence[str]
_WIDTHS = ("joint_attention_dim", "cap_feat_dim", "context_in_dim", "text_hidden_dim")
_SYSTEM_MESSAGE = re.compile(r"(?s)(?<=\[SYSTEM_PROMPT]).*(?=\[/SYSTEM_PROMPT])")


def _check_width(pipe: Any, embedder: Embedder) -> None:
    spec = embedder.spec
    config = getattr(getattr(pipe, "transformer", None), "config", {})
    for key in (key for key in _WIDTHS if key in config):
        width = config[key] * config.get("num_text_layers", 1)
        if width != spec.width:
            message = (
                f"the pipeline's transformer reads embeddings {width} wide, and "
                f"{spec.checkpoint.name} gives {spec.width}"
            )
            if spec.recipe.is_flux2:
                message += ". klein 4B needs klein-4b, klein 9B klein-9b, and dev needs dev"
            raise Flux2TEError(message)


class _Embed:
    """Stands in for a pipeline's method. Each subclass takes the arguments of the one it hides."""

    def __init__(self, embedder: Embedder, pipe: Any) -> None:
        self._recent = Recent(embedder)
        self._pipe: Any = weakref.ref(pipe)  # so that `del pipe` frees the card at once

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._recent.embedder, self._pipe())

    def __deepcopy__(self, copies: dict[int, Any]) -> "_Embed":
        """Copies this only with its pipeline. `pipe.blocks` must not take the image model along."""
        pipe = copies.get(id(self._pipe()))
        return self if pipe is None else type(self)(self._recent.embedder, pipe)

    def _rows(
        self,
        prompt: Prompts,
        device: Any,
        length: int,
        taps: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        system_message: str | None = None,
    ) -> list[Tensor]:
        """Returns each prompt's rows. They may be remembered ones, so do not write to them."""
        recipe = self._recent.embedder.spec.recipe
        pipe = self._pipe()
        if taps and tuple(taps) != recipe.taps:
            raise Flux2TEError(
                f"text_encoder_out_layers is {join_taps(taps)}, and the encoder "
                f"has layers {join_taps(recipe.taps)}; give Encoder.load the same ones"
            )
        Options(max_length=length)  # checks it
        _check_width(pipe, self._recent.embedder)  # a modular one may have a transformer by now
        texts = [prompt] if isinstance(prompt, str) else list(prompt)
        for number, text in enumerate(texts, 1):
            check_prompt(text, f"prompt {number}")
        before = _SYSTEM_MESSAGE.sub(lambda old: system_message or old[0], recipe.before)
        found = self._recent.encode(texts, length, replace(recipe, before=before))
        dtype = dtype or getattr(getattr(pipe, "transformer", None), "dtype", None)
        return [rows.to(device, dtype) for rows in found]


class _Flux2(_Embed):
    def __call__(
        self,
        text_encoder: object,
        tokenizer: object,
        prompt: Prompts,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        max_sequence_length: int = 512,
        hidden_states_layers: Sequence[int] | None = None,
        system_message: str | None = None,
    ) -> Tensor:
        how = max_sequence_length, hidden_states_layers, dtype, system_message
        return torch.stack(self._rows(prompt, device, *how))


class _Flux3(_Embed):
    def __call__(
        self,
        text_encoder: object,
        tokenizer: object,
        prompt: str,
        device: torch.device | None = None,
        max_sequence_length: int = 8192,
        pad_multiple: int = 80,
        hidden_states_layers: Sequence[int] | None = None,
    ) -> Tensor:
        if pad_multiple != 80:
            raise Flux2TEError(f"pad_multiple is {pad_multiple}, and only 80 is implemented")
        return torch.stack(self._rows(prompt, device, max_sequence_length, hidden_states_layers))


class _ZImage(_Embed):
    def __call__(
        self,
        prompt: Prompts,
        device: torch.device | None = None,
        prompt_embeds: list[Tensor] | None = None,
        max_sequence_length: int = 512,
    ) -> list[Tensor]:
        if prompt_embeds is not None:
            return prompt_embeds
        found = self._rows(prompt, device or self._pipe()._execution_device, max_sequence_length)
        return [rows.clone() for rows in found]


class _ZImageOmni(_ZImage):
    def __call__(
        self,
        prompt: Prompts,
        device: torch.device | None = None,
        prompt_embeds: list[Any] | None = None,
        max_sequence_length: int = 512,
        num_condition_images: int = 0,
    ) -> list[Any]:
        """Returns each prompt as one piece. Images, which would split it, are refused."""
        if prompt_embeds is not None:
            return prompt_embeds
        if num_condition_images:
            raise Flux2TEError(NO_IMAGES)
        return [[rows] for rows in super().__call__(prompt, device, None, max_sequence_length)]


class _ZImageBlock(_Embed):
    def __call__(
        self,
        text_encoder: object,
        tokenizer: object,
        prompt: Prompts,
        device: torch.device,
        max_sequence_length: int = 512,
    ) -> list[Tensor]:
        return [rows.clone() for rows in self._rows(prompt, device, max_sequence_length)]


class _Krea2(_Embed):
    def __call__(
        self, prompt: Prompts, max_sequence_length: int = 512, device: torch.device | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the rows and their mask. Zeros lie between a prompt and the template's end."""
        pipe = self._pipe()
        length = max_sequence_length
        taps = getattr(pipe, "text_encoder_select_layers", KREA_2.taps)  # a modular one has none
        found = self._rows(prompt, device or pipe._execution_device, length, taps)
        embeds = found[0].new_zeros(len(found), length, found[0].shape[1])
        mask = torch.zeros_like(embeds[..., 0], dtype=torch.bool)
        for number, rows in enumerate(found):
            mask[number, self._recent.embedder.spec.among_pads(len(rows), length)] = True
            embeds[number, mask[number]] = rows
        return embeds.unflatten(2, (len(taps), -1)), mask


class _Krea2Block(_Krea2):
    def __call__(self, *values: Any, **named: Any) -> tuple[Tensor, Tensor]:
        return super().__call__(*values[1:], **named)  # after the pipeline's components


class _QwenImage(_Embed):
    def __call__(
        self, prompt: Prompts, image: object = None, device: torch.device | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if image is not None:
            raise Flux2TEError(NO_IMAGES)
        device = device or self._pipe()._execution_device
        found = self._rows(prompt, device, self._recent.embedder.spec.length)
        ones = [rows.new_ones(len(rows), dtype=torch.int64) for rows in found]
        mask = pad_sequence(ones, batch_first=True)
        return pad_sequence(found, batch_first=True), mask, torch.zeros_like(mask, dtype=torch.bool)


class _QwenImageBlock(_QwenImage):
    def __call__(self, *values: Any, **named: Any) -> tuple[Tensor, Tensor, Tensor]:
        return super().__call__(*values[2:], **named)  # after the encoder and the processor


class _Upsample(_Embed):
    def __call__(
        self,
        prompt: Prompts,
        images: Sequence[object] | None = None,
        temperature: float = 0.15,
        device: object = None,
    ) -> list[str]:
        """Rewrites the prompts as the pipeline would: with its instruction, and its sampling."""
        from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE_UPSAMPLING_T2I

        if images is not None and (not isinstance(images, Sequence) or any(images)):
            raise Flux2TEError(f"caption_upsample_temperature is given, and {NO_IMAGES}")
        embedder = self._recent.embedder
        texts = [prompt] if isinstance(prompt, str) else list(prompt)
        settings = embedder.spec.checkpoint.settings("generation_config.json")
        sampling = sampling_from(settings | {"do_sample": True, "temperature": temperature}, 512)
        instruction = Instruction(SYSTEM_MESSAGE_UPSAMPLING_T2I, fills_empty=True)
        return embedder.upsample(texts, instruction, sampling)


_METHODS: list[tuple[str, str, str, type[_Embed]]] = [  # diffusers' module and method; our recipe
    (r"\.flux2\.", "_get_qwen3_prompt_embeds", "klein", _Flux2),
    (r"\.flux2\.", "_get_mistral_3_small_prompt_embeds", "dev", _Flux2),
    (r"\.flux2\.", "_get_mistral_3_prompt_embeds", "dev", _Flux2),
    (r"\.flux3\.", "_get_qwen3_vl_prompt_embeds", "flux3", _Flux3),
    (r"\.pipeline_z_image(?!_omni)", "_encode_prompt", "z-image", _ZImage),
    (r"\.pipeline_z_image_omni", "_encode_prompt", "z-image", _ZImageOmni),
    (r"\.z_image\.encoders", "get_qwen_prompt_embeds", "z-image", _ZImageBlock),
    (r"\.krea2\.encoders", "_encode_prompt", "krea-2", _Krea2Block),
    (r"\.pipeline_krea2", "get_text_hidden_states", "krea-2", _Krea2),
    (r"\.pipeline_qwenimage21", "_get_qwen_prompt_embeds", "qwen-image-2.1", _QwenImage),
    (r"\.qwenimage21\.", "get_qwenimage21_prompt_embeds", "qwen-image-2.1", _QwenImageBlock),
]


def _attach_weights_alone(embedder: Embedder, pipe: Any) -> None:
    """For a pipeline with no recipe, which keeps its own tokenizer, template and layers."""
    from flux2_te.hosts.pipeline import attach_weights

    spec = embedder.spec
    if isinstance(spec, ServedSpec):
        raise Flux2TEError(
            "a service encodes only for the pipelines of FLUX.2, FLUX.3, Z-Image, Krea 2 and "
            f"Qwen-Image 2.1, and not for a {type(pipe).__name__}"
        )
    attach_weights(pipe, spec.checkpoint, Settings(spec.options.precision))
    embedder.unload()  # the card is to hold these weights once


def attach(embedder: Embedder, pipe: Any) -> None:
    kind = type(pipe).__name__
    recipe = embedder.spec.recipe
    places = [
        (part, method, wanted, embed)
        for part in with_blocks(getattr(pipe, "_blocks", pipe))
        for module, method, wanted, embed in _METHODS
        if any(re.search(module, each.__module__) for each in type(part).__mro__)
        and calls(part, method)
    ]
    if not places:
        _attach_weights_alone(embedder, pipe)
        return
    wanted = places[0][2]
    if wanted != recipe.name.removesuffix("-right"):
        raise Flux2TEError(f"a {kind} needs an encoder for {wanted}, and this is for {recipe.name}")
    _check_width(pipe, embedder)
    embed = places[0][3](embedder, pipe)
    for part, method, *_ in places:
        hide(part, method, embed)
    if hasattr(pipe, "upsample_prompt") and pipe.text_encoder is None:
        pipe.upsample_prompt = _Upsample(embedder, pipe)
    if getattr(pipe, "text_encoder", None) is not None:
        log.warning(
            "the pipeline's own text encoder is still loaded, and no longer encodes. "
            "To free its memory, load the pipeline with text_encoder=None"
        )
