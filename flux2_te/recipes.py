"""What each FLUX.2 model asks of its text encoder: template, taps and padding."""

from dataclasses import dataclass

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

    def render(self, prompt: str) -> str:
        return self.before + prompt + self.after


KLEIN = Recipe(
    name="klein",
    family="qwen3",
    before="<|im_start|>user\n",
    after="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    taps=(9, 18, 27),
    pad_token="<|endoftext|>",
    markers=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    family_markers=("<think>", "</think>"),
)

RECIPES = {recipe.name: recipe for recipe in (KLEIN,)}


def choose_recipe(name: str | None, family: str) -> Recipe:
    if name is not None:
        return RECIPES[name]
    for recipe in RECIPES.values():
        if recipe.family == family:
            return recipe
    raise Flux2TEError(
        f"no FLUX.2 recipe follows from a {family} checkpoint; pass --recipe klein to run it anyway"
    )
