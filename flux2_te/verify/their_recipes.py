"""A second copy of each recipe, as diffusers' pipelines have it.

`verify` builds its reference from this and not from `config/recipes.py`, so that a slip in one
shows as a difference from the other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class TheirRecipe:
    template: str  # with {} for the prompt; it serves where no chat template does
    uses_chat_template: bool = True  # the checkpoint's own, if it has one
    thinking: bool = True  # the chat template's enable_thinking
    system: str = ""  # for a chat template that takes its turns in parts, as Mistral's does
    clean: Callable[[str], str] = str  # what happens to a prompt first
    dropped: str = ""  # the template's start, whose rows are left out
    kept_end: str = ""  # the template's end, if a cut leaves it
    multiple: int | None = 1  # pad rows fill up to a multiple of this, or to the length if None
    pad_token: str = "<|endoftext|>"
    pad_side: str = "right"  # where the tokenizer's config is silent
    final_norm: bool = True


class Inputs(NamedTuple):
    ids: Tensor
    mask: Tensor
    positions: Tensor | None = None
    read: Tensor | None = None  # 1 for the rows that the image model reads, if not all
    dropped: int = 0  # leading rows


def model_inputs(
    recipe: TheirRecipe, cut: Sequence[list[int]], limit: int, dropped: int, pad: int, side: str
) -> Inputs:
    """What transformers is given for prompts' ids, which are already cut to `limit`."""
    counts = torch.tensor(list(map(len, cut)))[:, None]
    rows = (counts + -counts % (recipe.multiple or limit)).clamp_max(limit)
    places = torch.arange(int(rows.max()))
    pads = [[pad] * (len(places) - len(ids)) for ids in cut]
    if side == "left":
        ids = torch.tensor([more + own for own, more in zip(cut, pads, strict=True)])
        return Inputs(ids, (places >= limit - counts).long())
    ids = torch.tensor([own + more for own, more in zip(cut, pads, strict=True)])
    text = places < counts
    if recipe.multiple is None:
        return Inputs(ids, text.long())
    return Inputs(ids, text.long(), places.where(text, 1), places < rows, dropped)


_TURN = "<|im_start|>user\n"
_END = "<|im_end|>\n<|im_start|>assistant\n"
_KREA = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, "
    "quantity, text, spatial relationships of the objects and background:<|im_end|>\n"
)
_QWEN_IMAGE = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"


def _dev(gap: str) -> TheirRecipe:
    system = (
        "You are an AI that reasons about image descriptions. You give structured responses "
        f"focusing on object relationships, object{gap}attribution and actions without speculation."
    )
    return TheirRecipe(
        f"<s>[SYSTEM_PROMPT]{system}[/SYSTEM_PROMPT][INST]{{}}[/INST]",
        thinking=False,
        system=system,
        clean=lambda prompt: prompt.replace("[IMG]", ""),
        multiple=None,
        pad_token="<pad>",
        pad_side="left",
    )


THEIR_RECIPES = {
    "klein": TheirRecipe(
        f"{_TURN}{{}}{_END}<think>\n\n</think>\n\n", thinking=False, multiple=None
    ),
    "dev": _dev("\n"),
    "dev-simpletuner": _dev(" "),
    "z-image": TheirRecipe(f"{_TURN}{{}}{_END}"),
    "flux3": TheirRecipe(f"{_TURN}{{}}{_END}", multiple=80),
    "krea-2": TheirRecipe(
        f"{_KREA}{_TURN}{{}}{_END}", uses_chat_template=False, dropped=_KREA + _TURN, kept_end=_END
    ),
    "qwen-image-2.1": TheirRecipe(
        f"{_QWEN_IMAGE}{_TURN}{{}}{_END}",
        uses_chat_template=False,
        clean=lambda prompt: prompt or " ",
        dropped=_QWEN_IMAGE,
        final_norm=False,
    ),
}
