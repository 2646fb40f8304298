"""What each image model asks of its text encoder: template, taps and layout."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from flux2_te.config.layouts import Layout, padded_left, padded_right, padded_to_80s, text_only
from flux2_te.config.shapes import Config
from flux2_te.config.workload import Workload

MAX_LENGTH = 512


@lru_cache(1024)
def _text_rows(layout: Callable[[int, int], Layout], tokens: int, length: int) -> NDArray[np.bool_]:
    sources = np.array(layout(tokens, length).sources)
    return (sources >= 0) & (sources < tokens)


@dataclass(frozen=True)
class InTool:
    """How a trainer's cache holds one model's embeddings."""

    name: str  # the model, in its file names or its config
    tensor: str  # the embedding's name in a file
    mask: str = ""  # the mask's, if the file has one
    splits_taps: bool = False  # the taps have an axis of their own
    has_batch_axis: bool = False
    length: int | None = None  # the most rows, where that is not the recipe's
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """Everything that one image model asks of its text encoder. The records follow this class."""

    name: str
    family: str  # the kind of trunk that it was made for
    # Patterns for what names its image model: diffusers' classes, hub ids, and a tensor of its own.
    known_as: tuple[str, ...]
    before: str  # the template's text before the prompt
    after: str
    taps: tuple[int, ...]  # until a model settles them, -1 may stand for its last layer
    pad_token: str
    markers: tuple[str, ...]  # single tokens in any tokenizer that can serve
    family_markers: tuple[str, ...]  # single tokens in the family's own tokenizer
    tokenizer_from: str  # the preset whose tokenizer serves where a file has none
    layout: Callable[[int, int], Layout]  # from a prompt's tokens, once cut, and the length
    presets: Mapping[str, str] = field(compare=False)  # names for --model, and their hub ids
    in_tools: Mapping[str, InTool] = field(compare=False)  # FLUX.2's are in each tool's folder
    removes: str = ""  # text that is taken out of every prompt
    title: str = ""  # the image model's name, if it is not a FLUX.2
    trunk: str = ""  # the one known encoder that serves; it then takes no other family either
    length: int = MAX_LENGTH  # the most rows, unless --max-length is given
    for_empty: str = ""  # stands for the empty prompt
    drops: str = ""  # the start of `before`, whose rows are not in the result
    dropped: int = 0  # how many those are. A tokenizer counts them; a padded recipe must state it
    keeps_after: bool = False  # a cut shortens the prompt, and not the template's end
    final_norm: bool = True  # on a tap at the model's depth, as in transformers
    taps_key: str = ""  # where a pipeline's index may name other taps
    image_token: str = ""  # text that the image model would take for a place for an image

    def render(self, prompt: str) -> str:
        return self.before + (prompt or self.for_empty).replace(self.removes, "") + self.after

    def taps_of(self, config: Config) -> tuple[int, ...]:
        return tuple(tap if tap >= 0 else config.whole_depth + 1 + tap for tap in self.taps)

    def lay_out(self, tokens: int, limit: int) -> Layout:
        """Returns a prompt's layout. `limit` is the most tokens, the dropped ones included."""
        layout = self.layout(min(tokens, limit), limit)
        return layout._replace(sources=layout.sources[self.dropped :]) if self.dropped else layout

    def _text_rows(self, tokens: int, limit: int) -> NDArray[np.bool_]:
        return _text_rows(self.layout, min(tokens, limit), limit)[self.dropped :]

    def row_counts(self, token_counts: Sequence[int], limit: int) -> list[int]:
        return [len(self._text_rows(count, limit)) for count in token_counts]

    def mask(self, token_counts: Sequence[int], limit: int) -> NDArray[np.int64]:
        """Returns the attention mask [prompts, rows], which is 1 for text rows."""
        rows = [self._text_rows(count, limit) for count in token_counts]
        mask = np.zeros((len(rows), max(map(len, rows), default=limit)), np.int64)
        for number, row in enumerate(rows):
            mask[number, : len(row)] = row
        return mask

    @property
    def varies(self) -> bool:
        """Whether a short prompt's result has fewer rows than a long one's."""
        return len(_text_rows(self.layout, 1, MAX_LENGTH)) < MAX_LENGTH

    def workload(self, length: int, prompt_count: int | None = None) -> Workload:
        """Returns the work that the engine is to plan for, given the most rows of a result."""
        return Workload(
            depth=max(self.taps),
            states=len(self.taps),
            rows=min(length, MAX_LENGTH) if self.varies else length,
            fewest_rows=1 + self.lay_out(1, length + self.dropped).pads,
            prompts=prompt_count,
        )

    def has_fixed_rows(self, length: int) -> bool:
        """Whether every prompt computes `length` rows."""
        return self.layout(1, length).pads == length - 1

    def is_known_as(self, name: str) -> bool:
        return any(re.fullmatch(pattern, name, re.IGNORECASE) for pattern in self.known_as)

    @property
    def is_flux2(self) -> bool:
        return not self.title

    @property
    def has_two_sides(self) -> bool:
        """Whether the tokenizer's config or --pad-side may move its pad rows."""
        return f"{self.name}-right" in RECIPES

    @property
    def pad_side(self) -> str:
        """The padding side, as transformers names it."""
        return "left" if self.layout is padded_left else "right"


