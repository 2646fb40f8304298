"""A few files of SimpleTuner's cache, which say nothing about themselves.

Their captions are read again from the inputs that the journal names. Their settings are those
that give the journal's hash.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from flux2_te.config.options import PRECISIONS, Options
from flux2_te.config.recipe_choice import padded_on
from flux2_te.config.recipes import RECIPES
from flux2_te.errors import Flux2TEError
from flux2_te.jobs.writer import settings_of
from flux2_te.outputs.directory import file_names
from flux2_te.outputs.journal import Journal, Note
from flux2_te.prompts.prompt import Prompt
from flux2_te.prompts.read import read_prompts
from flux2_te.spec import Spec, recipe_name, resolve
from flux2_te.tools.known import read_trainer_config
from flux2_te.tools.simpletuner import SIMPLETUNER, cache
from flux2_te.verify.sample import Sample, a_few, usual_model


def _captions_in(source: str, root: Path, options: Options) -> list[Prompt]:
    """Reads an input as a job does with no further flags. One that is gone has no captions."""
    with suppress(Flux2TEError):
        if Path(source).is_dir():
            return cache.read_images(Path(source), ".txt")
        _, setup = read_trainer_config(Path(source), str(root), lambda: recipe_name(options))
        return [prompt for prompts in setup.caches.values() for prompt in prompts]
    with suppress(Flux2TEError):
        return read_prompts(source)
    return []


def _likely_specs(spec: Spec, length: int) -> Iterator[Spec]:
    recipes = [spec.recipe]
    if spec.recipe.family == "mistral":
        theirs = padded_on(spec.recipe.pad_side, RECIPES[SIMPLETUNER.dev_recipe])
        recipes.append(replace(theirs, taps=spec.taps))
    for recipe in recipes:
        for precision in PRECISIONS:
            for dtype in SIMPLETUNER.dtypes:
                yield spec.variant(length, recipe).using(precision=precision, dtype=dtype)


def _captions_by_name(notes: Sequence[Note], root: Path, options: Options) -> dict[str, str]:
    sources = sorted({source for note in notes for source in note.inputs})
    prompts = [cache.DROPOUT, *(p for each in sources for p in _captions_in(each, root, options))]
    placed = (pair for model in cache.MODELS.values() for pair in cache.place(prompts, model))
    return {name: prompt.text for name, prompt in placed}


def from_pickles(root: Path, journal: Journal, options: Options) -> Sample:
    import torch

    options = replace(options, model=options.model or usual_model(root))
    captions = _captions_by_name(list(journal.ours.values()), root, options)
    names = sorted(journal.ours.keys() & captions.keys(), key=lambda name: len(captions[name]))
    if not names:
        raise Flux2TEError(f"{root}: the captions of its files are no longer in its inputs")
    longest = torch.load(root / names[-1], weights_only=True)
    length = longest[cache.FLUX2.tensor].shape[1]
    for spec in _likely_specs(resolve(options, local=True), length):
        keys = file_names(settings_of(spec, journal.weights), map(captions.__getitem__, names), "")
        if made := [n for n, key in zip(names, keys, strict=True) if journal.ours[n].key == key]:
            break
    else:
        raise Flux2TEError(
            f"{root} was made with other weights or settings. Pass the --model, --recipe and "
            "--layers that its job had"
        )
    prompts, embeds = [captions[name] for name in a_few(made)], []
    for name in a_few(made):
        model = next(model for model in cache.MODELS.values() if cache.is_for(Path(name), model))
        stored = torch.load(root / name, weights_only=True)
        rows = stored[model.tensor][0].flatten(1)
        embeds.append(rows[stored[model.mask][0]] if spec.recipe.varies else rows)
    what = f"{len(prompts)} of the {len(journal.ours):,} files in {root}"
    return Sample(spec, prompts, embeds, spec.options.precision, what)
