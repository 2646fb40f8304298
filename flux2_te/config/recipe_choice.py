"""Which recipe a checkpoint gets, and whether it can serve the one that was asked for."""

import re

from flux2_te.config.recipes import CHOICES, DEV, KLEIN, RECIPES, Recipe
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError, warn

_UNASKED = {"qwen3": KLEIN, "mistral": DEV}  # for a checkpoint that names no pipeline


def padded_on(side: str | None, recipe: Recipe) -> Recipe:
    if side in (None, recipe.pad_side):
        return recipe
    if (other := f"{recipe.name}-{side}") not in RECIPES:
        raise Flux2TEError(f"--pad-side {side}: {recipe.name} is padded on the {recipe.pad_side}")
    return RECIPES[other]


def _made_for(family: str) -> str:
    return " or ".join(name for name, recipe in CHOICES.items() if recipe.family == family)


def check_trunk(recipe: Recipe, config: Config, origin: str) -> None:
    """FLUX.2's recipes run on any plain text model, for those who try them on others."""
    needed = recipe.trunk or ("" if config.family != "qwen3_vl" else recipe.preset)
    if needed and (config.family != recipe.family or config.trunk not in (None, needed)):
        others = f"; those for its family are {_made_for(config.family) or 'none'}"
        hidden = (config.family, recipe.family) == ("qwen3", "qwen3_vl")
        raise Flux2TEError(
            f"the recipe {recipe.name} needs the trunk of {needed}, and {origin} is "
            f"{config.trunk or config.family}{others}"
            + ". A Qwen3-VL file with no vision tower needs its config.json beside it"
            * hidden
        )


def choose_recipe(family: str, pipeline: str) -> Recipe:
    """By the pipeline that a checkpoint is part of, or else by its family."""
    for recipe in RECIPES.values():
        if recipe.family == family and re.fullmatch(recipe.pipelines, pipeline):
            return recipe
    if family == "qwen3_vl":
        raise Flux2TEError(f"several image models read Qwen3-VL; pass --recipe {_made_for(family)}")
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