_FLUX2_IMAGE_MODEL = ("Flux2Transformer2DModel", r"(.*\.)?double_stream_modulation_img\..*")
KLEIN = Recipe(
    name="klein",
    family="qwen3",
    known_as=("Flux2Klein.*", r"black-forest-labs/FLUX\.2-klein.*", *_FLUX2_IMAGE_MODEL),
    before="<|im_start|>user\n",
    after="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    taps=(9, 18, 27),
    pad_token="<|endoftext|>",
    markers=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    family_markers=("<think>", "</think>"),
    tokenizer_from="klein-4b",
    presets={
        "klein-4b": "black-forest-labs/FLUX.2-klein-4B",
        "klein-9b": "black-forest-labs/FLUX.2-klein-9B",
    },
    in_tools={},
    layout=padded_right,
)

_DEV_SYSTEM_MESSAGE = (  # what the image model was trained with, line break included
    "You are an AI that reasons about image descriptions. You give structured responses focusing "
    "on object relationships, object\nattribution and actions without speculation."
)
DEV = Recipe(
    name="dev",
    family="mistral",
    known_as=("Flux2(Modular)?Pipeline", r"black-forest-labs/FLUX\.2-dev.*", *_FLUX2_IMAGE_MODEL),
    before=f"<s>[SYSTEM_PROMPT]{_DEV_SYSTEM_MESSAGE}[/SYSTEM_PROMPT][INST]",
    after="[/INST]",
    taps=(10, 20, 30),
    pad_token="<pad>",
    markers=("<pad>", "<s>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]"),
    family_markers=(),
    tokenizer_from="dev",
    presets={"dev": "black-forest-labs/FLUX.2-dev"},
    in_tools={},
    layout=padded_left,
    removes="[IMG]",
)
DEV_SIMPLETUNER = replace(  # its system message has a space for the line break
    DEV, name="dev-simpletuner", known_as=(), before=DEV.before.replace("\n", " ")
)

Z_IMAGE = replace(
    KLEIN,
    name="z-image",
    title="Z-Image",
    presets={"z-image": "Tongyi-MAI/Z-Image-Turbo"},
    in_tools={
        "musubi": InTool("zi", "varlen_llm_embed_bfloat16", metadata={"architecture": "z_image"}),
        "ai-toolkit": InTool("zimage", "text_embed_0"),
        "simpletuner": InTool("z_image", "prompt_embeds", mask="attention_mask"),
    },
    trunk="klein-4b",
    known_as=("ZImage(?!Omni).*", "Tongyi-MAI/Z-Image.*", r"(.*\.)?cap_embedder\.1\.weight"),
    after="<|im_end|>\n<|im_start|>assistant\n",
    taps=(-2,),
    layout=text_only,
)
FLUX3 = replace(
    Z_IMAGE,
    name="flux3",
    title="FLUX.3",
    presets={"flux3": "black-forest-labs/flux-3-image-klein"},
    in_tools={},
    family="qwen3_vl",
    trunk="qwen3-vl-4b",
    known_as=("Flux3.*", "black-forest-labs/flux-3-image.*"),
    taps=tuple(range(4, 33, 4)),
    layout=padded_to_80s,
    length=8192,
)
_KREA_START = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, "
    "quantity, text, spatial relationships of the objects and background:<|im_end|>\n"
) + KLEIN.before
KREA_2 = replace(  # its pad rows are masked and take no position, so it has none here
    Z_IMAGE,
    name="krea-2",
    title="Krea 2",
    presets={"krea-2": "krea/Krea-2-Raw"},
    in_tools={
        "musubi": InTool(
            "kr2",
            "varlen_krea2_vl_embed_bfloat16",
            splits_taps=True,
            metadata={"architecture": "krea2"},
        ),
        # It cuts at 512 tokens, and then adds the template's last five.
        "ai-toolkit": InTool(
            "krea2", "text_embeds", length=517, metadata={"class_name": "AdvancedPromptEmbeds"}
        ),
        "simpletuner": InTool("krea2", "prompt_embeds", mask="attention_masks", splits_taps=True),
    },
    family="qwen3_vl",
    trunk="qwen3-vl-4b",
    known_as=("Krea2.*", "krea/Krea-2.*", r"(.*\.)?(txtfusion|text_fusion)\.projector\.weight"),
    taps_key="text_encoder_select_layers",
    before=_KREA_START,
    drops=_KREA_START,
    keeps_after=True,
    taps=tuple(range(2, 36, 3)),
)
_QWEN_IMAGE_SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
QWEN_IMAGE = replace(
    Z_IMAGE,
    name="qwen-image-2.1",
    title="Qwen-Image 2.1",
    presets={"qwen-image-2.1": "Qwen/Qwen-Image-2.1"},
    in_tools={},
    family="qwen3_vl",
    trunk="qwen3-vl-8b",
    known_as=("QwenImage21.*", r"Qwen/Qwen-Image-2\.1.*"),
    before=_QWEN_IMAGE_SYSTEM + KLEIN.before,
    drops=_QWEN_IMAGE_SYSTEM,
    for_empty=" ",
    taps=(-1,),
    final_norm=False,
    length=8192,  # diffusers cuts no prompt
    image_token="<|image_pad|>",
)

_ALL = (KLEIN, DEV, DEV_SIMPLETUNER, Z_IMAGE, FLUX3, KREA_2, QWEN_IMAGE)
CHOICES = {recipe.name: recipe for recipe in _ALL}
PRESETS = {name: hub_id for recipe in _ALL for name, hub_id in recipe.presets.items()}
# Files and services know a recipe by its name alone, so the other padding has names of its own.
RECIPES = CHOICES | {
    f"{name}-right": replace(recipe, name=f"{name}-right", known_as=(), layout=padded_right)
    for name, recipe in CHOICES.items()
    if recipe.pad_side == "left"
}
