"""What each FLUX.2 model asks of its text encoder: template, taps and padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flux2_te.errors import Flux2TEError

MAX_LENGTH = 512


@dataclass(frozen=True)
class Recipe:
    name: str
    family: str  # the kind of trunk that gets this recipe unasked
    before: str
    after: str
    taps: tuple[int, ...]
    pad_token: str
    markers: tuple[str, ...]  # single tokens in any tokenizer that can serve
    family_markers: tuple[str, ...]  # single tokens in the family's own tokenizer
    preset: str  # the published model whose tokenizer serves where a file has none
    pads_left: bool = False  # a pad row then sees no key, so all of them are one vector
    removes: str = ""

    def render(self, prompt: str) -> str:
        return self.before + prompt.replace(self.removes, "") + self.after

    def mask(self, token_counts: Sequence[int], length: int) -> NDArray[np.int64]:
        """[prompts, length]: 1 for text rows."""
        rows = np.arange(length)
        return ((rows[::-1] if self.pads_left else rows) < np.array(token_counts)[:, None]).astype(
            np.int64
        )


KLEIN = Recipe(
    name="klein",
    family="qwen3",
    before="<|im_start|>user\n",
    after="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    taps=(9, 18, 27),
    pad_token="<|endoftext|>",
    markers=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    family_markers=("<think>", "</think>"),
    preset="klein-4b",
)

_DEV_SYSTEM_MESSAGE = (  # what the image model was trained with, line break included
    "You are an AI that reasons about image descriptions. You give structured responses focusing "
    "on object relationships, object\nattribution and actions without speculation."
)
DEV = Recipe(
    name="dev",
    family="mistral",
    before=f"<s>[SYSTEM_PROMPT]{_DEV_SYSTEM_MESSAGE}[/SYSTEM_PROMPT][INST]",
    after="[/INST]",
    taps=(10, 20, 30),
    pad_token="<pad>",
    markers=("<pad>", "<s>", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]"),
    family_markers=(),
    preset="dev",
    pads_left=True,
    removes="[IMG]",
)

RECIPES = {recipe.name: recipe for recipe in (KLEIN, DEV)}


def choose_recipe(name: str | None, family: str) -> Recipe:
    if name is not None:
        return RECIPES[name]
    for recipe in RECIPES.values():
        if recipe.family == family:
            return recipe
    raise Flux2TEError(
        f"no FLUX.2 recipe follows from a {family} checkpoint; pass --recipe klein to run it anyway"
    )
