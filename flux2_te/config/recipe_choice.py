"""Which recipe a checkpoint gets, and whether it can serve the one that was asked for."""

from typing import NamedTuple

from flux2_te.config.recipes import CHOICES, DEV, KLEIN, RECIPES, Recipe
from flux2_te.config.shapes import FAMILIES, Config
from flux2_te.errors import Flux2TEError

_UNASKED = {"qwen3": KLEIN, "mistral": DEV}  # for a checkpoint that names no pipeline


class Clue(NamedTuple):
    """Something in or beside the weights that names their image model."""

    name: str  # a class, a hub id or a tensor's name, as in `Recipe.known_as`
    finding: str  # for messages: what was found, and where


def recipes_known_as(name: str) -> list[Recipe]:
    return [recipe for recipe in CHOICES.values() if recipe.is_known_as(name)]


def taps_beginning_with(first: int, config: Config) -> tuple[int, ...]:
    """Returns the taps that a program is likely to read, if this is the first that it does."""
    for recipe in CHOICES.values():
        is_for_it = recipe.family == config.family and max(recipe.taps) <= config.depth
        if is_for_it and recipe.taps[0] == first:
            return recipe.taps
    return (first,)


def padded_on(side: str | None, recipe: Recipe) -> Recipe:
    if side in (None, recipe.pad_side):
        return recipe
    other = f"{recipe.name}-{side}"
    if other not in RECIPES:
        raise Flux2TEError(f"--pad-side {side}: {recipe.name} is padded on the {recipe.pad_side}")
    return RECIPES[other]


def _made_for(family: str) -> str:
    return " or ".join(name for name, recipe in CHOICES.items() if recipe.family == family)


def _refuse_without_recipes(family: str) -> None:
    if not FAMILIES[family].has_recipes:
        raise Flux2TEError(
            f"a {family} encoder has no recipe. It runs inside ComfyUI, under `flux2-te run`, "
            "and in a pipeline with flux2_te.attach"
        )


def check_trunk(recipe: Recipe, config: Config, origin: str) -> None:
    """Raises unless the trunk can serve the recipe. FLUX.2's take any plain text model."""
    _refuse_without_recipes(config.family)
    if recipe.name == KLEIN.name and config.family == "qwen3_vl":
        return  # it has klein's sizes, and is never chosen unasked
    needed = recipe.trunk or ("" if config.family != "qwen3_vl" else recipe.tokenizer_from)
    if needed and (config.family != recipe.family or config.trunk not in (None, needed)):
        message = (
            f"the recipe {recipe.name} needs the trunk of {needed}, and {origin} is "
            f"{config.trunk or config.family}; those for its family are "
            f"{_made_for(config.family) or 'none'}"
        )
        if (config.family, recipe.family) == ("qwen3", "qwen3_vl"):
            message += ". A Qwen3-VL file with no vision tower needs its config.json beside it"
        raise Flux2TEError(message)


def choose_recipe(family: str, clue: Clue | None) -> Recipe:
    """The recipe that the clue names. With no clue, Qwen3 is klein and Mistral is dev."""
    _refuse_without_recipes(family)
    choices = _made_for(family) or "klein"
    if clue:
        for recipe in recipes_known_as(clue.name):
            if recipe.family == family:
                return recipe
        raise Flux2TEError(
            f"{clue.finding}, for which no recipe is known with a {family} encoder. "
            f"If it reads the same embeddings as a known model, pass --recipe {choices}"
        )
    if family == "qwen3_vl":
        raise Flux2TEError(f"several image models read Qwen3-VL; pass --recipe {choices}")
    if family not in _UNASKED:
        raise Flux2TEError(
            f"no FLUX.2 recipe follows from a {family} checkpoint; "
            "pass --recipe klein to run it anyway"
        )
    return _UNASKED[family]
