"""What each FLUX.2 model asks of its text encoder: template, taps and layout."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from flux2_te.config.layouts import Layout, padded_left, padded_right
from flux2_te.errors import Flux2TEError, warn

MAX_LENGTH = 512


@lru_cache(512)
def _text_rows(layout: Callable[[int, int], Layout], tokens: int, length: int) -> NDArray[np.bool_]:
    lands = np.array(layout(tokens, length).lands)
    return (lands >= 0) & (lands < tokens)


@dataclass(frozen=True)
class Recipe:
    name: str
    family: str  # the kind of trunk that it was made for
    pipelines: str  # a pattern for the names of diffusers' pipelines that use it
    before: str
    after: str
    taps: tuple[int, ...]
    pad_token: str
    markers: tuple[str, ...]  # single tokens in any tokenizer that can serve
    family_markers: tuple[str, ...]  # single tokens in the family's own tokenizer
    preset: str  # the published model whose tokenizer serves where a file has none
    layout: Callable[[int, int], Layout]  # from a prompt's tokens, once cut, and the length
    removes: str = ""

    def render(self, prompt: str) -> str:
        return self.before + prompt.replace(self.removes, "") + self.after

    def mask(self, token_counts: Sequence[int], length: int) -> NDArray[np.int64]:
        """[prompts, rows]: 1 for text rows."""
        rows = [_text_rows(self.layout, min(count, length), length) for count in token_counts]
        mask = np.zeros((len(rows), max(map(len, rows), default=length)), np.int64)
        for number, row in enumerate(rows):
            mask[number, : len(row)] = row
        return mask

    def has_fixed_rows(self, length: int) -> bool:
        """Whether every prompt computes `length` rows."""
        return self.layout(1, length).pads == length - 1

    @property
    def pad_side(self) -> str:
        """As transformers is told it."""
        return "left" if self.layout is padded_left else "right"


KLEIN = Recipe(
    name="klein",
    family="qwen3",
    pipelines="Flux2Klein.*",
    before="<|im_start|>user\n",
    after="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    taps=(9, 18, 27),
    pad_token="<|endoftext|>",
    markers=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    family_markers=("<think>", "</think>"),
    preset="klein-4b",
    layout=padded_right,
)

_DEV_SYSTEM_MESSAGE = (  # what the image model was trained with, line break included
    "You are an AI that reasons about image descriptions. You give structured responses focusing "
    "on object relationships, object\nattribution and actions without speculation."
)
DEV = Recipe(
    name="dev",
    family="mistral",
    pipelines="Flux2(Modular)?Pipeline",
    before=f"<s>[SYSTEM_PROMPT]{_DEV_SYSTEM_MESSAGE}[/SYSTEM_PROMPT][INST]",
    after="[/INST]",
    taps=(10, 20, 30),
    pad_token="<pad>",
    markers=("<pad>", "<s>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]"),
    family_markers=(),
    preset="dev",
    layout=padded_left,
    removes="[IMG]",
)
DEV_SIMPLETUNER = replace(  # its system message has a space for the line break
    DEV, name="dev-simpletuner", pipelines="(?!)", before=DEV.before.replace("\n", " ")
)

CHOICES = {recipe.name: recipe for recipe in (KLEIN, DEV, DEV_SIMPLETUNER)}
# Files and services know a recipe by its name alone, so the other padding has names of its own.
RECIPES = CHOICES | {
    f"{name}-right": replace(recipe, name=f"{name}-right", pipelines="(?!)", layout=padded_right)
    for name, recipe in CHOICES.items()
    if recipe.pad_side == "left"
}
_UNASKED = {"qwen3": KLEIN, "mistral": DEV}  # for a checkpoint that names no pipeline


def padded_on(side: str | None, recipe: Recipe) -> Recipe:
    if side in (None, recipe.pad_side):
        return recipe
    if (other := f"{recipe.name}-{side}") not in RECIPES:
        raise Flux2TEError(f"--pad-side {side}: {recipe.name} is padded on the {recipe.pad_side}")
    return RECIPES[other]


def choose_recipe(family: str, pipeline: str) -> Recipe:
    """By the pipeline that a checkpoint is part of, or else by its family."""
    for recipe in RECIPES.values():
        if recipe.family == family and re.fullmatch(recipe.pipelines, pipeline):
            return recipe
    if family not in _UNASKED:
        raise Flux2TEError(
            f"no FLUX.2 recipe follows from a {family} checkpoint; "
            "pass --recipe klein to run it anyway"
        )
    recipe = _UNASKED[family]
    if pipeline:
        warn(
            f"the model is part of a {pipeline}, and gets the recipe of FLUX.2 [{recipe.name}]; "
            f"pass --recipe {recipe.name} if that is meant"
        )
    return recipe
